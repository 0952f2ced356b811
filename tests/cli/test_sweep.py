import json
import re
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.jobs import COMMAND, SMALL, outcome, small_run
from tests.processes import survivors

# Each process that a sweep starts imports torch, so each test checks a good deal.
HEAD = 'base = "digits"\n[set]\n' + "".join(
    f"{key} = {json.dumps(value)}\n" for key, value in SMALL.items() if key != "engine.name"
)
OWN = """import os, pathlib, signal, torch
class Net(torch.nn.Linear):
    def __init__(self): super().__init__(64, 10)
    def forward(self, x):
        if self.training and pathlib.Path("crash").exists() and len(x) == 16:
            pathlib.Path("crash").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x.flatten(1))
"""


def write(text):
    Path("mine.toml").write_text(HEAD + text)


def states(cli, *words):
    *lines, _ = cli("sweep", "mine.toml", "--dry-run", *words)[1].splitlines()
    return [line.split()[0] for line in lines]


@pytest.mark.slow
def test_a_sweep_killed_halfway_ends_with_the_table_of_one_left_alone(cli):
    write('[grid]\nmethod.name = ["fedbif", "thrift"]\nseed = [0, 1]')
    long = "train.rounds=25"
    assert cli("sweep", "mine.toml", long, "--out", "alone")[0] == 0

    command = [COMMAND, "sweep", "mine.toml", long, "--jobs", "1"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("2/4") for line in process.stdout)
        while not list(Path("runs/mine").glob("fedbif_seed-1/checkpoint/round-*.zip")):
            assert process.poll() is None
        slots = process.children(recursive=True)
        process.kill()
    assert survivors(slots) == []
    assert states(cli, long) == ["finished", "finished", "stopped", "new"]
    _, out, _ = cli("report", "runs/mine")
    assert "1 of 2 †" in out
    assert "1 unfinished, 1 not started" in out

    first = Path("runs/mine/fedbif_seed-0/summary.json").stat().st_mtime_ns
    status, out, _ = cli("sweep", "mine.toml", long)
    assert (status, out.splitlines()[0]) == (0, "2 to run, 2 finished before")
    assert Path("runs/mine/fedbif_seed-0/summary.json").stat().st_mtime_ns == first
    table = Path("runs/mine/report/table.csv").read_bytes()
    assert table == Path("alone/report/table.csv").read_bytes()
    assert b"Lipschitz" in table
    single = small_run({"seed": 1, "train.rounds": 25})
    assert outcome("runs/mine/fedbif_seed-1") == outcome(single.folder)


@pytest.mark.slow
def test_a_failure_a_crash_and_an_edit_are_each_dealt_with(cli):
    Path("net.py").write_text(OWN)
    Path("crash").touch()
    write('model.name = "net.py:Net"\nmethod.name = "fedavg"\n[grid]\ntrain.lr = [3e38, 0.1]')
    status, _, errors = cli("sweep", "mine.toml", "--jobs", "1", "engine.name=local")
    assert status == 1
    assert "its process died (Killed); resuming it" in errors
    assert re.search(r"1 of 2 runs failed:\n  runs/mine/lr-3e-38_seed-0: round 1: .*NaN", errors)
    assert states(cli) == ["stopped", "finished"]
    assert states(cli, "train.rounds=4") == ["changed", "changed"]

    before = outcome("runs/mine/lr-0.1_seed-0")
    Path("net.py").write_text(OWN.replace("x.flatten(1)", "2 * x.flatten(1)"))
    assert states(cli) == ["changed", "changed"]
    status, out, _ = cli("sweep", "mine.toml", "--shard", "2/2", "engine.name=local")
    assert (status, "fl-lightning report runs/mine" in out) == (0, True)
    assert outcome("runs/mine/lr-0.1_seed-0") != before
    assert outcome("runs/mine/.superseded/lr-0.1_seed-0/1") == before
    assert "1 outdated" in cli("report", "runs/mine")[1]


@pytest.mark.slow
def test_runs_that_ask_for_ray_share_one(cli):
    Path("net.py").write_text(OWN + "pathlib.Path(__file__ + f'.{os.getpid()}').touch()\n")
    write('model.name = "net.py:Net"\nengine.workers = 1\n[grid]\nseed = [0, 1, 2]')
    assert cli("sweep", "mine.toml")[0] == 0
    assert len(list(Path().glob("net.py.*"))) == 3  # this process, one slot and one actor
    alone = small_run({"model.name": "net.py:Net", "seed": 2})
    assert outcome("runs/mine/seed-2") == outcome(alone.folder)


def test_nothing_starts_unless_every_run_can(cli):
    for text, cause in {
        "[grid]\ndata.train_size = [100, 99999]": r"data.train_size = 99999: .*\(run: train-size-",
        "[grid]\nseed = [0]\n[report]\nrows = 'nothing'": r"\[report\] in mine.toml: rows nothing",
    }.items():
        write(text)
        status, _, errors = cli("sweep", "mine.toml")
        assert status == 2
        assert re.search(cause, errors)
    assert not Path("runs").exists()
