"""Both apps over a Grid in this process, whose nodes fail on cue."""

import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from PIL import Image

import fl_lightning
from fl_lightning import app
from fl_lightning.flower.deployment import engine
from fl_lightning.flower.deployment.own_data import own_splits
from fl_lightning.flower.deployment.run_config import read_job
from fl_lightning.settings.methods import METHODS
from fl_lightning.wire.flower_private import act_as_server, set_message_id
from fl_lightning.wire.messages import BaseGrid
from tests.flower.sites.hospitals import patients, watchful_job, write_tables
from tests.jobs import SMALL, outcome, read_metrics, small_config, small_job, small_run, words

RUN_IDS = itertools.count(100)


class Nodes(BaseGrid):
    """`mishap(grid, message)` precedes each delivery, and may return "slow", "lost" or an Error."""

    def __init__(self, job, configs=None, mishap=lambda grid, message: None):
        super().__init__(act_as_server(next(RUN_IDS)))
        self.run_config = {"config": "digits", "set": " ".join(words(SMALL | job)), "out": "run"}
        self.mishap, self.contexts, self.replies, self.slow = mishap, {}, {}, {}
        self.ids, self.keys, self.sent = itertools.count(1000, -7), itertools.count(), 0
        for config in configs or [{"partition-id": client} for client in range(3)]:
            self.start(config)

    def start(self, config, node=None):
        node = node or next(self.ids)
        self.contexts[node] = Context(self.run.run_id, node, config, RecordDict(), self.run_config)

    def client_of(self, message):
        return self.contexts[message.metadata.dst_node_id].node_config["partition-id"]

    def get_node_ids(self):
        return list(self.contexts)

    def push_messages(self, messages):
        for message in messages:
            set_message_id(message, key := str(next(self.keys)))
            if message.metadata.message_type == "train":
                self.sent += sum(len(array.data) for array in message.content["payload"].values())
            fate = self.mishap(self, message) if message.metadata.message_type == "train" else None
            if isinstance(fate, Error):
                self.replies[key] = Message(fate, reply_to=message)
            elif fate != "lost":
                reply = app.client(message, self.contexts[message.metadata.dst_node_id])
                (self.slow if fate else self.replies)[key] = reply
            yield key

    def pull_messages(self, message_ids):
        return [self.replies.pop(key) for key in reversed(message_ids) if key in self.replies]

    def send_and_receive(self, messages, *, timeout=None):
        raise AssertionError("it would wait for nodes that are gone")

    def serve(self):
        app.server(self, Context(self.run.run_id, 1, {}, RecordDict(), self.run_config))
        return read_metrics("run")


def once(client, round_, act, skip=0):
    """Return a mishap that befalls one of that client's messages in that round."""
    counter = itertools.count()

    def mishap(grid, message):
        is_due = (grid.client_of(message), message.metadata.group_id) == (client, str(round_))
        return act(grid, message.metadata.dst_node_id) if is_due and next(counter) == skip else None

    return mishap


def vanish(grid, node):
    del grid.contexts[node]
    return "lost"


def restart_under_a_new_id(grid, node):
    grid.start(grid.contexts[node].node_config)  # the SuperLink still lists the old one
    return "lost"


def restart_with_its_key(grid, node):
    grid.start(grid.contexts[node].node_config, node)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_the_result_of_local(method):
    job = {"method.name": method, "model.widths": [16, 8], "network.dropout": 0.2}
    Nodes(job).serve()
    assert outcome("run") == outcome(small_run(job).folder)


def test_secure_aggregation_gives_the_result_of_local():
    job = {"method.name": "thrift", "privacy.secure_aggregation": True, "train.rounds": 1}
    assert Nodes(job).serve()[0]["train_loss"]
    assert outcome("run") == outcome(small_run(job).folder)


@pytest.mark.parametrize("restart", [restart_under_a_new_id, restart_with_its_key])
@pytest.mark.parametrize("method", ["fedavg", "signsgd", "thrift", "fedbif"])
def test_a_node_that_restarts_is_sent_what_it_lost_and_all_of_that_is_counted(method, restart):
    job = {"method.name": method, "train.min_replies": 3, "train.rounds": 4}
    grid = Nodes(job, mishap=once(1, 3, restart))
    rows, expected = grid.serve(), small_run(job)
    assert sum(int(row["downlink_bytes"]) for row in rows) == grid.sent > expected.downlink_bytes
    # Under Thrift the node goes on with differences of its own, which may have more bits.
    most = 1.6 if method == "thrift" else 1.1
    assert int(rows[3]["downlink_bytes"]) < most * expected.metrics[3]["downlink_bytes"]
    if method in ("fedavg", "signsgd"):  # whose clients remember nothing that cannot be sent
        assert outcome("run")[1] == outcome(expected.folder)[1]


def test_a_split_client_that_restarts_in_a_round_joins_the_next():
    job = {"method.name": "sfl"}
    rows = Nodes(job, mishap=once(1, 2, restart_with_its_key, skip=1)).serve()
    uplinks = [int(row["uplink_bytes"]) for row in rows]
    assert uplinks[1] < uplinks[2] == small_run(job).metrics[2]["uplink_bytes"]


@pytest.mark.parametrize(
    ("act", "timeout", "replies"),
    [
        (lambda *_: "slow", 0.3, [3, 2, 3]),
        (vanish, 1e6, [3, 2, 2]),
    ],
    ids=["slow", "gone"],
)
def test_a_round_goes_on_with_the_replies_that_it_has(act, timeout, replies, caplog):
    job = {"method.name": "fedavg", "train.round_timeout": timeout, "train.min_replies": 2}
    rows = Nodes(job, mishap=once(1, 2, act)).serve()
    assert [3 * int(row["uplink_bytes"]) / int(rows[0]["uplink_bytes"]) for row in rows] == replies
    assert "round 2: no reply from client 1" in caplog.text


def test_a_process_that_dies_is_tried_three_times():
    crash, job = Error(ErrorCode.CLIENT_APP_CRASHED, "killed"), {"method.name": "fedavg"}
    tries = []

    def mishap(grid, message):
        if grid.client_of(message) == 1:
            tries.append(message.metadata.group_id)
            return crash if tries[-1] == "2" or len(tries) == 1 else None
        return None

    uplinks = [int(row["uplink_bytes"]) for row in Nodes(job, mishap=mishap).serve()]
    assert tries == [*"112223"]
    assert uplinks[0] == uplinks[2] == 1.5 * uplinks[1]


def test_too_few_replies_stop_the_run_and_leave_its_last_model():
    job = {"train.round_timeout": 0.3, "train.min_replies": 3}
    with pytest.raises(fl_lightning.RunError, match=r"round 3: 2 clients replied within.* = 3"):
        Nodes(job, mishap=once(1, 3, vanish)).serve()
    assert outcome("run") == outcome(small_run({"train.rounds": 2}).folder)
    with pytest.raises(fl_lightning.InputError, match="Flower's nodes held its clients"):
        fl_lightning.resume("run")


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ([{"partition-id": k, "num-partitions": 2} for k in (0, 1)], "2 nodes.*data.clients = 3"),
        ([{"partition-id": k} for k in (0, 1, 1)], "two nodes have partition-id 1"),
        ([{"partition-id": k} for k in (0, 1, 3)], "partition-id from 0 to 2.* has 3"),
        ([{}], "has none"),
        ([{"partition-id": k} for k in (0, 2)], "no node with partition-id 1 has answered"),
    ],
)
def test_nodes_that_do_not_match_the_config_are_reported_before_training(
    configs, message, monkeypatch
):
    monkeypatch.setattr(engine, "_LEAST_GATHERING_SECONDS", 0)
    with pytest.raises(fl_lightning.InputError, match=message):
        Nodes({"train.round_timeout": 0.3}, configs).serve()
    assert not Path("run").exists()


def test_each_node_may_have_its_own_files_with_only_some_classes():
    shades = {"black": 0, "grey": 120, "white": 250}
    held = {"a/train": ["white"], "b/train": ["black", "grey"], "c/train": ["grey", "white"]}
    for folder, names in (held | {"server/test": list(shades)}).items():
        for name, number in itertools.product(names, range(12)):
            Path(folder, name).mkdir(parents=True, exist_ok=True)
            side = 6 if folder[0] == "b" else 4
            Image.new("L", (side, side), shades[name]).save(f"{folder}/{name}/{number}.png")
    Path("bare.py").write_text(
        "from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(16, 3))"
    )
    job = {"data.name": "folder", "data.root": "server", "model.name": "bare.py:net"}
    job |= {"data.train_size": "all", "data.test_size": "all", "train.rounds": 25}
    configs = [{"partition-id": k, "data-root": root} for k, root in enumerate("abc")]
    assert float(Nodes(job | {"method.name": "fedavg"}, configs).serve()[-1]["accuracy"]) == 1
    assert json.loads(Path("run/summary.json").read_text())["task"]["classes"] == list(shades)


@pytest.mark.parametrize(
    ("side", "labels", "message"),
    [(5, [0, 1], r"shape \(1, 5, 5\), the server's \(1, 6, 6\)"), (6, [0, 7], r"lacks: \['7'\]")],
)
def test_a_nodes_data_that_does_not_suit_the_servers_is_named(side, labels, message, caplog):
    np.savez("server", x_test=np.zeros((4, 6, 6), "u1"), y_test=[0, 1, 0, 1])
    np.savez("node", x_train=np.zeros((2, side, side), "u1"), y_train=labels)
    job = {"data.name": "npz", "data.root": "server.npz", "data.train_size": 4, "data.test_size": 4}
    with pytest.raises(fl_lightning.InputError, match="cannot take part: its") as told:
        Nodes(job, [{"partition-id": 0, "data-root": "node.npz"}]).serve()
    assert re.search(message, caplog.text)
    assert "'7'" not in str(told.value)


def test_a_nodes_traceback_stays_in_its_own_log(caplog):
    Path("own.py").write_text(
        "from pathlib import Path\nfrom torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def __init__(self): super().__init__(64, 10)\n"
        "    def forward(self, x):\n"
        "        if Path('run/summary.json').exists(): raise KeyError('PLANTED')\n"
        "        return super().forward(x.flatten(1))\n"
    )
    with pytest.raises(fl_lightning.RunError, match="client 0 failed: KeyError; its own log"):
        Nodes({"model.name": "own.py:Net"}).serve()
    assert "PLANTED" in caplog.text
    assert "PLANTED" not in Path("run/summary.json").read_text()


def test_set_takes_lists_and_paths_with_spaces():
    config = read_job({"set": " model.widths=[4, 8]  data.root='/my data/a b=c' train.lr=.5 "})
    assert (config.model.widths, config.train.lr) == ((4, 8), 0.5)
    assert config.data.root == Path("/my data/a b=c")


def test_min_replies_holds_for_simulated_dropouts_too():
    with pytest.raises(
        fl_lightning.RunError, match=r"\d clients replied, and train.min_replies = 3"
    ):
        small_run({"network.dropout": 0.9, "train.min_replies": 3}, out="a")
    assert fl_lightning.resume("a", {"train.min_replies": "auto"}).summary["rounds"] == 3


class Refusing(Nodes):
    """Does not take the messages for which `refuses(grid, message, batch)` is true."""

    def __init__(self, job, refuses, gap=()):
        super().__init__({"method.name": "fedavg"} | job)
        self.refuses, self.gap = refuses, gap

    def push_messages(self, messages):
        for message in messages:
            if self.refuses(self, message, messages):
                yield from self.gap
            else:
                yield from super().push_messages([message])


@pytest.mark.parametrize("gap", [(), [None], [""]], ids=["left out", "None", "empty"])
@pytest.mark.parametrize("kind", ["query", "train"])
def test_a_message_that_flower_does_not_take_is_sent_again_to_the_right_client(kind, gap):
    tries = itertools.count()

    def refuses(grid, message, _):
        is_due = (message.metadata.message_type, grid.client_of(message)) == (kind, 1)
        return is_due and next(tries) == 0

    Refusing({}, refuses, gap).serve()
    assert outcome("run") == outcome(small_run({"method.name": "fedavg"}).folder)


def test_messages_that_are_too_large_together_go_one_at_a_time():
    Refusing({}, lambda grid, message, batch: len(batch) > 1).serve()
    assert outcome("run") == outcome(small_run({"method.name": "fedavg"}).folder)


@pytest.mark.parametrize(
    ("kind", "error", "message"),
    [
        ("query", fl_lightning.InputError, "takes no message for node"),
        ("train", fl_lightning.RunError, "round 1: Flower's runtime took no message in 3 tries"),
    ],
)
def test_a_runtime_that_takes_nothing_ends_the_run(kind, error, message):
    with pytest.raises(error, match=message):
        Refusing({}, lambda grid, sent, _: sent.metadata.message_type == kind).serve()


def test_a_validation_step_has_the_rows_that_it_has_on_our_engines():
    write_tables()
    job = watchful_job() | {"data.root": "all.csv"}
    Nodes(job).serve()
    assert outcome("run") == outcome(small_run(job).folder)


@pytest.mark.parametrize(
    ("share", "validates", "sizes"),
    [("auto", True, [40, 7]), (0.25, True, [30, 10]), (0.25, False, [40, 0]), (0, True, [40, 0])],
)
def test_a_node_with_its_own_files_validates_on_its_own_rows(share, validates, sizes):
    write_tables()
    Path("node").mkdir()
    for split, rows in {"train": 40, "test": 9, "val": 7}.items():
        patients(1, rows).to_csv(f"node/{split}.csv", index=False)
    job = {"data.name": "csv", "data.target": "outcome", "model.name": "mlp"}
    task = small_job(job | {"data.root": "all.csv", "data.ignore": "site"}).federation.task
    config = small_config(job | {"data.root": "node", "data.validation": share})
    splits = own_splits(config, task, 0, validates=validates)
    assert [len(each or ()) for each in splits] == sizes
    assert {each.inputs.shape[1:] for each in splits if each} == {task.shape}


def test_a_nodes_own_table_is_encoded_as_the_servers_is():
    Path("server.csv").write_text("x,kind,label\n" + "0,a,no\n2,b,yes\n" * 10)
    Path("node.csv").write_text("label;kind;x\nyes;b;3,0\nyes;new;1,0\n")
    job = {"data.name": "csv", "model.name": "mlp"}
    task = small_job(
        job | {"data.root": "server.csv", "data.train_size": "all", "data.test_size": "all"}
    ).federation.task
    examples, _ = own_splits(small_config(job | {"data.root": "node.csv"}), task, 0)
    (x, kind), inputs = task.columns, examples.inputs
    assert (inputs[:, 0] * x["std"] + x["mean"]).tolist() == pytest.approx([3, 1])
    assert inputs[:, 1:].tolist() == [[name == "b" for name in kind["categories"]], [0, 0]]
    assert examples.labels.tolist() == [1, 1]
