import pytest

from fl_lightning import InputError
from fl_lightning.engines.placement import Machine, Placement, place_workers
from fl_lightning.machine import usable_cpus
from tests.jobs import small_config

CLUSTER = [Machine("head", 4, 0), Machine("a", 8, 2), Machine("b", 8, 1)]


def placed(nodes, shared=True, **engine):
    settings = {f"engine.{key}": value for key, value in ({"device": "auto"} | engine).items()}
    return place_workers(small_config({"data.clients": 10, **settings}), nodes, shared=shared)


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ({}, Placement(("a", "b", "a"), 1, 1)),
        ({"workers": 4}, Placement(("a", "b", "a", "b"), 1, 0.5)),
        ({"gpus_per_worker": 0.5}, Placement(("a", "b", "a", "b", "a", "a"), 1, 0.5)),
        ({"gpus_per_worker": 0.1, "threads": 4}, Placement(("a", "b", "a", "b"), 4, 0.1)),
        ({"device": "cpu", "threads": 4}, Placement(("head", "a", "b", "a", "b"), 4, 0)),
    ],
)
def test_workers_are_spread_over_nodes_and_gpus(engine, expected):
    assert placed(CLUSTER, **engine) == expected


@pytest.mark.parametrize(
    ("nodes", "engine"),
    [
        (CLUSTER, {"workers": 4, "gpus_per_worker": 1}),
        (CLUSTER, {"workers": 4, "gpus_per_worker": 0.6}),
        (CLUSTER, {"threads": 9}),
        (CLUSTER[:1], {"device": "cuda"}),
        ([Machine("busy", 4, 0, owns_gpus=True)], {}),
    ],
)
def test_a_request_that_cannot_be_met_says_what_is_there(nodes, engine):
    with pytest.raises(InputError, match=r"gpus_per_worker = .*nodes have 4 CPUs and 0 GPUs"):
        placed(nodes, **engine)


def test_on_our_own_machine_workers_fill_the_cpus_and_may_share_them():
    machine = [Machine("", 4, 0)]
    assert len(placed(machine, shared=False, threads=2).nodes) == 2
    assert len(placed(machine, shared=False, threads=16).nodes) == 1
    assert placed(machine, shared=False, workers=8) == Placement(("",) * 8, 0.5, 0)


def test_every_local_gpu_is_used_however_few_the_cpus():
    assert placed([Machine("", 1, 4)], shared=False) == Placement(("",) * 4, 0.25, 1)


def test_slurms_allotment_bounds_the_cpus(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert usable_cpus() == 1
