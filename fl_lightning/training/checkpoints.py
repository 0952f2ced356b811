"""Checkpoints: one zip file each, which appears whole or not at all and checks itself by CRC.

    checkpoint/round-0000012.zip
        manifest.json       the format, the settings, the data's fingerprint, and in the last one
                            the hashes of the model files
        server              the metrics so far, the meter's totals and the strategy's state
        stored/2-0          one tensor of one of the models in that state, such as a client's copy
        clients/3/bit0      one slot of one client's state

All but the manifest are safetensors files (see `codecs.trees`). They are written and read one at a
time, so a checkpoint may be far larger than the memory.
"""

import errno
import hashlib
import json
import logging
import time
import zipfile
from pathlib import Path
from typing import Any

from fl_lightning.codecs.trees import dump_tree, load_tree
from fl_lightning.engines.base import Snapshot
from fl_lightning.errors import InputError
from fl_lightning.link.store import Lazy
from fl_lightning.runs import migrate
from fl_lightning.runs.checkpoint_files import CHECKPOINT_FORMAT, ZIP_ERRORS
from fl_lightning.runs.folder import RunFolder, require_same_settings
from fl_lightning.runs.layout import CHECKPOINTS, checkpoint_path, checkpoint_paths, replacing
from fl_lightning.runs.model_file import encode_models
from fl_lightning.training.loop import Training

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
        if training.finished:
            files = encode_models(training.config, training.task, training.model_files())
            manifest["models"] = {name: hashlib.sha256(data).hexdigest() for name, data in files}
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            state = training.state_dict()
            stored = state.pop("stored")
            archive.writestr("server", dump_tree(state))
            for name, data in stored.items():
                archive.writestr(f"stored/{name}", data)
            names = []
            for client, slot, data in training.engine.snapshot():
                names.append(f"clients/{client}/{slot}")
                archive.writestr(names[-1], data)
            manifest |= {"slots": names, "stored": list(stored)}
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
            load_checkpoint(path, training)
            return


def load_checkpoint(path: Path, training: Training, *, with_clients: bool = True) -> None:
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("manifest.json"))
        state, slots = load_tree(archive.read("server")), _slots(archive, manifest["slots"])
        if manifest["format"] < CHECKPOINT_FORMAT:
            state, slots = migrate.current_state(state, slots, training.strategy)
        stored = Lazy(manifest.get("stored", ()), lambda name: archive.read(f"stored/{name}"))
        training.load_state_dict(state | {"stored": stored})
        if with_clients:
            training.engine.restore(slots)


def _verified_manifest(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        manifest = dict(json.loads(archive.read("manifest.json")))
        if manifest["format"] <= CHECKPOINT_FORMAT:
            stored = (f"stored/{name}" for name in manifest.get("stored", ()))
            for name in ("server", *manifest["slots"], *stored):
                archive.read(name)  # checks its CRC
    return manifest


def _require_compatible(manifest: dict[str, Any], training: Training, path: Path) -> None:
    if manifest["format"] > CHECKPOINT_FORMAT:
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
