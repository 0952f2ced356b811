"""What every codec must do, in both directions, on NumPy arrays and on tensors."""

import numpy as np
import pytest

from fl_lightning.codecs.backend import NUMPY, to_numpy
from fl_lightning.codecs.payload import WireError, size_of
from fl_lightning.codecs.spec import ModelSpec, Role
from fl_lightning.codecs.torch_backend import TORCH
from fl_lightning.codecs.trees import dump_tree, load_tree
from fl_lightning.settings.pipeline import CODECS
from fl_lightning.wire.downlink import Downlink
from fl_lightning.wire.pipeline import build_downlink_format, build_uplink
from fl_lightning.wire.replica import Replica
from tests.jobs import REPOSITORY, small_config

OWN = [
    f"{REPOSITORY}/examples/{name}"
    for name in ("new_codec.py:Ternary", "stateful_codec.py:TakeTurns")
]
SHAPES = {"conv": (8, 3, 3, 3), "matrix": (31, 17), "bias": (31,), "scalar": (), "still": (5, 4)}
PARAMETERS = list(SHAPES)
STEP = 0.004

pytestmark = [
    pytest.mark.parametrize("codec", [*CODECS, *OWN], ids=lambda name: name.rpartition(":")[2]),
    pytest.mark.parametrize("direction", ["uplink", "downlink"]),
]


class Link:
    """A sender whose model moves steadily, and a receiver that follows it."""

    def __init__(self, codec, direction, backend=NUMPY, feedback="ef"):
        table = {f"{direction}.codec": codec, f"{direction}.feedback": feedback}
        config = small_config({"method.name": "fedavg", **table})
        rng, self.backend, self.is_uplink = np.random.default_rng(0), backend, direction == "uplink"
        first = {name: rng.standard_normal(shape) for name, shape in SHAPES.items()}
        first |= {"norm.running_mean": np.zeros(4), "norm.running_var": np.ones(4)}
        self.first = self.model = {n: backend.array(np.asarray(x, "f4")) for n, x in first.items()}
        self.change = {
            name: backend.array(
                np.asarray(STEP * rng.uniform(-1, 1, x.shape) * (name != "still"), "f4")
            )
            for name, x in self.first.items()
        }
        self.spec, self.round = ModelSpec.of(self.first), 0
        self.uplink, self.sender, self.receiver = build_uplink(config, self.spec), None, None
        format_ = build_downlink_format(config, self.spec)
        self.downlink = Downlink(
            format_, config.coding("downlink"), self.first, is_pretrained=False
        )
        self.replica = Replica(0, self.first)

    def send(self):
        self.round += 1
        if self.is_uplink:
            trained = {name: x + self.change[name] for name, x in self.model.items()}
            payload, self.sender = self.uplink.encode(trained, self.model, self.sender, self.round)
            return payload
        weights = {name: x + self.change[name] for name, x in self.downlink.target.items()}
        moving = self.spec.names(Role.PARAMETER)
        self.downlink.publish(weights, {name: self.change[name] for name in moving}, self.round)
        return self.downlink.payload_for(0)

    def receive(self, payload):
        if self.is_uplink:
            arguments = self.model, self.receiver, self.round
            self.model, self.receiver = self.uplink.decode(payload, *arguments, moving=())
        else:
            self.replica = self.downlink.format.follow(
                payload, 0, self.first, lambda _: self.replica
            )
            self.model = self.replica.weights
            self.downlink.acknowledge(0)

    def missed(self):
        def flat(arrays):
            return np.concatenate([to_numpy(arrays[name]).reshape(-1) for name in PARAMETERS])

        wanted = self.round * flat(self.change)
        return np.linalg.norm(flat(self.model) - flat(self.first) - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("backend", [NUMPY, TORCH], ids=["numpy", "torch"])
def test_a_steady_change_arrives_in_its_types_and_shapes(codec, direction, backend):
    link = Link(codec, direction, backend)
    for _ in range(60):
        link.receive(payload := link.send())
    assert link.missed() < 0.3
    for name, first in link.first.items():
        assert (link.model[name].dtype, link.model[name].shape) == (first.dtype, first.shape)
    assert all(type(data) is bytes for data in payload.values())
    plain = 4 * sum(to_numpy(x).size for x in link.first.values())
    assert size_of(payload) == plain if codec == "float32" else size_of(payload) < 0.6 * plain


def test_the_same_input_and_a_saved_state_give_the_same_bytes(codec, direction):
    feedback = "ef" if codec == "thrift" else "ef21"
    steady, reloaded = (Link(codec, direction, feedback=feedback) for _ in range(2))
    before = dump_tree([steady.first, steady.change])
    for _ in range(4):
        payload = steady.send()
        assert payload == reloaded.send()
        steady.receive(payload), reloaded.receive(payload)
        states = [reloaded.sender, reloaded.receiver, reloaded.downlink.state_dict()]
        reloaded.sender, reloaded.receiver, downlink = load_tree(dump_tree(states))
        reloaded.downlink.load_state_dict(downlink)
    assert dump_tree([steady.first, steady.change]) == before
    if direction == "downlink":
        assert dump_tree(steady.model) == dump_tree(steady.downlink.lane_of(0).replica)


def test_a_truncated_oversized_or_missing_part_is_an_error(codec, direction):
    link = Link(codec, direction)
    link.receive(link.send())
    payload = link.send()
    for name, data in payload.items():
        others = {other: payload[other] for other in payload if other != name}
        variants = [{name: each} for each in (data[:-1], data[:1], b"", data + b"\0", data + data)]
        # Without its only part a difference is none, which the reply's key then gives away.
        for variant in [*variants, *([{}] if len(payload) > 2 else [])]:
            if variant != {name: data}:
                with pytest.raises(WireError):
                    link.receive(others | variant)
