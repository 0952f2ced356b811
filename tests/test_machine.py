import os

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from fl_lightning import machine
from fl_lightning.training.runner import computing
from tests.jobs import small_config


@pytest.mark.parametrize(
    ("listed", "folder", "quota", "cpus"),
    [
        ("4:cpu,cpuacct:/docker/a", "cpu,cpuacct/docker/a", 250_000, 3),
        ("4:cpu,cpuacct:/docker/a", "cpu,cpuacct", 200_000, 2),
        ("4:cpuacct,cpu:/docker/a", "cpu/docker", 50_000, 1),
        ("4:cpu,cpuacct:/", "cpu,cpuacct", -1, 64),
        ("0::/job", "job", 400_000, 4),
        ("0::/job", "job", "max", 64),
    ],
)
def test_a_control_groups_quota_limits_the_cpus(listed, folder, quota, cpus, tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text(f"5:memory:/other\n{listed}\n")
    (group := tmp_path / folder).mkdir(parents=True)
    if listed.startswith("0::"):
        (group / "cpu.max").write_text(f"{quota} 100000\n")
    else:
        (group / "cpu.cfs_quota_us").write_text(f"{quota}\n")
        (group / "cpu.cfs_period_us").write_text("100000\n")
    monkeypatch.setattr(machine, "_OWN_CONTROL_GROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "_CONTROL_GROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)
    assert machine.usable_cpus() == cpus


def test_numpy_keeps_to_the_jobs_threads_and_gets_its_own_back():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        with computing(small_config()):
            assert threads() == {1}
        assert threads() == {2}
