"""Making sure that the model files which were scored are those that the run wrote."""

from collections.abc import Mapping
from decimal import Decimal

from fl_lightning.codecs.trees import load_tree
from fl_lightning.runs.checkpoint_files import newest_checkpoint
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.layout import damage_error
from fl_lightning.runs.model_file import changed_models, file_names
from fl_lightning.runs.spreadsheets import rounding_errors
from fl_lightning.training.integrity import current_record, has_readable_metrics
from fl_lightning.training.loop import Training


def require_intact_models(
    folder: RunFolder, training: Training, scores: Mapping[str, float]
) -> None:
    """Check the files by their hashes, else by the last checkpoint, else by their `scores`."""
    if record := current_record(folder):
        changed = record.changed_models(folder.path)
    elif (last := newest_checkpoint(folder.path)) and last.rounds == training.config.train.rounds:
        training.load_state_dict(load_tree(last.server_state()))
        changed = changed_models(folder, training.config, training.task, training.strategy.models())
    else:
        changed = _scoring_otherwise(folder, training, scores)
    if changed:
        path = folder.path / changed[0]
        raise damage_error(path, f"{path} is damaged, or is not the model that this run trained")


def _scoring_otherwise(
    folder: RunFolder, training: Training, scores: Mapping[str, float]
) -> list[str]:
    """Name the files whose scores are further from the last round's than arithmetic explains."""
    summary = folder.read_summary()
    rows = folder.result().metrics if has_readable_metrics(folder) else [summary]
    devices = {*training.devices, *summary["hardware"]["devices"]}
    is_repeatable = devices == {"cpu"} and training.config.train.precision == "float32"
    loss_share, accuracy_gap = (1e-4, 0.005) if is_repeatable else (1e-2, 0.02)

    def differs(column: str, measured: float, share: float = 0, gap: float = 0) -> bool:
        if (recorded := rows[-1].get(column)) is None:
            return False
        # A spreadsheet may have rounded the column.
        cells = [Decimal(str(row[column])) for row in rows if row.get(column) is not None]
        allowed = share * abs(recorded) + gap + rounding_errors(cells)[-1]
        return not abs(measured - recorded) <= allowed  # NaN differs too

    names = file_names(training.strategy.models())
    if differs("loss", scores.get("loss", 0), share=loss_share):
        return [names[""]]
    score = training.tester.score
    slack = {"gap": accuracy_gap} if score.is_share else {"share": loss_share, "gap": loss_share}
    columns = {suffix: f"{score.name}{suffix}" for suffix in names}
    return [names[s] for s, column in columns.items() if differs(column, scores[column], **slack)]
