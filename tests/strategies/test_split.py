import gc
import math
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import fl_lightning
from fl_lightning.codecs.floats import Float32
from fl_lightning.codecs.payload import read_plain, write_plain
from fl_lightning.data.batches import Batches
from fl_lightning.models.build import build_model, meta_model
from fl_lightning.models.split import ENCODER, halves, output_shape
from fl_lightning.runs.layout import MODEL
from fl_lightning.seeding import Draw
from fl_lightning.tasks.base import build_task
from fl_lightning.tasks.spec import TaskSpec
from fl_lightning.wire.split import CutFormat, SentBatch, select
from tests.jobs import finish, record_payloads, small_config, small_run, small_training

CNN = {"model.widths": [16, 8], "model.cut": 1, "data.clients": 4, "network.shares": [0.5, 0.5]}


def split(method, **overrides):
    return small_training(CNN | {"method.name": method} | overrides)


@pytest.mark.parametrize(("model", "cut"), [("cnn", 1), ("cnn", 2), ("resnet20", 4)])
def test_one_client_equals_ordinary_training_step_for_step(model, cut):
    training = small_training(
        {"method.name": "sfl", "method.tau": 0, "model.name": model, "model.cut": cut}
        | {"data.clients": 1, "data.train_size": 40, "train.lr": 0.02, "train.momentum": 0.9}
        | {"train.weight_decay": 5e-4, "train.schedule": "cosine"}
    )
    losses, step = [], training.strategy.back.step
    training.strategy.back.step = lambda loss, r: (losses.append(loss.item()), step(loss, r))
    finish(training)

    uncut = build_model(training.config, training.task).to(memory_format=torch.channels_last)
    sgd = torch.optim.SGD(uncut.parameters(), lr=0.02, momentum=0.9, weight_decay=5e-4)
    cosine, expected = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, T_max=3), []
    for round_ in (1, 2, 3):
        for inputs, labels in Batches(training.engine._worker._nodes[0].shard, round_):
            loss = F.cross_entropy(uncut(inputs), labels)
            sgd.zero_grad(), loss.backward(), sgd.step()
            expected.append(loss.item())
        cosine.step()
    assert len(losses) == 9
    assert losses == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(training.strategy.models()[""], dict(uncut.state_dict()))


@pytest.mark.parametrize("is_normed", [True, False])
def test_with_equal_widths_hetbl_and_heterosfl_equal_idbl(is_normed):
    idbl, hetbl, heterosfl = (
        finish(split(method, **{"method.channels": [4, 4], "method.encoder_norm": is_normed}))
        for method in ("idbl", "hetbl", "heterosfl")
    )
    assert hetbl == idbl == heterosfl


def test_a_filter_is_averaged_over_the_clients_that_hold_it():
    strategy = split("hetbl", **{"method.channels": [1, 2]}).strategy
    narrow = strategy.width_of.index(1)
    wide, other_wide = (k for k, width in enumerate(strategy.width_of) if width == 2)
    replies = []
    for client, value in sorted({narrow: 3.0, wide: 6.0, other_wide: 12.0}.items()):
        like = strategy._front(strategy.width_of[client])
        replies.append(
            (client, write_plain({n: torch.full_like(t, value) for n, t in like.items()}))
        )
    strategy.aggregate(1, replies)
    assert [f.unique().tolist() for f in strategy.weights[ENCODER]] == [[7.0], [9.0]]
    assert strategy.weights["encoder_norm.running_mean"].tolist() == [7.0, 9.0]
    assert strategy.weights["encoder_norm.running_var"].tolist() == [7.0, 9.0]
    assert strategy.weights["block1.conv.weight"].unique().tolist() == [7.0]


@pytest.mark.parametrize("method", ["hetbl", "heterosfl"])
def test_a_low_end_client_never_changes_a_filter_it_does_not_hold(method):
    training = split(method, **{"train.weight_decay": 0.1})
    strategy, seen = training.strategy, record_payloads(training.engine)
    strategy.participants = lambda _: [k for k, w in enumerate(strategy.width_of) if w == 1]
    before = strategy.weights[ENCODER].clone()
    training.run_round()
    assert torch.equal(strategy.weights[ENCODER][1:], before[1:])
    assert not torch.equal(strategy.weights[ENCODER][0], before[0])
    assert {len(p[f"plain/{ENCODER}"]) for _, _, p in seen if f"plain/{ENCODER}" in p} == {
        16 * 9 * 4
    }


def test_a_narrow_model_is_what_a_low_end_client_and_the_server_compute_together():
    training = split("heterosfl")
    training.run_round()
    strategy, images = training.strategy, torch.randn(5, 1, 8, 8)
    joined = build_model(training.config, training.task).eval()
    joined.load_state_dict(strategy.models()["_width_1"])
    front = training.engine._worker._nodes[strategy.width_of.index(1)].state.live.front
    front.layers.load_state_dict(strategy._front(1))
    strategy.back._backs.eval()
    padded = F.pad(front.eval()(images), (0, 0, 0, 0, 0, 15))
    torch.testing.assert_close(joined(images), strategy.back(padded, 1))
    narrow, wide = (strategy.back.tensors(width) for width in (1, 16))
    assert [name for name in wide if (narrow[name] is wide[name]) == ("norm" in name)] == []


def test_every_client_sends_channels_of_mean_zero_and_variance_one():
    training = split("heterosfl", **{"data.partition": "dirichlet-equal", "data.alpha": 0.05})
    seen = record_payloads(training.engine)
    training.run_round()
    batches = [(k, payload["activations"]) for _, k, payload in seen if "activations" in payload]
    assert {client for client, _ in batches} == {0, 1, 2, 3}
    for client, data in batches:
        values = np.frombuffer(data, "<f4").reshape(-1, training.strategy.width_of[client])
        np.testing.assert_allclose(values.mean(0), 0, atol=1e-4)
        np.testing.assert_allclose(values.var(0), 1, atol=0.01)


@pytest.mark.parametrize(
    ("layers", "setting", "is_normed"),
    [
        (lambda: [nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16)], True, True),
        (lambda: [nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16)], False, False),
        (lambda: [nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16).eval()], True, False),
        (lambda: [nn.Conv2d(1, 16, 3), nn.GroupNorm(4, 16)], True, False),
        (lambda: [nn.Sequential(nn.Flatten(), nn.Linear(64, 16)), nn.BatchNorm1d(16)], True, False),
    ],
    ids=["BatchNorm", "turned off", "frozen BatchNorm", "GroupNorm", "no image"],
)
def test_only_a_front_that_trains_a_batch_norm_on_images_is_given_another(
    layers, setting, is_normed
):
    model = nn.Sequential(*layers(), nn.Flatten(), nn.LazyLinear(10))
    job = {"method.name": "idbl", "method.encoder_norm": setting, "model.cut": 2, "train.rounds": 1}
    result = fl_lightning.run("digits", job | {"engine.name": "local"}, model=model, out="a")
    assert ("encoder_norm.running_mean" in load_file(result.folder / MODEL)) == is_normed


def test_a_users_layers_may_have_the_bottlenecks_names():
    named = {name: nn.Linear(64, 64) for name in ("encoder", "own_encoder", "decoder")}
    model = nn.Sequential(OrderedDict(flatten=nn.Flatten(), **named, head=nn.Linear(64, 10)))
    job = {"method.name": "idbl", "method.channels": [2], "model.cut": 2, "train.rounds": 1}
    result = fl_lightning.run("digits", job | {"engine.name": "local"}, model=model, out="a")
    assert [t.shape for t in load_file(result.folder / MODEL).values()].count((64, 64)) == 3


def test_only_the_front_activations_labels_and_counts_reach_the_server():
    training = split("hetbl")
    seen = record_payloads(training.engine)
    training.run_round(), training.run_round()
    names = [name for way, _, payload in seen if way == "uplink" for name in payload]
    front = {f"plain/{name}" for name in training.strategy.weights}
    assert set(names) == {"activations", "labels", "counts"} | front
    assert names.count("counts") == 4
    assert not any("classifier" in name for _, _, payload in seen for name in payload)
    _, client, payload = next(
        item for item in reversed(seen) if "plain/block1.conv.weight" in item[2]
    )
    held = training.engine._worker._nodes[client].state.get("front")
    torch.testing.assert_close(read_plain(payload, held), held)


def test_bytes_equal_the_hand_calculation():
    row = finish(split("hetbl"))[1]
    for group, width in ((1, 1), (2, 16)):
        front = 16 * 9 + 4 * 16 + 1 + width * 16 * 9 + 2 * width + 1
        down = 2 * 4 * (front + 25 * 4 * 4 * width)
        assert row[f"downlink_bytes_group_{group}"] == down
        assert row[f"uplink_bytes_group_{group}"] == down + 2 * 25


@pytest.mark.parametrize(
    ("model", "factors"), [("vgg11", [256, 128, 64, 16]), ("resnet20", [32, 16, 8, 2])]
)
def test_measured_activation_bytes_give_the_papers_factors(model, factors):
    x, y = np.zeros((4, 32, 32, 3), np.uint8), np.arange(4)
    np.savez("set.npz", x_train=x, y_train=y, x_test=x[:1], y_test=y[:1])
    job = {"data.name": "npz", "data.root": "set.npz", "data.train_size": 4, "data.test_size": 1}
    job |= {"model.name": model, "data.clients": 4}

    def activation_bytes(**method):
        training = small_training(job | method)
        seen = record_payloads(training.engine)
        training.run_round()
        sizes = sorted(len(p["activations"]) for _, _, p in seen if "activations" in p)
        return sizes, training.strategy.summarise(training.traffic)

    (plain, *_), summary = activation_bytes(**{"method.name": "sfl"})
    assert summary["saving"] == summary["measured_reduction"] == summary["nominal_reduction"] == 1
    sizes, summary = activation_bytes(**{"method.name": "hetbl", "method.channels": [1, 2, 4, 16]})
    assert [plain / size for size in sizes] == factors == summary["activation_reductions"]
    assert summary["nominal_reduction"] == factors[0]


def test_the_measured_reduction_is_against_a_real_sfl_run():
    plain, narrow = (small_run(CNN | {"method.name": name}) for name in ("sfl", "heterosfl"))

    def sent(result, suffix):
        return sum(row[f"{w}link_bytes{suffix}"] for row in result.metrics for w in ("up", "down"))

    assert narrow.summary["saving"] == sent(plain, "") / sent(narrow, "")
    assert narrow.summary["measured_reduction"] == sent(plain, "_group_1") / sent(
        narrow, "_group_1"
    )


def test_sample_reduce_sends_a_part_of_each_epoch():
    training = split("sample-reduce", **{"method.reduction": [5, 1]})
    training.run_round()
    labels = [training.traffic.total("uplink", group, "labels") for group in training.links.groups]
    assert labels == [2 * 5, 2 * 25]


def test_top_k_sends_the_largest_with_positions_and_gets_only_their_gradient():
    task = build_task(TaskSpec.of_tensors(None, tuple("0123456789")))
    activations = torch.tensor([0.1, 5.0, 0.0, 3.0, 0.2, 0.3, 4.0, 0.0]).view(1, 1, 2, 4)
    sent, positions = select(activations.requires_grad_().view(1, 2, 4, 1), kept=3)
    cut, batch = (
        CutFormat(task, Float32()),
        SentBatch(np.array([7]), sent.detach().numpy(), positions.numpy()),
    )
    payload = cut.write_batch(batch, 8, Draw(0, ""))
    assert {name: len(data) for name, data in payload.items()} == {
        "labels": 1,
        "activations": 3 * 4,
        "positions": 2,  # three of 3 bits
    }
    received = cut.read_batch(payload, count=1, size=8, kept=3)
    assert received.spread(8).tolist() == [[0, 5, 0, 3, 0, 0, 4, 0]]
    sent.backward(torch.from_numpy(received.own_part(np.arange(1, 9, dtype="f4")[None])))
    assert activations.grad.flatten().tolist() == [0, 2, 0, 4, 0, 0, 7, 0]


@pytest.mark.parametrize(
    "overrides",
    [
        {"data.train_size": 4 * 17, "model.widths": [8, 8, 16, 8], "model.cut": 3},
        {"data.partition": "dirichlet", "data.alpha": 0.001},
        {"method.theta": 0},
        {"method.theta": 1},
        {"method.w2n": False},
        {"train.clients_per_round": 1, "train.rounds": 6},
        {"network.shares": [0.25] * 4, "method.channels": [1, 2, 4, 16]},
    ],
    ids=[
        "last batch of one",
        "missing classes",
        "none rare",
        "all rare",
        "no w2n",
        "alone",
        "four",
    ],
)
def test_edge_cases_train_without_nan(overrides):
    rows = finish(split("heterosfl", **overrides))
    assert all(math.isfinite(value) for row in rows for value in row.values())


def test_no_tensor_outlives_its_epoch():
    training = split("heterosfl")

    def live_tensors():
        training.run_round()
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    counts = [live_tensors() for _ in range(4)]
    assert counts[1] == counts[3]


@pytest.mark.parametrize("model", ["cnn", "vgg11", "vgg11-half", "resnet20"])
def test_the_table_of_cuts_matches_the_models(model):
    config = small_config({"model.name": model})
    task = TaskSpec(32, 32, ("a", "b"), (0,) * 3, (1,) * 3)
    shapes = {}
    for cut in config.model.cuts():
        cut_there = small_config({"model.name": model, "method.name": "sfl", "model.cut": cut})
        shapes[cut] = output_shape(halves(meta_model(cut_there, task))[0], task)
    assert {cut: shape[2] for cut, shape in shapes.items()} == config.model.cuts()
    known = {
        "cnn": {1: (16, 16, 4), 2: (8, 8, 8)},
        "vgg11-half": {2: (8, 8, 64), 3: (8, 8, 128), 4: (4, 4, 128)},
        "vgg11": {2: (8, 8, 128), 3: (8, 8, 256), 4: (4, 4, 256)},
        "resnet20": {3: (32, 32, 16), 4: (16, 16, 32), 5: (16, 16, 32)},
    }
    assert known[model] == shapes
