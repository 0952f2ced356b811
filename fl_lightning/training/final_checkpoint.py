"""Rebuilding a finished run's models and summary from the checkpoint of its last round."""

from typing import TYPE_CHECKING, Any

from fl_lightning.codecs.trees import load_tree
from fl_lightning.engines.local import LocalEngine
from fl_lightning.engines.worker import Job
from fl_lightning.errors import InputError
from fl_lightning.link.meter import Traffic
from fl_lightning.models.build import build_model
from fl_lightning.models.inspection import model_fingerprint
from fl_lightning.models.probing import federation_for
from fl_lightning.plugins.loading import import_object
from fl_lightning.runs.checkpoint_files import CheckpointFile
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.layout import SUMMARY
from fl_lightning.runs.model_file import changed_models
from fl_lightning.settings.config import Config
from fl_lightning.settings.split import SplitSettings
from fl_lightning.tasks.spec import TaskSpec
from fl_lightning.training.loop import Training
from fl_lightning.training.summary import traffic_figures
from fl_lightning.wire.roster import Roster

if TYPE_CHECKING:
    from strategies.base import FederatedStrategy


def final_training(config: Config, checkpoint: CheckpointFile) -> Training:
    """Load the data, and return the server as it was after the last round."""
    config = _as_finished(config, checkpoint)
    federation = federation_for(config)
    if federation.fingerprint() != checkpoint.data_fingerprint:
        raise InputError(
            f"the data under data.root has changed since {checkpoint.path} was written"
        )
    training = Training(LocalEngine(Job(config, federation)))
    training.load_state_dict(load_tree(checkpoint.server_state()))
    return training


def files_that_differ(folder: RunFolder, config: Config, checkpoint: CheckpointFile) -> list[str]:
    """Name the model files, and the summary, if the checkpoint gives others. No data is read.

    Nothing can be said, and so nothing is named, if the user's model has since been rewritten.
    """
    config, summary = _as_finished(config, checkpoint), folder.read_summary()
    state, traffic = load_tree(checkpoint.server_state()), Traffic()
    traffic.load_state_dict(state["traffic"])
    # The clients' sizes would take the data, and only a split run's savings depend on them.
    roster = Roster(tuple(range(config.data.clients)), (1,) * config.data.clients)
    try:
        task = TaskSpec.from_dict(summary["task"])
        model = build_model(config, task)
        folder.require_same_model(model_fingerprint(model))
        parameters = sum(parameter.numel() for parameter in model.parameters())
        strategy: FederatedStrategy = import_object(config.row.strategy)(
            config, task, model, roster
        )
        strategy.load_state_dict(state["strategy"])
        models = changed_models(folder, config, task, strategy.models())
    except (KeyError, RuntimeError, TypeError, ValueError):
        return []
    figures: dict[str, Any] = {"parameters": parameters, **traffic_figures(traffic, parameters)}
    if traffic.total("uplink") and not isinstance(config.method, SplitSettings):
        figures["saving"] = strategy.summarise(traffic).get("saving")
    is_edited = any(summary.get(key) != figure for key, figure in figures.items())
    return [SUMMARY, *models] if is_edited else models


def _as_finished(config: Config, checkpoint: CheckpointFile) -> Config:
    """Undo any new train.rounds, and use the CPU, since nothing is trained or tested."""
    train = config.train.model_copy(update={"rounds": checkpoint.rounds})
    engine = config.engine.model_copy(update={"device": "cpu"})
    return config.model_copy(update={"train": train, "engine": engine})
