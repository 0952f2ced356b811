"""Who holds what: each client's link group and its examples of each class."""

from fl_lightning.data.federation import Federation
from fl_lightning.settings.config import Config
from fl_lightning.wire.links import Links


def client_table(config: Config, federation: Federation) -> list[list[str | int]]:
    """The first line is the heading."""
    groups, task = Links(config).group_of, federation.task
    classes, names = task.classes if task.has_classes else (), federation.client_names
    is_named = names not in ((), tuple(map(str, range(len(names)))))
    headings = ["name"] if is_named else []
    lines: list[list[str | int]] = [
        ["client", "group", "examples", *headings, *(" ".join(name.split()) for name in classes)]
    ]
    for client, size in enumerate(federation.sizes):
        lines.append([client, groups[client] + 1, size])
        lines[-1] += [names[client]] if is_named else []
        lines[-1] += federation.class_counts(client).tolist() if classes else []
    return lines
