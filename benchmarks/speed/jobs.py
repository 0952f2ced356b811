"""The jobs that are timed: the reference jobs and ResNet-18, on random images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Job:
    title: str
    methods: tuple[str, ...]
    clients: int
    batch: int = 32
    model: str = "cnn"
    train: int = 8000
    test: int = 2000
    beside: tuple[str, ...] = ()
    """Methods for which only this project takes part."""

    def write(self, folder: Path, method: str, device: str, workers: int) -> Path:
        """Save the job as a config, which every contestant reads."""
        from fl_lightning.settings.reader import read_config

        write_images(folder / "images.npz", self.train, self.test)
        overrides = {
            "method.name": method,
            "data": {"name": "npz", "root": folder / "images.npz", "clients": self.clients},
            "data.train_size": "all",
            "data.test_size": "all",
            "model.name": self.model,
            "train": {"rounds": 1000, "batch_size": self.batch, "lr": 0.01},
            "engine": {"device": device, "workers": workers},
        }
        base = "reference-split" if method == "heterosfl" else "reference"
        path = folder / f"{method}.toml"
        path.write_text(read_config(base, overrides).to_toml(), encoding="utf-8")
        return path


# The contestants of one job are in memory together, so ResNet-18's methods are two jobs.
JOBS = {
    "cnn-10": Job("CNN, 10 clients", ("fedavg", "fedbif"), 10),
    "cnn-50": Job("CNN, 50 clients", ("fedavg", "fedbif"), 50),
    "split-10": Job("Split, 10 × 13", ("heterosfl",), 10, batch=13),
    "split-50": Job("Split, 50 × 3", ("heterosfl",), 50, batch=3),
    "resnet-fedavg": Job("ResNet-18", ("fedavg",), 10, 8, "resnet18", 160, 256),
    "resnet-fedbif": Job("ResNet-18", ("fedbif",), 10, 8, "resnet18", 160, 256, ("fedavg",)),
}


def write_images(path: Path, train: int, test: int, side: int = 32, classes: int = 10) -> list[str]:
    """Save random images, and return the overrides that read them."""
    rng = np.random.default_rng(0)
    x_train, x_test = (
        rng.integers(256, size=(n, side, side, 3), dtype="u1") for n in (train, test)
    )
    y_train, y_test = (np.arange(n) % classes for n in (train, test))
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return ["data.name=npz", f"data.root={path}"]
