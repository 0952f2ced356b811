"""Where a node keeps its copy of the model between messages.

Flower sends a node's `Context` in one piece after every message, and drops a large one without a
word. So the `Context` holds only the name of a private folder in the system's temporary one. A node
that has lost the folder is sent the model again.
"""

import hashlib
import os
import shutil
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Context

from fl_lightning.codecs.trees import read_tree, save_tree
from fl_lightning.flower.compression.records import OURS
from fl_lightning.link.store import Store

_PREFIX = "fl-lightning-node-"
ABANDONED_SECONDS = 24 * 3600
"""No runtime tells a node that its run has ended, so a folder that is unused for so long goes."""


class FolderStore(Store):
    """A `Store` with a file for each slot, which another process can go on with."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    @property
    def slots(self) -> list[str]:
        return sorted(path.name for path in self._folder.glob("[!.]*"))

    def held(self, slot: str) -> Any:
        with suppress(FileNotFoundError):
            return read_tree(self._folder / slot)
        return None

    def keep(self, slot: str, value: Any) -> None:
        self._folder.parent.mkdir(mode=0o700, exist_ok=True)
        self._folder.mkdir(exist_ok=True)
        save_tree(value, partial := self._folder / f".{slot}")
        self.drop(slot)  # ext4 would flush a replaced file to the disk
        partial.rename(self._folder / slot)

    def drop(self, slot: str) -> None:
        (self._folder / slot).unlink(missing_ok=True)


def open_store(context: Context, session: int, key: str) -> Store:
    """Return a node's store for one record key of one wrapper's messages."""
    noted = context.state.config_records.get(OURS, ConfigRecord())
    folder = Path(str(noted.get("folder", "")))
    if not (noted.get("session") == session and folder.is_dir()):
        if folder.name.startswith(_PREFIX):
            shutil.rmtree(folder, ignore_errors=True)
        _remove_abandoned()
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        context.state[OURS] = ConfigRecord({"session": session, "folder": str(folder)})
    os.utime(folder)
    return FolderStore(folder / hashlib.sha256(key.encode()).hexdigest()[:16])


@cache  # once a process
def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it may be another user's
            if time.time() - folder.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(folder)
