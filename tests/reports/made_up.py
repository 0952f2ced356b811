"""Run folders with figures that are easy to work with by hand."""

import json
from pathlib import Path

from fl_lightning.runs.folder import RunFolder
from fl_lightning.settings.reader import read_config


def made_up(name, accuracies, settings=None, status="finished", down=900, **columns):
    """Each round sends 100 bytes up and so many `down`, and takes 2 seconds.

    Further `columns` have a value for each round.
    """
    rounds = len(accuracies)
    config = read_config("digits", {"train.rounds": rounds} | (settings or {}))
    folder = RunFolder(Path("runs", name))
    folder.path.mkdir(parents=True)
    folder.write_config(config)
    rows = [
        {"round": n, "accuracy": a, "uplink_bytes": 100, "downlink_bytes": down}
        | {"simulated_seconds": 2 * n}
        | {column: values[n - 1] for column, values in columns.items()}
        for n, a in enumerate(accuracies, 1)
    ]
    folder.write_metrics(list(rows[0]), rows)
    summary = {"format": 1, "status": status, "rounds": rounds, "config": config.to_dict()}
    summary |= {"best_accuracy": max(filter(None, accuracies)), "saving": 4.0}
    summary |= {"uplink_bytes": 100 * rounds, "downlink_bytes": down * rounds}
    folder.write_summary(summary | {"uplink_bits_per_parameter": 1.0})
    return folder.path


def label(labels):
    """List runs in a sweep.json, each under a label."""
    runs = {
        name: {
            "labels": {"case": text},
            "config": RunFolder(Path("runs", name)).stored_config(),
            "code_fingerprints": {},
        }
        for name, text in labels.items()
    }
    manifest = {"format": 1, "name": "<b>&", "report": {}, "runs": runs}
    Path("runs/sweep.json").write_text(json.dumps(manifest))
