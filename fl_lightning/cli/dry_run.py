"""`fl-lightning run --dry-run`. All it prints is a valid config: the report is in comments."""

from fl_lightning.data.federation import load_federation
from fl_lightning.models.inspection import inspect_model
from fl_lightning.settings.config import Config
from fl_lightning.wire.links import Links


def print_job(config: Config) -> None:
    federation, links = load_federation(config), Links(config)
    task = federation.task
    held_out = ", ".join(f"{len(e):,} {name}" for name, e in federation.held_out.items())
    inspect_model(config, federation)
    shape = task.input_shape if task.shape is not None else (task.height, task.width, task.channels)
    print(config.to_toml())
    print(
        f"# {len(federation.train):,} training, {held_out} examples of "
        f"{'×'.join(map(str, shape)) or 'several tensors'}, in {len(task.classes)} classes\n#"
    )
    table = [["client", "group", "examples", *(" ".join(name.split()) for name in task.classes)]]
    for client, size in enumerate(federation.sizes):
        counts = federation.class_counts(client).tolist()
        table.append([*map(str, [client, links.group_of[client] + 1, size, *counts])])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("#", *(cell.rjust(width + 1) for cell, width in zip(row, widths, strict=True)))
