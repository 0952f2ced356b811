import struct

import pytest
import torch

from fl_lightning.codecs.packing import pack
from fl_lightning.codecs.quantizers import FixedStep
from tests.jobs import finish, small_training
from tests.strategies.by_hand import aggregate, reply_of, strategy_over


def test_fedpaq_adds_the_weighted_mean_of_the_decoded_updates():
    strategy = strategy_over([10.0, 10.0], [1, 3], {"method.name": "fedpaq", "method.bits": 2})
    first = struct.pack("<2f", 0, 12) + pack(torch.tensor([1, 3]), 2)  # 4 and 12
    second = struct.pack("<2f", -4, 2) + pack(torch.tensor([0, 2]), 2)  # −4 and 0
    replies = [reply_of(0, 1, {"codes/weight": first}), reply_of(1, 3, {"codes/weight": second})]
    assert aggregate(strategy, 1, replies)["bits"] == 2
    assert strategy.weights["weight"].tolist() == [[10 + 1 - 3, 10 + 3 + 0]]


def test_fedpaqs_bytes_equal_the_hand_calculation():
    (row, *_) = finish(small_training({"method.name": "fedpaq", "method.bits": 3}))
    codes = sum(8 + -(-3 * n // 8) for n in (36, 4, 4, 288, 8, 8, 320, 10))
    assert (row["uplink_bytes"], row["downlink_bytes"]) == (3 * (codes + 4 * 26 + 8), 3 * 4 * 704)


def test_feddqs_width_falls_with_the_range_of_the_updates():
    strategy = strategy_over([0.0, 0.0], [1], {"method.name": "feddq", "method.step": 0.01})
    widths = []
    for round_, span in enumerate([1.0, 0.3, 0.1, 0.03, 0.001], 1):
        data = FixedStep(0.01).encode(torch.tensor([0, span]), torch.Generator())
        widths.append(aggregate(strategy, round_, [reply_of(0, 1, {"codes/weight": data})])["bits"])
    assert widths == [7, 5, 4, 2, 1]
    assert strategy.weights["weight"][0].tolist() == pytest.approx([0, 1.431])


def test_sixteen_bits_are_as_good_as_floats():
    fedavg = finish(small_training({"method.name": "fedavg"}))
    fedpaq = finish(small_training({"method.name": "fedpaq", "method.bits": 16}))
    assert fedpaq[-1]["loss"] == pytest.approx(fedavg[-1]["loss"], rel=1e-3)
