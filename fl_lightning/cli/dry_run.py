"""`fl-lightning run --dry-run`. All it prints is a valid config: the report is in comments."""

from fl_lightning.data.federation import Federation
from fl_lightning.models.inspection import inspect_model
from fl_lightning.models.probing import federation_for
from fl_lightning.runs.model_file import earlier_task
from fl_lightning.settings.config import Config
from fl_lightning.settings.fields import shortened
from fl_lightning.training.loop import require_startable
from fl_lightning.training.progress import say
from fl_lightning.training.summary import client_table


def print_job(config: Config) -> None:
    federation = federation_for(config, earlier=earlier_task(config))
    task = federation.task
    held_out = ", ".join(f"{len(e):,} {name}" for name, e in federation.held_out.items())
    config = inspect_model(config, federation)
    require_startable(config, federation)
    shape = task.input_shape if task.shape is not None else (task.height, task.width, task.channels)
    labels = f"in {task.outputs} classes" if task.has_classes else f"for the task {task.name}"
    say(config.to_toml())
    say(
        f"# {len(federation.train):,} training, {held_out} examples of "
        f"{'×'.join(map(str, shape)) or 'several tensors'}, {labels}\n#"
    )
    for notes in (federation.file_notes, _column_notes(federation)):
        lines = [[" ".join(text.split()) for text in line] for line in notes.items()]
        width = max((len(name) for name, _ in lines), default=0)
        if lines:
            say(*(f"# {name:{width}}  {note}" for name, note in lines), "#", sep="\n")
    table = [
        [" ".join(str(cell).split()) for cell in line] for line in client_table(config, federation)
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        say("#", *(cell.rjust(width + 1) for cell, width in zip(row, widths, strict=True)))


def _column_notes(federation: Federation) -> dict[str, str]:
    notes = dict(federation.column_notes)
    for column in federation.task.columns:
        if "mean" in column:
            gaps = ", with gaps" if column["has_gaps"] else ""
            note = f"numbers of mean {column['mean']:.6g} and deviation {column['std']:.6g}{gaps}"
        elif names := column.get("categories"):
            note = f"{len(names):,} categories: {shortened(', '.join(names), 60)}"
        else:
            note = f"free text, as {column['words']:,} hashed words"
        notes[column["name"]] = note
    return notes
