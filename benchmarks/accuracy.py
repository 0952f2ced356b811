"""Accuracy and bytes of several variants of one job, over seeds.

    python benchmarks/accuracy.py JOB.toml "method.name=fedavg" "method.name=fedbif" --out DIR

Each case is a quoted list of overrides, and savings are relative to the first. A finished run with
the same settings under DIR is reused, so the command can be stopped and started again.
"""

import argparse
import csv
import hashlib
import json
import shlex
import shutil
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import fl_lightning
from fl_lightning.machine import usable_cpus
from fl_lightning.settings.reader import parse_overrides, read_config


def measure(job: str, overrides: dict[str, Any], out: Path, last: int) -> dict[str, float]:
    overrides = {**overrides, "engine.name": "local"}
    settings = read_config(job, overrides).to_toml()
    folder = out / hashlib.sha256(settings.encode()).hexdigest()[:16]
    summary = folder / "summary.json"
    if not (summary.exists() and json.loads(summary.read_text())["status"] == "finished"):
        shutil.rmtree(folder, ignore_errors=True)
        fl_lightning.run(job, overrides, out=folder)
    with (folder / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    tested = [row for row in rows if row["accuracy"]][-last:]
    return {
        "bytes": sum(int(row["uplink_bytes"]) + int(row["downlink_bytes"]) for row in rows),
        "seconds": float(rows[-1]["simulated_seconds"]),
        **{
            column: 100 * statistics.mean(float(row[column]) for row in tested)
            for column in rows[0]
            if column.startswith("accuracy")
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--last", type=int, default=5, help="rounds to average at the end")
    parser.add_argument("--jobs", type=int, default=usable_cpus(), help="runs at a time")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    args = parser.parse_args()

    with ProcessPoolExecutor(args.jobs) as pool:
        pending = {
            case: [
                pool.submit(
                    measure,
                    args.job,
                    {**parse_overrides(shlex.split(case)), "seed": seed},
                    args.out,
                    args.last,
                )
                for seed in args.seeds
            ]
            for case in args.cases
        }
        baseline = None
        for case, futures in pending.items():
            runs = [future.result() for future in futures]
            mean = {key: statistics.mean(run[key] for run in runs) for key in runs[0]}
            baseline = baseline or mean["bytes"]
            seeds = ", ".join(f"{run['accuracy']:.1f}" for run in runs)
            others = "".join(f"  {k} {v:.1f}" for k, v in mean.items() if k.startswith("accuracy_"))
            print(
                f"{case}\n  accuracy {mean['accuracy']:.2f} ({seeds}){others}  "
                f"{mean['bytes'] / 1e6:.3f} MB  saving {baseline / mean['bytes']:.1f}x  "
                f"{mean['seconds']:.1f} simulated s",
                flush=True,
            )


if __name__ == "__main__":
    main()
