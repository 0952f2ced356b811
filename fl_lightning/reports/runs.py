"""Finding the runs under some folders, and reading each as far as it can be read."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fl_lightning.errors import InputError
from fl_lightning.runs.folder import RunFolder, deciding_settings
from fl_lightning.runs.migrate import describes_the_run
from fl_lightning.runs.result import Row
from fl_lightning.settings.data import USERS_FILES
from fl_lightning.settings.tasks import Score
from fl_lightning.sweeps.folders import MANIFEST, Listed, Manifest, read_manifest
from fl_lightning.sweeps.plan import Planned

FINISHED = "finished"
DEEPEST = 4


@dataclass(frozen=True)
class Run:
    path: Path
    status: str
    """`finished`, or why the run counts in no mean."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Those that decide its result. Empty if not even they can be read."""
    labels: Mapping[str, str] = field(default_factory=dict)
    family: tuple[Path, bool] | None = None
    """Shared by runs that were planned together."""
    summary: Mapping[str, Any] = field(default_factory=dict)
    rows: Sequence[Row] = ()
    measures: Mapping[str, Any] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        return int(self.settings.get("seed", 0))

    @property
    def score(self) -> Score:
        return Score.of(self.summary)

    @property
    def is_split(self) -> bool:
        return "activation_reductions" in self.summary


def find_runs(paths: Sequence[Path]) -> tuple[list[Run], list[Manifest]]:
    """Return each run once, and the sweeps that they belong to."""
    found: dict[Path, Path] = {}
    for path in paths:
        folders = list(_folders(path, DEEPEST))
        if not folders and not (len(paths) > 1 and _is_sweeps_own(path)):
            raise InputError(f"{path} {_what_it_is(path)}")
        found |= {folder.resolve(): folder for folder in folders}
    if not found:
        raise InputError(f"{paths[0]} {_what_it_is(paths[0])}")
    manifests = {parent: read_manifest(parent) for parent in {real.parent: 0 for real in found}}
    runs = [_read(path, real, manifests[real.parent]) for real, path in found.items()]
    return runs, [manifest for manifest in manifests.values() if manifest.runs]


def common_score(runs: Sequence[Run]) -> Score:
    """Return the score of all finished runs, since a table and a plot can have only one."""
    examples = {run.score: run.path for run in runs if run.status == FINISHED}
    if len(examples) > 1:
        (first, one), (second, other), *_ = examples.items()
        raise InputError(
            f"{one} is scored by its {first.mode} {first.name}, and {other} by its {second.mode} "
            f"{second.name}; report on them separately"
        )
    return next(iter(examples), Score())


def planned_run(run: Planned) -> Run:
    return Run(Path(run.name), "not started", _settings(run.config.to_dict(), run.code), run.labels)


def _is_sweeps_own(path: Path) -> bool:
    """A shell's `runs/sweep/*` names these too."""
    return path.name == MANIFEST or (path.name == "report" and (path / "index.html").exists())


def _what_it_is(path: Path) -> str:
    if not os.path.lexists(path):
        return "does not exist"
    if not path.is_dir():
        return "is not a folder; give a run's folder, or a folder of runs"
    return "is not a run folder, and holds none: `fl-lightning run` and `sweep` make them"


def _folders(path: Path, depth: int) -> Iterator[Path]:
    try:
        if _is_run(path):
            yield path
        elif depth and path.is_dir():
            listed = [path / name for name in read_manifest(path).runs]
            yield from listed
            for child in sorted(set(path.glob("[!.]*")) - set(listed)):
                yield from _folders(child, depth - 1)
    except PermissionError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _is_run(path: Path) -> bool:
    try:
        return bool(RunFolder.existing(path))
    except InputError:
        return all((path / name).is_file() for name in ("summary.json", "model.safetensors"))


def _read(path: Path, real: Path, manifest: Manifest) -> Run:
    run, listed = _stored(path), manifest.runs.get(real.name)
    if listed is None:
        return run
    return replace(
        run,
        status="outdated: its settings or code have changed"
        if _is_outdated(run, listed)
        else run.status,
        settings=_settings(listed.config, listed.code_fingerprints),
        labels=listed.labels,
        family=(real.parent, listed.is_earlier),
    )


def _is_outdated(run: Run, listed: Listed) -> bool:
    return (
        bool(run.summary)
        and not run.status.startswith("damaged")
        and (
            deciding_settings(run.summary["config"]) != deciding_settings(listed.config)
            or run.summary.get("code_fingerprints", {}) != listed.code_fingerprints
        )
    )


def _stored(path: Path) -> Run:
    folder, run = RunFolder(path), Run(path, "not started")
    try:
        summary = folder.read_summary()
        if not (summary or folder.config_path.exists()):
            return run
        code = summary.get("code_fingerprints", {})
        run = replace(run, settings=_settings(folder.stored_config(), code))
        if not summary:
            return run
        run = replace(run, summary=summary, status=summary["status"])
        if run.status != FINISHED:
            why = str(summary.get("error", "")).partition("\n")[0]
            state = "running or killed" if run.status == "running" else run.status
            return replace(run, status=f"failed: {why}" if why else f"unfinished: {state}")
        result = folder.result()
        measures = folder.read_measures()
        if not describes_the_run(measures, result.metrics[-1]):
            measures = {}
        return replace(run, summary=result.summary, rows=result.metrics, measures=measures)
    except InputError as error:
        return replace(run, status=f"damaged: {error}")
    except (AttributeError, KeyError, TypeError) as error:
        return replace(run, status=f"damaged: its summary or config is incomplete ({error!r})")


def _settings(config: Mapping[str, Any], code: Mapping[str, str]) -> dict[str, Any]:
    settings = {
        key: value.removeprefix(":") if isinstance(value, str) else value
        for key, value in deciding_settings(config).items()
    }
    if settings["data.name"] in USERS_FILES:  # the name alone does not say which data
        settings["data.root"] = config["data"]["root"]
    # An unused default would pass for a fact about the run.
    if not settings["data.partition"].startswith("dirichlet"):
        del settings["data.alpha"]
    if settings["model.name"] not in ("cnn", "mlp"):
        del settings["model.widths"]
    if code:
        settings["code"] = hashlib.sha256(repr(sorted(code.items())).encode()).hexdigest()[:8]
    return settings
