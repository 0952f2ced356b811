"""What every row of the method table must do."""

from contextlib import closing
from functools import cache

import pytest
import torch
from flwr.serverapp.strategy import Strategy

from fl_lightning.codecs.trees import dump_tree, load_tree
from fl_lightning.link.store import Store
from fl_lightning.models.tensors import all_finite
from fl_lightning.settings.methods import METHODS
from fl_lightning.training.loop import Training
from tests.jobs import finish, record_payloads, small_job, small_training

each_method = pytest.mark.parametrize("method", METHODS)


def job(method, **more):
    return {
        "method.name": method,
        "data.partition": "dirichlet",
        "data.augment": True,
        "model.widths": [16, 8],
        "data.clients": 4,
        "train.clients_per_round": 3,
        "train.rounds": 6,
        "train.momentum": 0.5,
        "train.weight_decay": 1e-3,
        "train.schedule": "cosine",
        "network.shares": [0.6, 0.4],
        **more,
    }


@cache
def undisturbed(method):
    return finish(small_training(job(method)))


@each_method
def test_it_is_a_flower_strategy_that_learns(method):
    training = small_training(
        job(method, **{"data.train_size": 400, "data.augment": False, "data.partition": "iid"})
    )
    rows = finish(training)
    assert isinstance(training.strategy, Strategy)
    assert rows[-1]["train_loss"] < 0.95 * rows[0]["train_loss"]
    assert rows[-1]["accuracy"] > 0.25
    assert all_finite(training.strategy.models()[""].values())


@each_method
def test_the_meter_equals_the_length_of_what_the_clients_saw(method):
    training = small_training(job(method))
    seen = record_payloads(training.engine)
    for _ in range(3):
        seen.clear()
        row = training.run_round()
        for way in ("uplink", "downlink"):
            assert len({client for d, client, _ in seen if d == way}) == 3
            lengths = [len(part) for d, _, payload in seen if d == way for part in payload.values()]
            assert row[f"{way}_bytes"] == sum(lengths) > 0
            assert row[f"{way}_bytes_group_1"] + row[f"{way}_bytes_group_2"] == sum(lengths)


@each_method
def test_the_seed_alone_decides_the_result(method):
    torch.manual_seed(123)
    before = torch.get_rng_state()
    assert finish(small_training(job(method))) == undisturbed(method)
    assert torch.equal(torch.get_rng_state(), before)
    assert finish(small_training(job(method, seed=1))) != undisturbed(method)


@each_method
def test_a_client_needs_only_its_record_between_messages(method):
    training = small_training(job(method))
    worker = training.engine._worker
    answer = worker._answer

    def forgetful(message):
        reply = answer(message)
        for node in worker._nodes.values():
            node.state = Store.loaded(node.state.dumped())
        for tensor in worker._model.state_dict().values():
            tensor.data.fill_(7)
        return reply

    worker._answer = forgetful
    assert finish(training) == undisturbed(method)


@each_method
def test_saved_state_continues_the_run_exactly(method):
    training = small_training(job(method))
    while not training.finished:
        training.run_round()
        server, clients = dump_tree(training.state_dict()), list(training.engine.snapshot())
        training = small_training(job(method))
        training.load_state_dict(load_tree(server))
        training.engine.restore(clients)
    assert finish(training) == undisturbed(method)


@each_method
@pytest.mark.parametrize("cut", [slice(None, -1), slice(0)], ids=["short", "empty"])
def test_any_truncated_part_is_an_error(method, cut):
    probe = small_training(job(method))
    seen = record_payloads(probe.engine)
    probe.run_round(), probe.run_round()
    for way, kind in {(d, name.split("/")[0]) for d, _, payload in seen for name in payload}:
        training = small_training(job(method))
        _truncate(training.engine._worker, way, kind, cut)
        with pytest.raises(RuntimeError, match=r"client \d.* (bytes|damaged)"):
            training.run_round(), training.run_round()


def _truncate(worker, way, kind, cut):
    answer = worker._answer

    def damage(message):
        for name, array in message.content["payload"].items():
            if name.split("/")[0] == kind:
                array.data = array.data[cut]
        return message

    if way == "downlink":
        worker._answer = lambda message: answer(damage(message))
    else:
        worker._answer = lambda message: damage(answer(message))


@pytest.fixture(scope="module")
def actors():
    """Real Ray actors, shared between the methods because starting one imports torch."""
    overrides = {"engine.name": "ray", "engine.workers": 2}
    with closing(small_training(overrides).engine) as engine:
        yield engine


@pytest.mark.parametrize(
    "method", ["fedavg", "signsgd", "dadaquant", "fedbif", "thrift", "heterosfl"]
)
def test_ray_gives_the_result_of_local(method, actors):
    actors.take(small_job(job(method)))
    assert finish(Training(actors)) == undisturbed(method)


def test_ray_gives_the_result_of_local_with_personal_layers_and_a_buffer(actors):
    overrides = job("thrift", **{"model.local": "batchnorm", "train.buffer": 2, "train.rounds": 4})
    actors.take(small_job(overrides))
    assert finish(Training(actors)) == finish(small_training(overrides))


@pytest.mark.parametrize(("clients", "batch_size"), [(10, 13), (50, 3)])
def test_the_papers_joined_batches_give_one_result_on_both_engines(actors, clients, batch_size):
    sizes = {"data.clients": clients, "train.batch_size": batch_size, "data.train_size": 300}
    overrides = job("heterosfl", **sizes) | {"train.clients_per_round": "all", "train.rounds": 2}
    actors.take(small_job(overrides))
    assert finish(Training(actors)) == finish(small_training(overrides))


@each_method
def test_a_round_with_no_reply_changes_nothing_but_its_downlink_counts(method):
    training = small_training(job(method))
    training.run_round()
    before = dump_tree([training.strategy.state_dict(), [*training.engine.snapshot()]])
    training.links.absent = lambda _: {0, 1, 2, 3}
    row = training.run_round()
    assert dump_tree([training.strategy.state_dict(), [*training.engine.snapshot()]]) == before
    assert (row["uplink_bytes"], row["train_loss"]) == (0, None)
    assert row["downlink_bytes"] > 0


@each_method
def test_a_client_that_drops_out_leaves_the_others_weights_renormalised(method):
    more = {"train.clients_per_round": "all", "data.partition": "iid"}
    dropped, unasked = (small_training(job(method, **more)) for _ in range(2))
    dropped.links.absent = lambda round_: {round_ % 4}
    unasked.strategy.participants = lambda round_: [k for k in range(4) if k != round_ % 4]
    for _ in range(3):
        row, expected = dropped.run_round(), unasked.run_round()
        # A lane whose message is lost still passes its noise on to the others.
        near = pytest.approx(
            [expected["loss"], expected["uplink_bytes"]], rel=0.05 * (method == "thrift")
        )
        assert [row["loss"], row["uplink_bytes"]] == near
        assert row["downlink_bytes"] > expected["downlink_bytes"]


@each_method
def test_nan_names_the_client(method):
    training = small_training(job(method, **{"train.clients_per_round": "all"}))
    shard = training.engine._worker._nodes[2].shard
    object.__setattr__(shard, "normalise", lambda images: images.permute(0, 3, 1, 2) * torch.nan)
    with pytest.raises(RuntimeError, match=r"client 2 failed: .*NaN"):
        training.run_round()
