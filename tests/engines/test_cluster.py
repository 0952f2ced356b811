"""A real Ray cluster of two nodes on loopback, with one logical GPU each."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.jobs import SMALL, command, outcome, small_run, words

# The data file is gone before any worker starts, as on a node with no shared file system.
DRIVER = """
import json, os, sys
import fl_lightning
from fl_lightning.engines.ray_actors import RayEngine
from fl_lightning.training import footprint

footprint.MAX_STATE_IN_MEMORY_BYTES = 0
build = RayEngine._build_workers

def where(actor):
    import ray
    node = ray.get_runtime_context().get_node_id()
    return node, ray.get_gpu_ids(), actor._worker._job.scratch

def build_and_report(engine):
    import ray
    os.remove("set.npz")
    build(engine)
    print(json.dumps(ray.get([actor.__ray_call__.remote(where) for actor in engine._pool.actors])))

RayEngine._build_workers = build_and_report
fl_lightning.run("digits", json.loads(sys.argv[1]), out="on the cluster")
"""
CLUSTER = """
import sys
from ray._private.node import Node
from ray.cluster_utils import Cluster

Node.start_api_server = lambda *args, **kwargs: None  # it would ask cloud metadata addresses
node = dict(num_cpus=2, num_gpus=1, resources={"TPU": 0}, object_store_memory=100_000_000)
cluster = Cluster()
cluster.add_node(include_dashboard=False, **node)
cluster.add_node(**node)
print(cluster.address, flush=True)
sys.stdin.read()
"""
ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def address():
    with tempfile.TemporaryDirectory(prefix="fl-", dir="/tmp") as folder:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        arguments = [sys.executable, "-c", CLUSTER]
        environment = os.environ | ENVIRONMENT | {"RAY_TMPDIR": folder}
        with psutil.Popen(arguments, env=environment, **pipes) as cluster:
            yield next(line for line in cluster.stdout if line.startswith("127.0.0.1:")).strip()
            for process in cluster.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            cluster.kill()


@pytest.mark.slow
def test_a_job_uses_every_gpu_of_both_nodes_and_gives_the_local_result(address):
    x, y = np.random.default_rng(0).integers(256, size=(100, 8, 8), dtype="u1"), np.arange(100) % 2
    np.savez("set.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    job = SMALL | {"data.name": "npz", "data.root": "set.npz"}
    small_run(job, out="here")

    job |= {"engine.name": "ray", "engine.address": address, "engine.gpus_per_worker": 1}
    driver = [sys.executable, "-c", DRIVER, json.dumps(job)]
    output = subprocess.check_output(driver, env=os.environ | ENVIRONMENT, timeout=240)
    nodes, gpus, folders = zip(*json.loads(output), strict=True)
    assert len(set(nodes)) == len(nodes) == 2
    assert [len(ids) for ids in gpus] == [1, 1]
    assert folders == (None, None)
    assert outcome("on the cluster") == outcome("here")


@pytest.mark.slow
def test_a_request_that_the_cluster_cannot_meet_fails_at_once(address):
    job = {"engine.address": address, "engine.workers": 3, "engine.gpus_per_worker": 0.75}
    result = command("run", *words(job), "--out", "a", **ENVIRONMENT)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "engine.workers = 3" in result.stderr
    assert result.stderr.count("2 CPUs and 1 GPUs") == 2
    assert not Path("a").exists()


def test_an_address_where_nothing_listens_fails_at_once():
    result = command("run", f"engine.address=127.0.0.1:{free_port()}")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "cannot join a Ray cluster" in result.stderr
