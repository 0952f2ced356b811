"""Messages that are lost, late or repeated, nodes that restart, and sides that do not match."""

import copy
import gc
import random
import struct
import tracemalloc

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from fl_lightning import CompressedStrategy, CompressionMod, InputError
from fl_lightning.flower.compression import frames
from fl_lightning.link.server import ServerLink
from tests.flower.compression.apps import (
    InProcess,
    Walk,
    arrays_of,
    gaussian,
    record_of,
    reply_with,
)
from tests.jobs import REPOSITORY

MISHAPS = [
    "none",
    "lost request",
    "lost reply",
    "late reply",
    "late request",
    "repeated request",
    "repeated reply",
    "restart",
]
TURNS = f"{REPOSITORY}/examples/stateful_codec.py:TakeTurns"


class Unreliable(InProcess):
    def __init__(self, app, mishaps):
        super().__init__(app, nodes=3)
        self.mishaps, self.late_replies, self.late_requests = iter(mishaps), [], []

    def send_and_receive(self, messages, *, timeout=None):
        deliver, replies, requests = super().send_and_receive, self.late_replies, self.late_requests
        self.late_replies, self.late_requests = [], []
        for message in messages:
            mishap = next(self.mishaps, "none")
            if mishap == "restart":
                self.states.pop(message.metadata.dst_node_id, None)
            if mishap == "late request":
                self.late_requests.append(message)
            elif mishap != "lost request":
                own = deliver([message] * (1 + (mishap == "repeated request")))
                own = [*own, *copy.deepcopy(own)] if mishap == "repeated reply" else own
                if mishap != "lost reply":
                    (self.late_replies if mishap == "late reply" else replies).extend(own)
        return replies + deliver(requests)


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from(MISHAPS), min_size=10, max_size=40),
    st.sampled_from(
        [
            {"codec": "float16", "feedback": "ef21"},
            {"codec": TURNS, "turns": 1, "feedback": "ef21"},
            {"codec": "eden", "bits": 8},
        ]
    ),
)
def test_no_mishap_ever_gives_a_wrong_model_or_reply(mishaps, both):
    """The codecs are nearly exact, so any confusion of state stands out."""
    base = gaussian(600)
    models = [base + gaussian(600, round_ + 1) / 10 for round_ in range(16)]
    app, answered = ClientApp(mods=[CompressionMod(**both)]), []

    @app.train()
    def train(message, context):
        round_, held = message.content["config"]["round"], arrays_of(message.content["arrays"])["w"]
        np.testing.assert_allclose(held, models[round_], atol=0.03)
        seed = next(seeds)  # so that a repeated request gets another reply
        return reply_with({"w": held + gaussian(600, seed) / 10}, message, round=round_, seed=seed)

    class Watching(FedAvg):
        def start(self, grid):
            for round_, model in enumerate(models):
                content = {
                    "arrays": record_of({"w": model}),
                    "config": ConfigRecord({"round": round_}),
                }
                messages = [
                    Message(RecordDict(content), node, "train") for node in grid.get_node_ids()
                ]
                replies = [r.content for r in grid.send_and_receive(messages) if r.has_content()]
                answered.append(len(replies))
                for reply in replies:
                    wanted = (
                        models[reply["metrics"]["round"]]
                        + gaussian(600, reply["metrics"]["seed"]) / 10
                    )
                    np.testing.assert_allclose(reply["arrays"]["w"].numpy(), wanted, atol=0.03)

    seeds = iter(range(100, 1000))
    CompressedStrategy(Watching(), **both).start(Unreliable(app, mishaps))
    assert answered[-1] == 3


@settings(max_examples=8, phases=[Phase.generate])
@given(st.lists(st.sampled_from(MISHAPS), min_size=15, max_size=40))
def test_under_thrift_a_node_holds_exactly_the_copy_that_the_server_has_on_record(mishaps):
    request, recorded = ServerLink.request, set()

    def recording(*arguments, **options):
        requests = request(*arguments, **options)
        recorded.update(ticket.copy.weights["w"].tobytes() for _, ticket in requests.values())
        return requests

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ServerLink, "request", recording)
        walk = Walk.of(w=300).run(14, lambda app: Unreliable(app, mishaps))
    assert walk.seen
    assert {held["w"].tobytes() for held in walk.seen} <= recorded


def test_lost_replies_cost_no_whole_models():
    def lossy(app):
        grid, luck = InProcess(app), random.Random(0)
        grid.lose = lambda _: luck.random() < 0.3
        return grid

    walk = Walk.of(w=20_000).run(20, lossy)
    assert (
        sum(way == "down" and "w" in content.get("arrays", ()) for way, content in walk.grid.seen)
        == 4
    )
    assert walk.missed() < 0.1


@pytest.mark.parametrize("values", [20_000, 70_000], ids=["a small model", "a large one"])
def test_rarely_asked_nodes_cost_one_difference_and_new_ones_six_bits_a_value(values):
    walk = Walk.of(w=values).run(25, lambda app: InProcess(app, 24), FedAvg(0.17, 0))
    records = [c["arrays"] for way, c in walk.grid.seen if way == "down" and "arrays" in c]
    assert ["w" in record for record in records] == [True] * 4 + [False] * 96
    codes = [record["fl-lightning"].data for record in records[4:]]
    sizes = [("layout" in frames.read_notes(code), 8 * len(code) / values) for code in codes]
    fresh = [bits for is_fresh, bits in sizes if is_fresh]
    assert len(fresh) <= 20 and 6 < min(fresh) <= max(fresh) < 6.6
    assert max(bits for is_fresh, bits in sizes[-10:] if not is_fresh) < 1.8
    assert walk.missed() < 0.1


@pytest.mark.slow
def test_the_servers_memory_levels_off_with_a_thousand_nodes():
    class Forgetful(InProcess):
        def send_and_receive(self, messages, *, timeout=None):
            self.seen.clear(), self.states.clear(), walk.seen.clear()
            replies = super().send_and_receive(messages)
            return replies[1:]

    class Measuring(FedAvg):
        def configure_train(self, round_, *rest):
            if round_ % 20 == 0:
                gc.collect()
                used.append(tracemalloc.get_traced_memory()[0])
            return super().configure_train(round_, *rest)

    walk, used = Walk.of(w=20_000), []
    tracemalloc.start()
    try:
        walk.run(60, lambda app: Forgetful(app, 1000), Measuring(0.005, 0), codec="float16")
    finally:
        tracemalloc.stop()
    assert used[2] - used[1] < 2 * 80_000  # a hundred nodes more cost less than two models


def test_a_damaged_reply_becomes_an_error():
    class Damaging(InProcess):
        def send_and_receive(self, messages, *, timeout=None):
            replies = super().send_and_receive(messages)
            if replies and (code := replies[0].content.get("arrays", {}).get("fl-lightning")):
                code.data = code.data[:-9] + bytes(9)
            return replies

    class Counting(FedAvg):
        def aggregate_train(self, round_, replies):
            reasons.extend(reply.error.reason for reply in replies if reply.has_error())
            return super().aggregate_train(round_, replies)

    reasons = []
    assert Walk.of(w=2000).run(10, Damaging, Counting(fraction_evaluate=0)).missed() < 0.3
    assert ["damaged" in reason for reason in reasons] == [True] * 10


def test_a_node_refuses_the_header_of_another_version():
    InProcess(None)
    content = RecordDict({"fl-lightning": ConfigRecord({"": struct.pack("<4I", 2, 0, 1, 0)})})
    with pytest.raises(InputError, match="another version of fl-lightning"):
        CompressionMod()(Message(content, 10, "train"), Context(1, 10, {}, RecordDict(), {}), None)


@pytest.mark.parametrize(
    ("reason", "message"),
    [
        (
            f"InputError: {frames.OTHER_VERSION}",
            "install the same",
        ),
        (f"InputError: {frames.OTHER_CODEC}", "different codecs"),
    ],
)
def test_the_server_stops_when_a_node_can_never_agree(reason, message):
    def refusing(_):
        return InProcess(lambda request, context: Message(Error(2, reason), reply_to=request))

    with pytest.raises(InputError, match=message):
        Walk.of(w=2000).run(grid=refusing)


def test_a_model_that_comes_back_from_an_evaluation_is_not_taken_for_an_update():
    class Echoing(Walk):
        def app(self, *mods):
            app = super().app(*mods)
            app.evaluate()(lambda m, _: reply_with(arrays_of(m.content["arrays"]), m, loss=0))
            return app

    walk, silent = Echoing.of(w=20_000).run(8, inner=FedAvg()), Walk.of(w=20_000).run(8)
    assert walk.traffic.uplink_bytes < 1.2 * silent.traffic.uplink_bytes
