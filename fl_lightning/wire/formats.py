"""A run's link, as its server and its clients both work it out from the config."""

from fl_lightning.codecs.spec import ModelSpec, Role
from fl_lightning.link.coder import Format
from fl_lightning.settings.config import Config

CONTROL = "control/"
"""Starts the name of a parameter's control variate."""


def link_format(config: Config, spec: ModelSpec) -> Format:
    controls = frozenset(name for name in spec.shapes if name.startswith(CONTROL))
    codings = config.coding("uplink"), config.coding("downlink")
    return Format.of(spec, *codings, config.seed, steering=controls)


def serial_of(config: Config, round_: int, client: int) -> int:
    """Number a client's request of a round, so that no number has to travel."""
    return 1 + (round_ * config.data.clients + client) % (2**32 - 1)


def with_controls(spec: ModelSpec) -> ModelSpec:
    shapes = {CONTROL + name: spec.shapes[name] for name in spec.names(Role.PARAMETER)}
    return ModelSpec(
        {**spec.shapes, **shapes}, {**spec.roles, **dict.fromkeys(shapes, Role.PARAMETER)}
    )
