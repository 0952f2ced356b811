"""Checkpoints: one zip file each, which appears whole or not at all and checks itself by CRC.

    checkpoint/round-0000012.zip
        manifest.json       the format, the settings and the data's fingerprint
        server              the metrics so far, the meter's totals and the strategy's state
        clients/3/bit0      one slot of one client's state
        copies/3            the server's record of a client's own copy of the model, under Thrift

All but the manifest are safetensors files (see `codecs.trees`).
"""

import errno
import json
import logging
import time
import zipfile
from pathlib import Path
from typing import Any

from fl_lightning.codecs.trees import dump_tree, load_tree
from fl_lightning.engines.base import Snapshot
from fl_lightning.errors import InputError
from fl_lightning.runs.checkpoint_files import CHECKPOINT_FORMAT, READABLE_FORMATS, ZIP_ERRORS
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.layout import CHECKPOINTS, checkpoint_path, checkpoint_paths, replacing
from fl_lightning.training.loop import Training
from fl_lightning.training.reopening import require_same_settings
from fl_lightning.wire.copies import COPIES

log = logging.getLogger(__name__)

TIME_SHARE = 0.03
"""The largest share of wall time that checkpoints may take, not counting the last one."""
_SLOW_DISK_BYTES_A_SECOND = 100e6
_UNNOTICED_SECONDS = 0.5


class Checkpoints:
    def __init__(self, folder: RunFolder, expected_bytes: int) -> None:
        self._run, self._folder = folder.path, folder.path / CHECKPOINTS
        self._began = time.perf_counter()
        self._next_seconds = expected_bytes / _SLOW_DISK_BYTES_A_SECOND
        self.seconds = 0.0
        """Spent on writing so far."""

    def due(self) -> bool:
        if not self.seconds and self._next_seconds < _UNNOTICED_SECONDS:
            return True
        return self.seconds + self._next_seconds <= TIME_SHARE * (time.perf_counter() - self._began)

    def save(self, training: Training) -> None:
        began = time.perf_counter()
        self._folder.mkdir(exist_ok=True)
        path = checkpoint_path(self._run, len(training.rows))
        # Made room for first: the newest stays as the one before, and the disk never holds three.
        for old in [other for other in checkpoint_paths(self._run) if other != path][1:]:
            old.unlink()
        manifest = {
            "format": CHECKPOINT_FORMAT,
            "config": training.config.to_dict(),
            "data_fingerprint": training.data_fingerprint,
        }
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            state = training.state_dict()
            copies = state["strategy"].pop(COPIES) if COPIES in state["strategy"] else {}
            archive.writestr("server", dump_tree(state))
            for client, copy in copies.items():
                archive.write(copy, f"copies/{client}")
            names = []
            for client, slot, data in training.engine.snapshot():
                names.append(f"clients/{client}/{slot}")
                archive.writestr(names[-1], data)
            manifest |= {"slots": names, "copies": list(copies)}
            archive.writestr("manifest.json", json.dumps(manifest))
        self._next_seconds = time.perf_counter() - began
        self.seconds += self._next_seconds

    def restore(self, training: Training) -> None:
        """Load the newest sound checkpoint into a fresh `training`, which stays so if none is."""
        for partial in self._folder.glob(".*.partial"):
            partial.unlink()
        for path in checkpoint_paths(self._run):
            try:
                manifest = _verified_manifest(path)
            except ZIP_ERRORS as error:
                if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                    raise  # the disk's fault and perhaps a passing one, not the file's
                earlier = path != checkpoint_paths(self._run)[-1]
                fallback = "the one before" if earlier else "the start"
                log.warning("%s is damaged (%s); going back to %s", path, error, fallback)
                path.replace(path.with_suffix(".damaged"))
                continue
            _require_compatible(manifest, training, path)
            with zipfile.ZipFile(path) as archive:
                state = load_tree(archive.read("server"))
                if clients := manifest.get("copies"):
                    copies = {
                        client: zipfile.Path(archive, f"copies/{client}") for client in clients
                    }
                    state["strategy"][COPIES] = copies
                training.load_state_dict(state)
                training.engine.restore(_slots(archive, manifest["slots"]))
            return


def _verified_manifest(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        manifest = dict(json.loads(archive.read("manifest.json")))
        if manifest["format"] in READABLE_FORMATS:
            copies = (f"copies/{client}" for client in manifest.get("copies", ()))
            for name in ("server", *manifest["slots"], *copies):
                archive.read(name)  # checks its CRC
    return manifest


def _require_compatible(manifest: dict[str, Any], training: Training, path: Path) -> None:
    if manifest["format"] not in READABLE_FORMATS:
        raise InputError(
            f"{path} has format {manifest['format']}, but this fl-lightning reads format "
            f"{CHECKPOINT_FORMAT}; upgrade it"
        )
    require_same_settings(manifest["config"], training.config, may_extend=True)
    if manifest["data_fingerprint"] != training.data_fingerprint:
        raise InputError(f"the data under data.root has changed since {path} was written")


def _slots(archive: zipfile.ZipFile, names: list[str]) -> Snapshot:
    for name in names:
        _, client, slot = name.split("/")
        yield int(client), slot, archive.read(name)
