"""What the server remembers of each node, and of each request that awaits its reply."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ArrayRecord, RecordDict

from fl_lightning.codecs.backend import Arrays, moved
from fl_lightning.codecs.masks import write_mask
from fl_lightning.codecs.spec import ModelSpec, Role
from fl_lightning.flower.compression.frames import (
    Form,
    read_frame,
    with_types,
    write_frame,
    write_types,
)
from fl_lightning.flower.compression.header import Header
from fl_lightning.flower.compression.lineages import Placed
from fl_lightning.flower.compression.options import Options
from fl_lightning.flower.compression.records import (
    Layout,
)
from fl_lightning.wire.repairs import apply_repairs


class Outgoing(NamedTuple):
    """A message as the strategy gave it."""

    node: Hashable
    kind: str
    content: RecordDict
    carrier: Any
    """Whatever its API needs to send it again."""


class StaleError(Exception):
    """A node does not hold what a request builds on. It will next be sent the whole model."""

    def __init__(self, outgoing: Outgoing) -> None:
        super().__init__("the node has lost its model, and is sent it next time")
        self.outgoing = outgoing


class SentModel(NamedTuple):
    """One record of a request."""

    lineage: int
    version: int
    layout: Layout
    spec: ModelSpec
    given: Arrays
    replica: Arrays

    def read_reply(
        self, frame: bytes, options: Options, state: Any, key: int
    ) -> tuple[Arrays, Any]:
        """A node's change is added to the strategy's own model, which its replica only nears."""
        payload = read_frame(frame, self.layout.coded)
        if payload.keys() <= {"types"}:  # the node gave back what it was given
            return with_types(self.given, payload, self.layout), state
        parameters = set(self.spec.names(Role.PARAMETER))
        uplink = options.uplink(self.spec)
        update, state = uplink.decode(payload, self.replica, state, key, parameters)
        arrays = {
            n: moved(x, update[n]) if n in parameters else update[n] for n, x in self.given.items()
        }
        arrays = apply_repairs(arrays, self.replica, payload, uplink.coded.shapes)
        return with_types(arrays, payload, self.layout), state


@dataclass
class NodeStatus:
    number: int
    base: int = 0
    """The serial of the last request that it is known, or hoped, to have answered."""
    is_hoped: bool = False
    latest: int = 0
    receivers: dict[str, Any] = field(default_factory=dict)
    """The state of the uplink's codec after `base`, by record, if it has any."""
    digest: bytes | None = None
    """The hash of the first model that it holds. It is None until the node has been asked."""


@dataclass(frozen=True)
class Request:
    outgoing: Outgoing
    header: Header
    models: dict[str, SentModel]
    receivers: dict[str, Any]


def whole_model(
    node: int, placed: Placed, record: ArrayRecord, replica: Arrays
) -> tuple[ArrayRecord, bytes]:
    """Return a node's replica as an ordinary record, and the frame to go with it."""
    downlink, layout = placed.lineage.downlink, placed.lineage.layout
    parts = write_types(placed.arrays, layout) | downlink.opening(node)
    parts["lane"] = bytes([downlink.format.lane(node)])
    parts["exact"] = write_mask(np.array([dtype is None for dtype in layout.dtypes.values()]))
    if replica is not placed.arrays:
        record = layout.restored(layout.with_code(record, b""), replica)
    return record, write_frame(Form.WHOLE, parts)
