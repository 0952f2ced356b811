"""Each message starts a process that imports torch, so these runs are as short as can be."""

from contextlib import closing

import pytest

from tests.flower.deployment.superlink import Cluster, wait_until
from tests.jobs import SMALL, outcome, read_metrics, small_run

pytestmark = pytest.mark.slow

TWO = {"data.clients": 2, "data.train_size": 64}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        for client in range(2):
            cluster.start_node(client)
        yield cluster


def test_supernodes_give_the_result_of_local(cluster):
    """A split client keeps the most between messages. test_nodes.py has the other methods."""
    job = TWO | {"method.name": "heterosfl", "model.widths": [16, 8], "train.batch_size": 32}
    folder = cluster.submit("heterosfl", SMALL | job | {"train.rounds": 1})
    cluster.finished(folder)
    assert outcome(folder) == outcome(small_run(job | {"train.rounds": 1}).folder)


def test_thrift_survives_a_supernode_that_is_killed_and_started_again(cluster):
    job = TWO | {"method.name": "thrift", "train.rounds": 2, "train.min_replies": 2}
    folder = cluster.submit("thrift", SMALL | job)
    wait_until(lambda: (folder / "metrics.csv").exists() and read_metrics(folder))
    cluster.kill(cluster.nodes[1])
    cluster.start_node(1)
    assert "client 1 is back" in cluster.finished(folder)
    expected, last = small_run(job).metrics[-1], read_metrics(folder)[-1]
    assert int(last["downlink_bytes"]) == pytest.approx(1.5 * expected["downlink_bytes"], rel=0.05)
    assert float(last["loss"]) == pytest.approx(expected["loss"], rel=0.05)
