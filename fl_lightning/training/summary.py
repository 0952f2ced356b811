"""What a run writes about itself: summary.json and clients.csv."""

import platform
from importlib import metadata
from typing import Any

import torch

import fl_lightning
from fl_lightning.data.federation import Federation
from fl_lightning.link.meter import DIRECTIONS, Direction, Traffic
from fl_lightning.machine import processor_name, usable_cpus
from fl_lightning.models.devices import device_name
from fl_lightning.privacy.accountant import Budget
from fl_lightning.runs.layout import RUN_FORMAT
from fl_lightning.runs.result import without_empty_savings
from fl_lightning.settings.config import Config
from fl_lightning.training.loop import Training
from fl_lightning.wire.links import Links


def summarise(training: Training, status: str, error: str | None = None) -> dict[str, Any]:
    summary: dict[str, Any] = {"format": RUN_FORMAT, "status": status}
    if error is not None:
        summary["error"] = error
    summary |= {"method": training.config.method.name, "rounds": len(training.rows)}
    summary |= {"score": training.tester.score.name, "score_mode": training.tester.score.mode}
    if training.rows:
        summary |= _scores(training) | _costs(training)
    if training.config.privacy.has_budget:
        summary["epsilon"] = _epsilon(training)
    return summary | {
        "parameters": training.parameters,
        "task": training.task.to_dict(),
        "config": training.config.to_dict(),
        "data_fingerprint": training.data_fingerprint,
        "model_fingerprint": training.model_fingerprint,
        "code_fingerprints": training.code_fingerprints,
        "resumable": training.engine.keeps_state,
        "versions": _versions(),
        "hardware": _hardware(training),
    }


def inexact_changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Name the differences between two summaries that change how floats are rounded."""

    def conditions(summary: dict[str, Any]) -> dict[str, Any]:
        hardware, versions = summary["hardware"], summary["versions"]
        return {
            "engine.threads": summary["config"]["engine"]["threads"],
            "the batching of clients": "on" if hardware.get("batched") else "off",
            "the device": ", ".join(hardware["devices"]),
            "the server's device": hardware["server_device"],
            "the CPU": f"{hardware['cpu']} ({hardware['instructions']})",
            **{package: versions[package] for package in ("fl-lightning", "torch", "numpy")},
        }

    old, new = conditions(before or after), conditions(after)
    code = before.get("code_fingerprints", {}).items()
    return [
        *(f"{name} was {old[name]} and is {new[name]}" for name in new if old[name] != new[name]),
        *(
            f"{k} has changed" if k == "model.weights" else f"the code of {k} has changed"
            for k, v in code
            if after["code_fingerprints"].get(k, v) != v
        ),
    ]


def _scores(training: Training) -> dict[str, Any]:
    tester, score = training.tester, training.tester.score
    tested = [row for row in training.rows if row[score.name] is not None]
    if not tested:
        return {}
    best = training.best_row or {}
    last = [name for name in tester.main_columns if name != "loss" or name == score.name]
    return {
        **{name: tested[-1][name] for name in [*last, *tester.client_columns[:1]]},
        f"best_{score.name}": best.get(score.name),
        "best_round": best.get("round"),
    }


def _epsilon(training: Training) -> float:
    """Return the most that any client has spent. A reply that may yet come counts as sent."""
    config = training.config
    way: Direction = (
        "uplink" if training.engine.holds_data and not config.train.buffer else "downlink"
    )
    spending = {
        (Budget.of(config, client, examples), training.traffic.turns(way, client))
        for client, examples in enumerate(training.roster.sizes)
    }
    return max(budget.spent(turns) for budget, turns in spending)


def _costs(training: Training) -> dict[str, Any]:
    traffic, last = training.traffic, training.rows[-1]
    figures = traffic_figures(traffic, training.parameters) | training.strategy.summarise(traffic)
    return without_empty_savings(figures) | {
        "replies": list(training.replies),
        "simulated_seconds": last["simulated_seconds"],
        "wall_seconds": last["wall_seconds"],
        "coding_seconds": round(traffic.coding_seconds, 4),
    }


def traffic_figures(traffic: Traffic, parameters: int) -> dict[str, Any]:
    """Return the summary's entries on bytes that are worked out alike for every method."""
    figures: dict[str, Any] = {f"{way}_bytes": traffic.total(way) for way in DIRECTIONS}
    for way in DIRECTIONS:
        values = parameters * max(1, traffic.turns(way))
        figures[f"{way}_bits_per_parameter"] = 8 * traffic.total(way) / values
    return figures | {"bytes_by_kind": {way: traffic.by_kind(way) for way in DIRECTIONS}}


def _versions() -> dict[str, str]:
    versions = {"fl-lightning": fl_lightning.__version__, "python": platform.python_version()}
    for package in ("torch", "lightning", "flwr", "ray", "numpy"):
        for found in metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    return versions


def _hardware(training: Training) -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": processor_name(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cpus": usable_cpus(),
        "devices": training.devices,
        "server_device": device_name(training.strategy.device),
        "workers": training.engine.workers,
        "batched": bool(training.engine.job.batching.teams),
    }


def client_table(config: Config, federation: Federation) -> list[list[str | int]]:
    """The first line is the heading."""
    groups, task = Links(config).group_of, federation.task
    has_counts = task.has_classes and not config.privacy.has_budget
    classes, names = task.classes if has_counts else (), federation.client_names
    is_named = names not in ((), tuple(map(str, range(len(names)))))
    headings = ["name"] if is_named else []
    lines: list[list[str | int]] = [
        ["client", "group", "examples", *headings, *(" ".join(name.split()) for name in classes)]
    ]
    for client, size in enumerate(federation.sizes):
        lines.append([client, groups[client] + 1, size])
        lines[-1] += [names[client]] if is_named else []
        lines[-1] += federation.class_counts(client).tolist() if classes else []
    return lines
