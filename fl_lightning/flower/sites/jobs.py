"""A job's settings and its users' Python on their way to a site, where an operator must agree."""

import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import fl_lightning
from fl_lightning.errors import InputError, ShareableError
from fl_lightning.plugins.fingerprints import with_imports
from fl_lightning.plugins.loading import import_root
from fl_lightning.plugins.references import OWN_TABLES, is_reference, name_key
from fl_lightning.settings.config import Config
from fl_lightning.settings.entries import flatten
from fl_lightning.settings.fields import match_name
from fl_lightning.settings.reader import config_from

CODE = "job-code"
"""The folder of a site's state that has the job's files. No `import` can reach such a name."""
_NAME_KEYS = [name_key(table) for table in OWN_TABLES]
_REMOTE_CODE = "model.trust_remote_code"

Consent = Callable[[str, str], None]
"""Is given what would run and a hash of it, and raises an InputError unless the operator agrees."""


def pack_job(config: Config) -> dict[str, Any]:
    """Return the settings, and each of the user's files with all that it imports from beside it."""
    settings, files = flatten(config.to_dict()), {}
    roots: dict[Path, int] = {}
    for table, name in config.own_names.items():
        where, _, inner = name.rpartition(":")
        if where.endswith(".py"):  # a module of an installed package must be installed there too
            root = import_root(Path(where))
            top = Path(str(roots.setdefault(root, len(roots))))
            packages = (folder / "__init__.py" for folder in Path(where).parents)
            sources = [Path(where), *(each for each in packages if root in each.parent.parents)]
            for path in set().union(*map(with_imports, sources)):
                files[(top / path.relative_to(root)).as_posix()] = path.read_bytes()
            settings[name_key(table)] = (
                f"{(top / Path(where).relative_to(root)).as_posix()}:{inner}"
            )
    if config.engine.device == "cuda":  # that a machine must have a GPU is for itself to say
        settings["engine.device"] = "auto"
    del settings["data.root"]
    return {
        "version": fl_lightning.__version__,
        "settings": settings,
        "chosen": sorted(config.chosen),
        "files": dict(sorted(files.items())),
    }


def require_sites_own(overrides: Mapping[str, Any]) -> None:
    own = ("engine.device", "engine.threads", "model.checkpoint")
    if other := [key for key in overrides if not match_name(key, own)]:
        raise InputError(f"{other[0]} is the server's to set; a site may give {', '.join(own)}")


def unpack_job(
    job: Mapping[str, Any], state: Path, overrides: Mapping[str, Any], consent: Consent
) -> Config:
    """Return the job's config. Reading it imports the user's code, so `consent` comes first."""
    if job["version"] != fl_lightning.__version__:
        raise ShareableError(
            f"the site has fl-lightning {fl_lightning.__version__} and the server "
            f"{job['version']}; install the same on both"
        )
    settings, files, folder = flatten(job["settings"]), job["files"], state.absolute() / CODE
    # By the reader's own rule for keys, so that no other spelling gets past.
    runs = {k: v for k, v in settings.items() if match_name(k, _NAME_KEYS) and is_reference(v)}
    if any(
        match_name(key, [_REMOTE_CODE]) and value is not False for key, value in settings.items()
    ):
        hub = (_REMOTE_CODE, "model.checkpoint", "model.revision")
        runs |= {key: value for key, value in settings.items() if match_name(key, hub)}
    if runs:
        _write_files(files, folder)
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        digest = hashlib.sha256(json.dumps([runs, hashes]).encode()).hexdigest()[:20]
        what = ", ".join(f"{key} = {value}" for key, value in runs.items())
        consent(f"{what}; its files are in {folder}" if files else what, digest)
    for key, value in runs.items():
        if str(value).rpartition(":")[0] in files and match_name(key, _NAME_KEYS):
            settings[key] = str(folder / value)
    config = config_from({**settings, "engine.name": "local", **overrides})
    return config.with_chosen(job["chosen"])


def _write_files(files: Mapping[str, bytes], folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for name, content in files.items():
        path = folder / PurePosixPath(name)
        if path.suffix != ".py" or not path.resolve().is_relative_to(folder.resolve()):
            raise ShareableError(f"the job has a file {name!r}, which is no place for its code")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
