"""Clears up a local Ray whose driver was killed: python watchdog.py FOLDER PID...

Ray's workers die with the driver, but its two agents linger for minutes, and its files for good.
The driver holds our standard input open, so its end is our end of file.
"""

import shutil
import sys
from contextlib import suppress

import psutil


def families(roots: list[psutil.Process]) -> list[psutil.Process]:
    members = []
    for root in roots:
        with suppress(psutil.Error):
            members += [root, *root.children(recursive=True)]
    return members


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()  # psutil checks that the id has not passed to another process
    psutil.wait_procs(processes, timeout=1)


def main(folder: str, *pids: str) -> None:
    watched = []
    for pid in pids:
        with suppress(psutil.Error):
            watched.append(psutil.Process(int(pid)))
    watched = families(watched)
    sys.stdin.read()
    kill_all(families(watched))
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
