"""The CPU time and the peak memory of loading a CSV file, at two sizes.

python benchmarks/large_table.py
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

ROWS = (250_000, 1_000_000)


def write_table(path: Path, rows: int) -> None:
    """Ten columns of numbers, one with gaps, two of categories, 20 sites and a target."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, 11)).round(4), columns=[*"abcdefghij", "target"])
    table.loc[::9, "a"] = np.nan
    for name, count in {"kind": 5, "town": 12, "site": 20}.items():
        table[name] = rng.choice([f"{name} {number}" for number in range(count)], rows)
    table.to_csv(path, index=False)


def load(path: Path) -> tuple[float, float]:
    """Return the CPU seconds, and the megabytes by which the process's peak grew."""
    import fl_lightning.data.tables  # noqa: F401
    from fl_lightning.data.federation import load_federation
    from fl_lightning.settings.reader import read_config

    job = {"data.name": "csv", "data.root": str(path), "data.client_column": "site"}
    config = read_config("digits", job | {"data.clients": 20, "model.name": "mlp"})
    began, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    load_federation(config)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - began, (peak - before) * 1024 / 1e6


if __name__ == "__main__":
    figures, fresh = [], multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool,
    ):
        for rows in ROWS:
            pool.submit(write_table, path := Path(folder, "table.csv"), rows).result()
            seconds, memory = pool.submit(load, path).result()
            figures.append(np.array([path.stat().st_size / 1e6, seconds, memory]))
            print(f"{rows:,} rows:", "{:.0f} MB file, {:.1f} s, {:.0f} MB".format(*figures[-1]))
    print("ratios: file {:.1f}, time {:.1f}, memory {:.1f}".format(*figures[1] / figures[0]))
