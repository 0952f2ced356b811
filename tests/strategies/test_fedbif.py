import math

import pytest
import torch
from torch import nn

import fl_lightning
from fl_lightning.codecs.packing import pack, unpack
from fl_lightning.models.tensors import bit_trained
from fl_lightning.wire.bitplanes import is_learnt
from tests.jobs import finish, outcome, reference_job, small_run, small_training
from tests.own import things
from tests.strategies.by_hand import reply_of, strategy_over

FEDBIF = {"method.name": "fedbif", "method.quantize": "all"}


def test_aggregation_over_a_whole_bit_cycle():
    # R = 8, so α = 1 and a code means code − 8. The first weight holds R at 8 throughout.
    strategy = strategy_over([-8.0, -3.0], [1, 3], FEDBIF)
    rounds = [
        # the code sent, each client's bit, and frozen + 2^i · (¼ bit₀ + ¾ bit₁) − 8
        (0b0101, (1, 0), 0b0101 + 8 * 0.25 - 8),
        (0b0111, (0, 1), 0b0011 + 4 * 0.75 - 8),
        (0b0110, (0, 0), 0b0100 + 2 * 0.00 - 8),
        (0b0100, (1, 0), 0b0100 + 1 * 0.25 - 8),
    ]
    for round_, (code, bits, expected) in enumerate(rounds, 1):
        sent = strategy.downlink(round_, [0, 1])[0]
        assert unpack(sent["codes/weight"], 2, 4).tolist() == [0, code]
        replies = [
            reply_of(client, size, {"codes/weight": pack(torch.tensor([0, bit]), 1)})
            for client, (size, bit) in enumerate(zip((1, 3), bits, strict=True))
        ]
        strategy.aggregate(round_, replies)
        assert strategy.weights["weight"].tolist() == [[-8.0, expected]]


def test_two_active_bits_each_count_at_their_own_place():
    strategy = strategy_over([-8.0, -3.0], [1, 1], FEDBIF | {"method.active_bits": 2})
    strategy.downlink(1, [0, 1])
    uploads = [{"codes/weight": pack(torch.tensor([0, bits]), 2)} for bits in (0b10, 0b11)]
    strategy.aggregate(1, [reply_of(k, 1, upload) for k, upload in enumerate(uploads)])
    assert strategy.weights["weight"].tolist() == [[-8.0, 0b0001 + 8 * 1 + 4 * 0.5 - 8]]


@pytest.mark.parametrize(("bits", "active_bits"), [(4, 1), (3, 1), (8, 2), (4, 3)])
def test_bytes_equal_the_hand_calculation(bits, active_bits):
    settings = {"method.quantize": "hidden", "method.bits": bits, "method.active_bits": active_bits}
    rows = finish(small_training(settings))
    convolutions = [1 * 4 * 9, 4 * 8 * 9]
    others = (4 * 4 + 1) + (4 * 8 + 1) + (8 * 2 * 2 * 10 + 10)  # two BatchNorms, the last layer
    up = sum(math.ceil(n * active_bits / 8) for n in convolutions) + 4 * others + 4 + 4
    down = sum(math.ceil(n * bits / 8) + 4 for n in convolutions) + 4 * others
    assert {(row["uplink_bytes"], row["downlink_bytes"]) for row in rows} == {(3 * up, 3 * down)}


def test_bytes_on_the_reference_job():
    overrides = {"method.name": "fedbif", "train.rounds": 1, "engine.name": "local"}
    result = fl_lightning.run(reference_job(), overrides)
    quantized = 9 * (3 * 16 + 16 * 32 + 32 * 64)
    others = 33_946 - quantized + 2 * (16 + 32 + 64) + 3
    assert result.uplink_bytes == 10 * (quantized // 8 + 4 * others + 8)
    assert result.downlink_bytes == 10 * (quantized // 2 + 4 * others + 3 * 4)


@pytest.mark.parametrize(
    "settings",
    [
        {"method.virtual": "redraw"},
        {"method.virtual": "shared", "model.init": 0.01},
        {"method.order": "random"},
        {"method.active_bits": 2},
        *({"method.virtual_dtype": dtype} for dtype in ("float16", "bfloat16", "float8")),
    ],
    ids=str,
)
def test_every_setting_learns(settings):
    rows = finish(small_training(settings | {"data.train_size": 400, "train.rounds": 16}))
    # One round's accuracy swings with the bit cycle, and with how the CPU rounds.
    assert max(row["accuracy"] for row in rows) > 0.75


def test_sparsity_is_the_share_of_codes_that_mean_zero():
    strategy = strategy_over([-8.0, 0.0, 1.0, 0.0], [1], FEDBIF)
    assert strategy.initial_sparsity == 0.5
    strategy.downlink(4, [0])
    upload = {"codes/weight": pack(torch.tensor([0, 0, 0, 0]), 1)}
    assert strategy.aggregate(4, [reply_of(0, 1, upload)])["sparsity"] == 0.75


def test_a_uniform_first_model_has_one_code_in_sixteen_at_zero():
    strategy = small_training({"model.widths": [64, 128]}).strategy
    assert strategy.initial_sparsity == pytest.approx(1 / 16, abs=0.005)


def test_only_convolutions_leaves_a_hidden_linear_layer_alone():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Linear(2, 2), nn.Linear(2, 2))
    assert bit_trained(model, "convolutions") == ["0.weight"]
    assert bit_trained(model, "hidden") == ["0.weight", "1.weight"]
    assert bit_trained(model, "all") == ["0.weight", "1.weight", "2.weight"]


def pretrained():
    """Its first layer has an outlier, beside which 4 bits would round all else to noise."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
    inputs, labels = things.points().tensors
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(10):
        sgd.zero_grad(), nn.functional.cross_entropy(model(inputs), labels).backward(), sgd.step()
    model[0].weight.data[0, 0], model[2].weight.data[:, 0] = 30, 0
    return model


def tuned(model, more):
    return small_run({"model.name": model, "data.name": things.clouds} | more)


def test_a_pretrained_model_is_left_as_good_as_it_was_and_then_improves():
    inputs, labels = things.clouds()[1].tensors
    before = nn.functional.cross_entropy(pretrained()(inputs), labels).item()
    gentle = {"train.lr": 1e-5, "train.rounds": 4}
    assert tuned(pretrained(), gentle).metrics[-1]["loss"] == pytest.approx(before, rel=0.02)
    assert (
        tuned(pretrained(), gentle | {"method.fine_tune": False}).metrics[-1]["loss"] > 1.5 * before
    )
    first = pretrained()
    first[2].requires_grad_(False), first[0].bias.requires_grad_(False)  # only bits can learn
    assert tuned(first, {"train.rounds": 8}).metrics[-1]["loss"] < 0.9 * before


def test_pretrained_weights_that_clients_are_not_handed_are_sent_once_and_outlast_a_resume():
    model, job = pretrained(), {"method.entropy": True}

    def load():
        return model

    handed, sent = tuned(model, job), tuned(load, job)
    assert sent.downlink_bytes - handed.downlink_bytes == 3 * 4 * (8 * 32 + 32 * 3)
    stopped = tuned(load, job | {"train.rounds": 1}).folder
    fl_lightning.resume(stopped, {"train.rounds": 3}, model=load, data=things.clouds)
    assert outcome(stopped) == outcome(sent.folder)


@pytest.mark.parametrize("shape", [(3, 8), (16, 1, 3, 3), (200, 50)])
@pytest.mark.parametrize(
    "start", [nn.init.normal_, nn.init.uniform_, nn.init.orthogonal_, nn.init.ones_]
)
def test_no_usual_start_is_taken_for_learnt(start, shape):
    torch.manual_seed(0)
    assert not is_learnt(start(torch.empty(shape)))
