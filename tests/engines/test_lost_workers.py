"""Real Ray workers and drivers, really killed."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import fl_lightning
from fl_lightning import RunError
from fl_lightning.training import footprint
from tests.jobs import COMMAND, SMALL, outcome, small_run, words
from tests.processes import strike, survivors, worker_process

pytestmark = pytest.mark.slow

JOB = {"model.widths": [16, 8], "train.rounds": 6, "train.momentum": 0.5}
ONE_WORKER = {"engine.name": "ray", "engine.workers": 1}


@pytest.mark.parametrize(("method", "workers"), [("fedbif", 2), ("heterosfl", 1)])
def test_a_run_that_loses_workers_reaches_the_same_result(monkeypatch, caplog, method, workers):
    job = JOB | {"method.name": method}
    small_run(job, out="undisturbed")
    monkeypatch.setattr(footprint, "MAX_STATE_IN_MEMORY_BYTES", 0)
    for moment, round_ in (("round", 3), ("checkpoint", 5)):
        strike(monkeypatch.setattr, moment, round_, lambda e: worker_process(e, workers - 1).kill())
    small_run(job | {"engine.name": "ray", "engine.workers": workers}, out="struck")
    assert caplog.text.count(f"worker {workers - 1} died; going back") == 2
    assert outcome("struck") == outcome("undisturbed")


def test_a_hung_worker_times_out_and_the_third_loss_in_a_row_ends_the_run(monkeypatch, caplog):
    signals, victims = [signal.SIGSTOP, signal.SIGKILL, signal.SIGKILL], []

    def attack(engine):
        victims.append(worker_process(engine, 0))
        victims[-1].send_signal(signals.pop(0))

    strike(monkeypatch.setattr, "round", 3, attack, times=3)
    with pytest.raises(RunError, match="round 3: lost a worker 3 times in a row"):
        small_run(JOB | ONE_WORKER | {"train.round_timeout": 5}, out="a")
    assert "gave no answer in 5 s" in caplog.text
    assert json.loads(Path("a/summary.json").read_text())["status"] == "failed"
    assert survivors(victims) == []


def test_a_killed_driver_leaves_no_worker_and_its_run_resumes_on_another_engine():
    arguments = [COMMAND, "run", *words(SMALL | ONE_WORKER | {"train.rounds": 30}), "--out", "a"]
    with psutil.Popen(arguments, stdout=subprocess.PIPE, text=True) as driver:
        next(line for line in driver.stdout if line.startswith("round  3"))
        family = driver.children(recursive=True)
        assert any("Actor" in " ".join(process.cmdline()) for process in family)
        driver.kill()
    assert survivors(family) == []

    assert list(Path("a/checkpoint").glob("round-*"))
    fl_lightning.resume("a", {"engine.name": "local"})
    small_run({"train.rounds": 30}, out="b")
    assert outcome("a") == outcome("b")


def test_a_ray_that_the_user_imported_first_still_listens_on_loopback_alone():
    script = (
        "import ray, psutil\n"
        "from fl_lightning.engines.ray_session import local_ray\n"
        "with local_ray(1, 0, 100_000_000):\n"
        "    assert ray.get(ray.remote(lambda: 1).remote()) == 1\n"
        "    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:\n"
        "        print(*(c.laddr.ip for c in process.net_connections() if c.status == 'LISTEN'))"
    )
    clean = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    addresses = subprocess.check_output([sys.executable, "-c", script], env=clean, text=True)
    assert {address.removeprefix("::ffff:") for address in addresses.split()} == {"127.0.0.1"}


def test_workers_have_the_priority_of_the_command():
    script = (
        "import os, ray\n"
        "from fl_lightning.engines.ray_session import local_ray\n"
        "own = os.nice(1)\n"
        "with local_ray(1, 0, 100_000_000):\n"
        "    print(ray.get(ray.remote(lambda: os.nice(0)).remote()) - own)"
    )
    clean = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    assert subprocess.check_output([sys.executable, "-c", script], env=clean, text=True) == "0\n"
