import pytest
import torch
import torch.nn.functional as F
from flwr.app import Array, ArrayRecord, Message, MessageType, MetricRecord, RecordDict

from fl_lightning.engines import base
from fl_lightning.engines.base import pin
from fl_lightning.models.build import build_model
from fl_lightning.wire import flower_private
from fl_lightning.wire.messages import Roster, from_record, introduction, reply, requests, to_record
from tests.jobs import finish, outcome, small_run, small_training


def queries(engine):
    return [Message(to_record({}), node, MessageType.QUERY) for node in engine.get_node_ids()]


def test_flowers_private_api_is_where_we_left_it():
    run = flower_private.act_as_server()
    message = Message(to_record({}), 5, MessageType.TRAIN)
    flower_private.set_message_id(message, "abc")
    assert (message.metadata.run_id, message.metadata.src_node_id) == (run.run_id, 1)
    assert Message(to_record({}), reply_to=message).metadata.reply_to_message_id == "abc"


def test_our_quickly_built_messages_are_those_that_flower_builds():
    def assert_alike(ours, flowers):
        theirs = vars(flowers.metadata)
        times = {name: pytest.approx(theirs[name], abs=60) for name in ("_created_at", "_ttl")}
        assert vars(ours.metadata) == theirs | times
        assert ours.content.object_id == flowers.content.object_id

    flower_private.act_as_server()
    array = Array("uint8", (2,), "fl-lightning.bytes", b"ab")
    content = RecordDict({"payload": ArrayRecord({"codes": array})})
    flowers = Message(content, 7, MessageType.TRAIN, group_id="3")
    _, ours = requests({5: {}, 7: {"codes": b"ab"}}, round_=3)
    assert_alike(ours, flowers)
    flower_private.set_message_id(ours, "abc")
    content["coding"] = MetricRecord({"seconds": 0.5})
    answer = reply({"codes": b"ab"}, ours, coding_seconds=0.5)
    assert_alike(answer, Message(content, reply_to=ours))


def test_unequal_clients_are_spread_evenly():
    assert pin([10, 50, 20, 20], workers=2) == [1, 0, 1, 1]
    assert pin([5] * 4, workers=2) == [0, 1, 0, 1]


def test_a_pushed_message_is_pulled_once_by_its_id():
    engine = small_training().engine
    ids = engine.push_messages(queries(engine))
    (answer,) = engine.pull_messages([ids[2]])
    assert from_record(answer.content) == introduction(client=2, examples=33)
    assert len(engine.pull_messages(ids)) == 2


def test_the_roster_does_not_depend_on_the_order_of_nodes():
    training = small_training()
    nodes = training.engine.get_node_ids()
    training.engine.get_node_ids = lambda: nodes[::-1]
    assert Roster.query(training.engine) == Roster(tuple(nodes), (34, 33, 33))


def test_large_replies_are_made_only_as_they_are_read(monkeypatch):
    expected = finish(small_training({"data.clients": 8}))
    monkeypatch.setattr(base, "CALL_BYTES", 1)
    training = small_training({"data.clients": 8})
    calls, call = [], training.engine._call
    monkeypatch.setattr(training.engine, "_call", lambda *a: calls.append(a) or call(*a))
    next(training.engine.stream(queries(training.engine)))
    assert len(calls) == 1 + base.CALLS_AHEAD
    assert finish(training) == expected


def test_the_test_pass_equals_one_plain_forward_pass(monkeypatch):
    monkeypatch.setattr(base, "TEST_BATCH_PIXELS", 7 * 64)
    training = small_training()
    row, task, test = training.run_round(), training.task, training.engine.job.federation.held_out
    model = build_model(training.config, task).eval()
    model.load_state_dict(training.strategy.weights)
    images, labels = test["test"].inputs, test["test"].labels
    with torch.no_grad():
        logits = model((images.permute(0, 3, 1, 2) / 255 - task.mean[0]) / task.std[0])
    assert row["accuracy"] == (logits.argmax(1) == labels).sum().item() / 60
    assert row["loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-5)


@pytest.mark.parametrize("method", ["fedbif", "thrift", "heterosfl"])
def test_a_checkpoint_holds_only_the_clients_that_took_part(method):
    job = {"data.clients": 50, "train.clients_per_round": 2, "model.widths": [16, 4]}
    training = small_training(job | {"method.name": method, "train.momentum": 0.5})
    finish(training)
    took_part = {
        client for round_ in (1, 2, 3) for client in training.strategy.participants(round_)
    }
    assert {client for client, _, _ in training.engine.snapshot()} == took_part


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedavg", "fedbif"])
def test_parts_that_cross_ray_out_of_band_give_the_result_of_local(method):
    job = {"method.name": method, "model.widths": [128, 256], "train.rounds": 2}
    on_ray = small_run(job | {"engine.name": "ray", "engine.workers": 2})
    assert outcome(on_ray.folder) == outcome(small_run(job).folder)
