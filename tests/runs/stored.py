"""Finished runs for tests to damage, with their record and without."""

import functools
import shutil
import tempfile
from pathlib import Path

from tests.jobs import small_run

AGES = ("new", "without a record", "without a record or checkpoints")
JOBS = {
    "whole": {"method.name": "fedavg", "train.rounds": 4, "network.dropout": 0.3},
    "split": {"method.name": "heterosfl", "method.channels": [1, 4], "train.rounds": 2},
}
_ORIGINALS = tempfile.TemporaryDirectory(prefix="fl-stored-")


@functools.cache
def _trained(job):
    return small_run(JOBS[job], out=Path(_ORIGINALS.name, job))


def original(job="whole"):
    """Return the job's result. It is trained once for all tests."""
    return _trained(job)


def stored_run(age="new", job="whole"):
    """Copy the job's folder to `a`."""
    folder = Path(shutil.copytree(original(job).folder, "a"))
    if age != "new":
        (folder / "record.json").unlink()
    if age == AGES[2]:
        shutil.rmtree(folder / "checkpoint")
    return folder


def contents(folder="a"):
    return {path.name: path.read_bytes() for path in Path(folder).rglob("[!.]*.*")}


def change(path, edit):
    """Pass a file's bytes through `edit`, or delete the file if that is None."""
    if edit is None:
        path.unlink()
        return
    before = path.read_bytes()
    assert edit(before) != before
    path.write_bytes(edit(before))


def cut(data):
    return data[:-60]


def zeroed(data):
    return data[:-300] + bytes(300)
