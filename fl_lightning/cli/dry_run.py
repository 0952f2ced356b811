"""`fl-lightning run --dry-run`. All it prints is a valid config: the report is in comments."""

from fl_lightning.models.inspection import inspect_model
from fl_lightning.models.probing import federation_for
from fl_lightning.settings.config import Config
from fl_lightning.training.client_table import client_table


def print_job(config: Config) -> None:
    federation = federation_for(config)
    task = federation.task
    held_out = ", ".join(f"{len(e):,} {name}" for name, e in federation.held_out.items())
    inspect_model(config, federation)
    shape = task.input_shape if task.shape is not None else (task.height, task.width, task.channels)
    labels = f"in {task.outputs} classes" if task.has_classes else f"for the task {task.name}"
    print(config.to_toml())
    print(
        f"# {len(federation.train):,} training, {held_out} examples of "
        f"{'×'.join(map(str, shape)) or 'several tensors'}, {labels}\n#"
    )
    table = [
        [" ".join(str(cell).split()) for cell in line] for line in client_table(config, federation)
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("#", *(cell.rjust(width + 1) for cell, width in zip(row, widths, strict=True)))
