"""Who holds what: each client's link group and its examples of each class."""

from fl_lightning.data.federation import Federation
from fl_lightning.settings.config import Config
from fl_lightning.wire.links import Links


def client_table(config: Config, federation: Federation) -> list[list[str | int]]:
    """The first line is the heading."""
    groups, classes = Links(config).group_of, federation.task.classes
    return [
        ["client", "group", "examples", *(" ".join(name.split()) for name in classes)],
        *(
            [client, groups[client] + 1, size, *federation.class_counts(client).tolist()]
            for client, size in enumerate(federation.sizes)
        ),
    ]
