import itertools
from types import SimpleNamespace

import pytest

import fl_lightning
from fl_lightning.link import meter as stopwatch
from fl_lightning.link.downlink import chain
from tests.jobs import small_run


@pytest.fixture(autouse=True)
def _each_coding_takes_a_second(monkeypatch):
    clock = SimpleNamespace(perf_counter=itertools.count().__next__)
    monkeypatch.setattr(stopwatch, "time", clock)


def test_a_runs_coding_time_is_the_servers_and_the_clients_and_survives_a_resume():
    stopped = small_run({"method.name": "fedpaq", "train.rounds": 1})
    # Each of three clients receives and replies, and the server reads each reply. The server also
    # writes the requests, and publishes the first model and the next.
    assert stopped.summary["coding_seconds"] == 3 * 3 + 3
    resumed = fl_lightning.resume(stopped.folder, {"train.rounds": 2})
    assert resumed.summary["coding_seconds"] == 2 * (3 * 3 + 2) + 1


def test_parts_of_one_kind_count_together_whichever_tensor_and_difference_they_are_of():
    traffic = stopwatch.Traffic()
    difference = {"key": bytes(4), "codes/weight": bytes(10), "codes/bias": bytes(1)}
    traffic.count("downlink", 0, {"base": bytes(4), **chain([difference, difference])})
    assert traffic.by_kind("downlink") == {"base": 4, "codes": 22, "key": 8}
