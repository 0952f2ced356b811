"""Each message starts a process that imports torch, so these runs are as short as can be."""

from contextlib import closing

import pytest

from tests.flower.deployment.superlink import Cluster, wait_until
from tests.jobs import SMALL, outcome, read_metrics, small_run


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        for client in range(3):
            cluster.start_node(client)
        yield cluster


@pytest.mark.parametrize(
    "job",
    [
        {"method.name": "fedbif", "train.rounds": 2, "method.bits": 2, "method.active_bits": 2},
        pytest.param(
            {
                "method.name": "heterosfl",
                "train.rounds": 1,
                "model.widths": [16, 8],
                "train.batch_size": 34,
            },
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda job: job["method.name"],
)
def test_three_supernodes_give_the_result_of_local(cluster, job):
    folder = cluster.submit(job["method.name"], SMALL | job)
    cluster.finished(folder)
    assert outcome(folder) == outcome(small_run(job).folder)


def test_thrift_survives_a_supernode_that_is_killed_and_started_again(cluster):
    job = {"method.name": "thrift", "train.rounds": 2, "train.min_replies": 3}
    folder = cluster.submit("thrift", SMALL | job)
    wait_until(lambda: (folder / "metrics.csv").exists() and read_metrics(folder))
    cluster.kill(cluster.nodes[1])
    cluster.start_node(1)
    assert "client 1 is back" in cluster.finished(folder)
    expected, last = small_run(job).metrics[-1], read_metrics(folder)[-1]
    assert int(last["downlink_bytes"]) == pytest.approx(
        4 / 3 * expected["downlink_bytes"], rel=0.05
    )
    assert float(last["loss"]) == pytest.approx(expected["loss"], rel=0.05)
