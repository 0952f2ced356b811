"""How earlier releases stored a run, but for its settings. No torch here.

Two releases were numbered 0.2.0. The first wrote no record.json, no `[task]` table and no score.
"""

import json
import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors

from fl_lightning.errors import InputError
from fl_lightning.plugins.references import is_reference
from fl_lightning.runs.layout import (
    BEST,
    METRICS,
    MODEL,
    SUMMARY,
    checkpoint_path,
    checkpoint_paths,
    damage_error,
)
from fl_lightning.runs.record import Record, file_sha256
from fl_lightning.runs.result import Row, without_empty_savings
from fl_lightning.settings.earlier import is_earlier, is_first_release
from fl_lightning.settings.files import read_toml
from fl_lightning.settings.tasks import Score

if TYPE_CHECKING:
    from fl_lightning.runs.checkpoint_files import CheckpointFile

# Sweeps


def began_earlier(sweep: Path) -> bool:
    """Return whether a sweep's folder holds a run of an earlier release."""
    for path in sweep.glob("*/config.toml"):
        with suppress(InputError):
            if is_earlier(read_toml(path)):
                return True
    return False


# summary.json and measures.json


def current_summary(summary: Mapping[str, Any]) -> dict[str, Any]:
    """The first release always scored by accuracy, and gave a saving though no client replied."""
    if "score" in summary:
        return dict(summary)
    return without_empty_savings(summary) | {"score": "accuracy", "score_mode": "max"}


def describes_the_run(measures: Mapping[str, Any], last: Row) -> bool:
    """The first release measured a damaged model without noticing, which the loss gives away."""
    measured, recorded = measures.get("loss"), last.get("loss")
    return measured is None or recorded is None or math.isclose(measured, recorded, rel_tol=0.01)


# record.json

_DAMAGED = "damaged"
"""Stands for the hash of a model file that is known to be damaged, and so matches no file."""


def is_outgrown(record: Record, run: Path, summary: Mapping[str, Any]) -> bool:
    """Return whether the first release has extended the run, which leaves the record as it was."""
    recorded, done = len(record.rows), summary.get("rounds")
    has_later = any(path > checkpoint_path(run, recorded) for path in checkpoint_paths(run))
    return has_later or (isinstance(done, int) and done > recorded)


def make_record(run: Path, summary: dict[str, Any], checkpoint: "CheckpointFile | None") -> Record:
    """Return the record of a finished run that has none, or raise a DamagedError.

    A run of the first release gets its record.json here, unless its folder is read-only.
    """
    if checkpoint and checkpoint.rounds < summary["rounds"]:
        checkpoint = None
    try:
        rows = checkpoint.rows if checkpoint else _read_metrics(run / METRICS)
        _require_agreement(rows, summary)
    except (OSError, LookupError, TypeError, ValueError) as error:
        if checkpoint:
            raise damage_error(
                run / SUMMARY, f"{run / SUMMARY} contradicts the last checkpoint: {error}"
            ) from None
        raise damage_error(
            run / METRICS, f"{run / METRICS} is not what the run wrote: {error}"
        ) from None
    keys = ("config", "data_fingerprint")
    is_other_run = checkpoint and any(summary.get(key) != getattr(checkpoint, key) for key in keys)
    if is_other_run or not _has_possible_saving(run, summary):
        raise damage_error(run / SUMMARY, f"{run / SUMMARY} has changed since the run finished")

    models = {
        name: _model_hash(run / name, checkpoint)
        for name in (MODEL, *sorted(path.name for path in run.glob("model_*.safetensors")))
    }
    record = Record(summary, rows, models | ({BEST: None} if (run / BEST).exists() else {}))
    if is_first_release(summary["config"]) and _DAMAGED not in models.values():
        with suppress(OSError):
            record.write(run)
    return record


def _read_metrics(path: Path) -> list[Row]:
    import pandas as pd

    cells = pd.read_csv(path, dtype=str, keep_default_na=False).to_dict("records")
    if not (cells and "round" in cells[0]):
        raise ValueError("it has no column round, between commas")
    rows = [{name: json.loads(cell or "null") for name, cell in row.items()} for row in cells]
    return sorted(rows, key=lambda row: row["round"])


def _require_agreement(rows: Sequence[Row], summary: Mapping[str, Any]) -> None:
    """Raise a ValueError unless the rows give each of the summary's figures to the last digit."""
    score, train = Score.of(summary).name, summary["config"]["train"]
    rounds = summary["rounds"] if train.get("patience") else train["rounds"]
    if [row["round"] for row in rows] != list(range(1, rounds + 1)):
        raise ValueError(f"the rows are not those of {rounds} rounds")
    figures = {"rounds": rounds, score: rows[-1][score]}
    figures |= {
        name: sum(row[name] or 0 for row in rows) for name in ("uplink_bytes", "downlink_bytes")
    }
    figures |= {name: rows[-1].get(name) for name in ("simulated_seconds", "wall_seconds")}
    if best := summary.get("best_round"):
        figures[f"best_{score}"] = rows[best - 1][score]
    for name, figure in figures.items():
        if summary.get(name, figure) != figure:
            raise ValueError(f"the rows give {name} = {figure}, and the summary {summary[name]}")


def _has_possible_saving(run: Path, summary: Mapping[str, Any]) -> bool:
    """Work the saving out again, wherever the model file holds just what FedAvg would send."""
    config, tensors = summary["config"], _tensors(run / MODEL)
    name = config["model"]["name"]
    if "activation_reductions" in summary or name == "huggingface" or is_reference(name):
        return True
    if config["model"].get("local") or not (tensors and summary["uplink_bytes"]):
        return True
    model = 4 * sum(math.prod(tensor["shape"]) for tensor in tensors.values())
    with suppress(ArithmeticError, KeyError, TypeError):
        up, down = (
            8
            * summary[f"{way}_bytes"]
            / summary[f"{way}_bits_per_parameter"]
            / summary["parameters"]
            for way in ("uplink", "downlink")
        )
        sent = summary["uplink_bytes"] + summary["downlink_bytes"]
        return math.isclose(summary["saving"], (down * model + up * (model + 8)) / sent)
    return False


def _model_hash(path: Path, checkpoint: "CheckpointFile | None") -> str | None:
    """Return the file's hash if the checkpoint vouches for it, and None if nothing can be said."""
    if not (tensors := _tensors(path)):
        return _DAMAGED
    if not checkpoint:
        return None
    with zipfile.ZipFile(checkpoint.path) as archive:
        if (manifest := json.loads(archive.read("manifest.json")))["format"] > 2:
            return dict(manifest.get("models", {})).get(path.name)
        stored = dict(safetensors.deserialize(archive.read("server")))
    strategy = dict(dict(json.loads(stored["tree"]["data"])["dict"])["strategy"]["dict"])
    if "back" in strategy:  # a split run's files are put together from its halves
        halves = {bytes(tensor["data"]) for tensor in stored.values()}
        joined = (bytes(t["data"]) for name, t in tensors.items() if name != "encoder.weight")
        return (
            None
            if is_reference(checkpoint.config["model"]["name"]) or halves.issuperset(joined)
            else _DAMAGED
        )
    if "weights" not in strategy:
        return None
    weights = {name: stored[node["tensor"]] for name, node in strategy["weights"]["dict"]}
    return file_sha256(path) if all(tensors.get(n) == t for n, t in weights.items()) else _DAMAGED


def _tensors(path: Path) -> dict[str, Any]:
    with suppress(OSError, safetensors.SafetensorError):
        return dict(safetensors.deserialize(path.read_bytes()))
    return {}


# Checkpoints of formats 1 and 2

Slots = Iterable[tuple[int, str, bytes]]


def current_state(
    state: dict[str, Any], slots: Slots, strategy: Any
) -> tuple[dict[str, Any], Slots]:
    """Return a checkpoint's server state and its clients' slots as format 3 has them.

    The clients' copies of the model are dropped, so each is sent the model again. The errors that
    they feed back are kept. State that both ends of a codec share starts afresh.
    """
    own, state = state["strategy"], {"best": None, **state}
    if "initial_sparsity" in vars(strategy):  # FedBiF
        ledger = own.get("ledger", {"held": {}})
        holders = [k for k, version in ledger["held"].items() if version == ledger["version"]]
        state["strategy"] = {"holders": holders, "last_codes": {}, **own}
    if not hasattr(type(strategy), "link"):
        return state, slots

    from fl_lightning.link.store import Stored

    weights = Stored(own["weights"])
    version = [len(state["rows"]), weights, weights, None, True]
    link: dict[str, Any] = {"version": version, "replay": [version, []], "controller": {}}
    link |= {"holdings": {}, "newcomer": None, "trained_from": []}
    state["strategy"] = {"optimizer": {}, **own, "link": link}
    return state, _fed_back_errors(slots, strategy.format.uplink.coded)


def _fed_back_errors(slots: Slots, groups: Sequence[Any]) -> Iterator[tuple[int, str, bytes]]:
    from fl_lightning.codecs.trees import dump_tree, load_tree
    from fl_lightning.link.client import INDEX, Entry, slot_of

    for client, slot, data in slots:
        if slot == "uplink":
            error = load_tree(data)[1].get("error")
        else:  # format 1 had two names for it
            error = load_tree(data) if slot in ("residuals", "error") else None
        if error:
            yield client, INDEX, dump_tree({1: Entry(uplink=1)})
            for number, group in enumerate(groups):
                own = {name: error[name] for name in group.shapes if name in error}
                yield client, slot_of("uplink", 1, number), dump_tree({"error": own})
