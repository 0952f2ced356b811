"""How much less a split run sent than plain `sfl` would have, for the same clients and rounds."""

import math
from collections.abc import Collection, Sequence
from typing import Any, cast

from fl_lightning.link.meter import Traffic
from fl_lightning.settings.config import Config
from fl_lightning.settings.split import SplitSettings
from fl_lightning.tasks.base import build_task
from fl_lightning.tasks.spec import TaskSpec
from fl_lightning.wire.activations import label_bytes
from fl_lightning.wire.links import Links
from fl_lightning.wire.roster import Roster


def reductions(
    config: Config,
    task: TaskSpec,
    roster: Roster,
    traffic: Traffic,
    front_values: int,
    shape: Sequence[int],
) -> dict[str, Any]:
    """`front_values` is the size of a front without a bottleneck, `shape` that of its output."""
    channels = shape[-1]
    example_bytes, target_bytes = 4 * math.prod(shape), label_bytes(build_task(task))

    def examples(clients: Collection[int]) -> int:
        each = {k: sum(config.train.batch_sizes(roster.sizes[k])) for k in clients}
        return sum(count * traffic.turns("uplink", k) for k, count in each.items())

    def overall(clients: Collection[int]) -> float | None:
        fronts = sum(traffic.turns("uplink", k) + traffic.turns("downlink", k) for k in clients)
        steps = examples(clients) * (2 * example_bytes + target_bytes)
        plain = 4 * front_values * fronts + steps + traffic.total(None, clients, "counts")
        return _ratio(plain, traffic.total(None, clients))

    def of_activations(clients: Collection[int]) -> float | None:
        sent = sum(traffic.total("uplink", clients, kind) for kind in ("activations", "positions"))
        return _ratio(examples(clients) * example_bytes, sent)

    groups = Links(config).groups
    slowest = next(group for group, clients in enumerate(groups) if clients)
    return {
        "saving": overall(range(config.data.clients)),
        "nominal_reduction": cast(SplitSettings, config.method).nominal_reduction(
            slowest, channels
        ),
        "measured_reduction": overall(groups[slowest]),
        "activation_reductions": [of_activations(clients) for clients in groups],
    }


def _ratio(plain: int, sent: int) -> float | None:
    return plain / sent if sent else None
