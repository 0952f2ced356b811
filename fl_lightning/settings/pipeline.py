"""The tables `[uplink]`, `[downlink]` and `[server]`, and the parts that each can name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, Self

from pydantic import create_model

from fl_lightning.plugins.construction import constructor_fields
from fl_lightning.plugins.loading import import_object
from fl_lightning.settings import whole_model
from fl_lightning.settings.fields import (
    ConflictError,
    Section,
)
from fl_lightning.settings.method_settings import FLOAT32, Coding, Direction, MethodSettings

DIRECTIONS: tuple[Direction, ...] = ("uplink", "downlink")


@dataclass(frozen=True)
class Part:
    """A codec or an optimizer. It is named by import path, so that these tables load no NumPy."""

    path: str
    description: str
    settings: type[MethodSettings] | None = None
    """Those of the method of the same name. Otherwise they are the constructor's arguments."""
    feedback: str = "none"
    """What `auto` means on the uplink."""
    statistics: str = "float32"
    """What `auto` means."""
    refuses: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """Settings of the table that make no sense with it, as (key, value), and why."""


CODECS = {
    "float32": Part(
        FLOAT32,
        "the whole model, uncompressed",
        refuses={("statistics", "coded"): "the codec float32 codes nothing; choose another"},
    ),
    "float16": Part("codecs.floats:Float16", "half precision"),
    "bfloat16": Part("codecs.floats:BFloat16", "the upper half of each float32"),
    "fedpaq": Part(
        "codecs.quantizers:FixedWidth", "quantized at one width", whole_model.FedPAQSettings
    ),
    "feddq": Part(
        "codecs.quantizers:FixedStep", "quantized at one step", whole_model.FedDQSettings
    ),
    "qsgd": Part("codecs.qsgd:QSGD", "quantized in steps of the L2 norm", whole_model.QSGDSettings),
    "signsgd": Part("codecs.signs:Signs", "signs", None, "ef"),
    "topk": Part("codecs.topk:TopK", "the largest values", whole_model.TopKSettings, "ef"),
    "round": Part("codecs.round:Round", "rounded and entropy-coded", None, "ef", "coded"),
    "eden": Part("codecs.eden:Eden", "rotated and quantized without bias", None, "none", "coded"),
    "powersgd": Part(
        "codecs.powersgd:PowerSGD",
        "low-rank factors",
        None,
        "ef",
        "coded",
        {("feedback", "none"): "powersgd drops most of a change, and so needs ef or ef21"},
    ),
    "thrift": Part(
        "codecs.thrift.codec:Thrift",
        "rotated and trellis-coded",
        whole_model.ThriftSettings,
        "ef",
        "coded",
        {
            ("feedback", "ef21"): "thrift errs by more than ef21 can bear; use ef, or codec eden",
            ("statistics", "float32"): "thrift always codes the running statistics",
        },
    ),
}
OPTIMIZERS = {
    "sgd": Part("strategies.optimizers:Sgd", "FedAvg, or FedAvgM with momentum"),
    "adam": Part("strategies.optimizers:Adam", "FedAdam"),
    "yogi": Part("strategies.optimizers:Yogi", "FedYogi"),
    "adagrad": Part("strategies.optimizers:Adagrad", "FedAdagrad"),
}
PARTS = {"uplink": CODECS, "downlink": CODECS, "server": OPTIMIZERS}
"""The choices of each table. The first is its default."""
_ONLY_IN_METHODS = ("name", "error_feedback", "chain")


class CodecSettings(Section):
    codec: str = "float32"
    """The codec. Its own settings follow it in the same table."""
    feedback: Literal["auto", "none", "ef", "ef21"] = "auto"
    """How later messages make up for what one leaves out: `none`, `ef` or `ef21`. `auto` is `ef` on
    the downlink, and on the uplink for `signsgd`, `topk`, `round`, `powersgd` and `thrift`, or
    under `scaffold`; otherwise `none`."""
    statistics: Literal["auto", "float32", "coded"] = "auto"
    """BatchNorm's running statistics: `float32`, or `coded` in a few bits each. `auto` is `coded`
    for `round`, `eden`, `powersgd` and `thrift`."""

    @property
    def name(self) -> str:
        return self.codec

    def resolved(self, direction: Direction, needs_feedback: bool = False) -> Self:
        """Work out each `auto`, and refuse what makes no sense."""
        part = CODECS.get(self.codec, CODECS["float32"])
        feeds_back = (direction == "downlink" or needs_feedback) and self.codec != "float32"
        usual = {"feedback": "ef" if feeds_back else part.feedback}
        usual["statistics"] = part.statistics
        chosen = self.model_copy(update={k: v for k, v in usual.items() if dict(self)[k] == "auto"})
        for (key, value), reason in part.refuses.items() if self.codec in CODECS else ():
            if getattr(chosen, key) == value:
                raise ConflictError(f"{direction}.{key}", reason)
        return chosen

    def coding(self, direction: Direction, own: Any = None) -> Coding:
        """`own` is the user's object, where `codec` names one."""
        settings = {key: value for key, value in self if key not in CodecSettings.model_fields}
        return Coding(
            direction,
            CODECS[self.codec].path if own is None else own,
            settings,
            self.feedback,
            self.statistics == "coded",
            settings.get("lanes", 1) if own is None and self.feedback == "ef" else 1,
        )


class ServerSettings(Section):
    optimizer: str = "sgd"
    """What turns the clients' mean change into a step. Its own settings follow it."""

    @property
    def name(self) -> str:
        return self.optimizer


def table_class(table: str, name: str, own: Any = None) -> type[Section]:
    """Return the settings of a table that names this part, or the user's `own` codec.

    Raises ValueError if `own` has a setting whose name the table needs.
    """
    return (
        _built_in_class(table, name)
        if own is None
        else _with_fields(table, constructor_fields(own))
    )


@cache
def _built_in_class(table: str, name: str) -> type[Section]:
    part = PARTS[table][name]
    if part.settings is None:
        return _with_fields(table, constructor_fields(import_object(part.path)))
    left_out = (*_ONLY_IN_METHODS, *(["lanes"] if table == "uplink" else []))
    fields = part.settings.model_fields.items()
    return _with_fields(table, {k: (f.annotation, f) for k, f in fields if k not in left_out})


def _with_fields(table: str, fields: Mapping[str, Any]) -> type[Section]:
    base = ServerSettings if table == "server" else CodecSettings
    if taken := [key for key in fields if key in base.model_fields or hasattr(base, key)]:
        raise ValueError(f"a codec in [{table}] cannot have a setting called {taken[0]}")
    return create_model(base.__name__, __base__=base, **fields)
