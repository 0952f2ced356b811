"""Where workers land among the logical GPUs of a real Ray."""

import time
from collections import Counter
from contextlib import contextmanager

import pytest

from fl_lightning import InputError
from fl_lightning.engines import ray_pool
from fl_lightning.engines.placement import Placement
from fl_lightning.engines.ray_session import free_nodes, local_ray

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _four_gpus():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        with local_ray(cpus=1, gpus=4, store_bytes=1):
            yield


@contextmanager
def workers_on_each_gpu(workers, share, node=""):
    class Worker:
        def gpus(self):
            import ray

            return ray.get_gpu_ids()

    pool = ray_pool.ActorPool(Worker, Placement((node,) * workers, 0.1, share))
    try:
        calls = enumerate(pool.call_all("gpus"))
        counts = Counter(gpu for each in calls for gpu in pool.result(*each, seconds=120))
        yield sorted(counts.values())
    finally:
        pool.stop()


@pytest.fixture(autouse=True)
def _all_are_given_back():
    yield
    deadline = time.monotonic() + 30
    while free_nodes()[0].gpus < 4:
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.mark.parametrize(
    ("workers", "share", "expected"),
    [(4, 0.25, [1] * 4), (6, 0.25, [1, 1, 2, 2]), (5, 0.5, [1, 1, 1, 2]), (2, 2, [1] * 4)],
)
def test_workers_spread_evenly(workers, share, expected):
    with workers_on_each_gpu(workers, share) as counts:
        assert counts == expected


def test_what_others_leave_of_each_gpu_is_used_but_not_added_up(monkeypatch):
    monkeypatch.setattr(ray_pool, "RESERVE_SECONDS", 2)
    node = free_nodes()[0].id
    with workers_on_each_gpu(4, 0.6, node):
        refusal = pytest.raises(InputError, match="no single GPU has 1 free")
        with refusal, workers_on_each_gpu(1, 1, node):
            pass
        with workers_on_each_gpu(4, 0.4, node) as counts:
            assert counts == [1] * 4
