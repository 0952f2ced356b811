"""The papers' figures, which the shipped sweeps carry, for runs with their settings."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from fl_lightning.reports.runs import planned_run
from fl_lightning.settings.files import shipped_sweeps
from fl_lightning.sweeps.file import Sweep, read_sweep
from fl_lightning.sweeps.plan import plan

_LEFT_OPEN = ("seed", "model.init", "method.virtual", "method.encoder_norm")
"""The appendices do not fix these, so a run of any reading stands beside their figures."""


@dataclass(frozen=True)
class Published:
    value: float
    source: str


def published(settings: Mapping[str, Any], measure: str) -> Published | None:
    return _index().get((_identity(settings), measure))


def _identity(settings: Mapping[str, Any]) -> str:
    return repr(sorted(item for item in settings.items() if item[0] not in _LEFT_OPEN))


@cache
def _index() -> dict[tuple[str, str], Published]:
    sweeps = map(read_sweep, shipped_sweeps().values())
    return dict(item for sweep in sweeps if sweep.published for item in _figures(sweep))


def _figures(sweep: Sweep) -> Iterator[tuple[tuple[str, str], Published]]:
    """[published] has a `source`, and for each measure its figures, nested by a run's labels."""
    for run in plan(sweep, {"seed": 0}):
        identity = _identity(planned_run(run).settings)
        for measure, node in sweep.published.items():
            for label in run.labels.values():
                node = node.get(label) if isinstance(node, dict) else None
            if isinstance(node, int | float):
                yield (identity, measure), Published(node, sweep.published["source"])
