"""From the settings of one direction to its stage."""

from fl_lightning.codecs.base import Codec
from fl_lightning.codecs.feedback import EF21, ErrorFeedback
from fl_lightning.codecs.floats import Uncoded
from fl_lightning.codecs.isolated import Isolated
from fl_lightning.codecs.per_tensor import PerTensor
from fl_lightning.codecs.round import Round
from fl_lightning.codecs.stage import Stage
from fl_lightning.codecs.statistics import WithStatistics
from fl_lightning.codecs.thrift import Thrift
from fl_lightning.plugins.construction import construct
from fl_lightning.settings.pipeline import Coding


def build_stage(coding: Coding) -> Stage:
    """Return the codec as a stage, without its feedback."""
    codec = construct(coding.codec, coding.settings)
    if isinstance(codec, Thrift):
        return codec.towards(coding.direction)
    if isinstance(codec, Stage):
        return codec
    # Rounding never errs by more than its input. Its overshoot offsets the delay of feedback.
    may_shrink = not isinstance(codec, Round)
    stage = PerTensor(codec) if isinstance(codec, Codec) else Isolated(codec, may_shrink)
    return WithStatistics(stage) if coding.codes_statistics else stage


def with_feedback(stage: Stage, feedback: str) -> Stage:
    if feedback == "none" or isinstance(stage, Uncoded):
        return stage
    return EF21(stage) if feedback == "ef21" else ErrorFeedback(stage)
