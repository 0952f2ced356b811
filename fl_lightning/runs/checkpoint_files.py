"""Reading a checkpoint's settings and metrics without torch. `checkpoints` gives the layout."""

import functools
import json
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors

from fl_lightning.runs.layout import checkpoint_paths
from fl_lightning.runs.result import Row

CHECKPOINT_FORMAT = 3
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, ValueError, RuntimeError)
"""What reading a damaged checkpoint may raise."""


@dataclass(frozen=True)
class CheckpointFile:
    """A checkpoint whose manifest and server state have passed their CRC."""

    path: Path
    config: Mapping[str, Any]
    data_fingerprint: str
    rows: Sequence[Row]

    @property
    def rounds(self) -> int:
        return len(self.rows)


def newest_checkpoint(run: Path) -> CheckpointFile | None:
    """Return the newest checkpoint that can be read. Damaged ones are left where they are."""
    for path in checkpoint_paths(run):
        with suppress(*ZIP_ERRORS, safetensors.SafetensorError):
            stat = path.stat()
            return _read(path.absolute(), (stat.st_ino, stat.st_size, stat.st_ctime_ns))
    return None


@functools.lru_cache(maxsize=1024)
def _read(path: Path, _version: tuple[int, ...]) -> CheckpointFile:
    """This is done once for each version of a file."""
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("manifest.json"))
        if manifest["format"] > CHECKPOINT_FORMAT:
            raise ValueError(f"{path} has format {manifest['format']}")
        tensors = dict(safetensors.deserialize(archive.read("server")))
    # `codecs.trees` writes a dict as {"dict": [[key, value], ...]}.
    state = dict(json.loads(tensors["tree"]["data"])["dict"])
    rows = [dict(row["dict"]) for row in state["rows"]]
    return CheckpointFile(path, manifest["config"], manifest["data_fingerprint"], rows)
