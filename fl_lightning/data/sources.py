"""A data set of images, by its settings."""

import importlib.util
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from fl_lightning.data.examples import Dataset
from fl_lightning.data.folder import read_folder
from fl_lightning.data.images import assemble, from_arrays
from fl_lightning.data.partitions import TEST_NAMES, choose_splits
from fl_lightning.data.published import read_published
from fl_lightning.errors import InputError
from fl_lightning.machine import require_memory
from fl_lightning.settings.data import DataSettings
from fl_lightning.settings.fields import match_name

_DIGITS_FILE = "datasets/data/digits.csv.gz"


def read_dataset(
    settings: DataSettings,
    spare: str | None = None,
    task: str = "auto",
    *,
    fills_alpha: bool = True,
    scaled_by: str = "train",
) -> Dataset:
    """The `spare` split, "train" or "test", may be missing from an `npz` file or a `folder`.

    A spare test split is not read. With "optional" it is, if it is there. The split `scaled_by`
    decides the window of 16-bit pixels.
    """
    try:
        match settings.name:
            case "digits":
                dataset = _digits()
            case "npz":
                dataset = _npz(settings, spare, task, scaled_by)
            case "folder":
                dataset = read_folder(settings, spare, fills_alpha=fills_alpha, scaled_by=scaled_by)
            case _:
                dataset = read_published(settings.name, settings.root)
        if (name := dataset.labelling.get("name", "classification")) != task != "auto":
            raise InputError(f"task.name = {task}: {settings.name} has one class for each image")
        classes = list(dataset.classes)
        may_have_one = spare in ("test", "optional") or name != "classification"
        if len(classes) < 2 and not may_have_one:
            raise ValueError(f"a classifier needs two classes or more, but there is only {classes}")
        return dataset
    except InputError:
        raise
    except OSError as error:
        raise InputError(
            f"data.root: cannot read {error.filename or settings.root}: {error.strerror or error}"
        ) from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"data.root = {settings.root}: {error}") from None


def _digits() -> Dataset:
    """Return scikit-learn's 1,797 digits, of which every fifth of each class is for testing."""
    pixels, labels = _digits_table()
    images = np.rint(pixels.reshape(-1, 8, 8, 1) * (255 / 16)).astype(np.uint8)
    is_test = np.zeros(len(labels), bool)
    is_test[np.argsort(labels, kind="stable")[::5]] = True
    x, y = ({"train": whole[~is_test], "test": whole[is_test]} for whole in (images, labels))
    return assemble(x, y, "0123456789")


def _digits_table() -> tuple[np.ndarray, np.ndarray]:
    """Read its file where that can be found: importing scikit-learn takes a second."""
    package = importlib.util.find_spec("sklearn")
    if package and (path := Path(str(package.origin)).parent / _DIGITS_FILE).is_file():
        table = np.loadtxt(path, np.int64, delimiter=",")
        return table[:, :-1], table[:, -1]
    from sklearn.datasets import load_digits

    digits = load_digits()
    return digits.data, digits.target


def _npz(settings: DataSettings, spare: str | None, task: str, scaled_by: str) -> Dataset:
    path = settings.root
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("not an .npz file, or one that was cut short")
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    require_memory(2 * size, f"the arrays in {path}", "save fewer or smaller images, as uint8")
    with np.load(path) as content:
        keys = {
            split: _array_names(split, list(content)) for split in ("train", *TEST_NAMES, "dev")
        }
        labelled = [split for split, names in keys.items() if all(names)]
        chosen = {"train": "train"} if "train" in labelled else {}
        chosen |= {} if spare == "test" else choose_splits(labelled, settings.takes_validation)
        spare = "test" if spare == "optional" and "train" in chosen else spare
        if alone := spare in ("train", "test") and spare not in chosen and bool(chosen):
            chosen = dict.fromkeys(("train", "test"), next(iter(chosen.values())))
        if not chosen.keys() >= {"train", "test"}:
            raise ValueError(
                f"it holds {list(content)}, but needs x_train, y_train, x_test, y_test"
            )
        x, y = ({s: _array(content, keys[n][axis]) for s, n in chosen.items()} for axis in (0, 1))
        notes = dict.fromkeys(content, "not used")
    notes |= {
        key: f"{len(x[s]):,} examples: {s}" for s, name in chosen.items() for key in keys[name]
    }
    dataset = from_arrays(x, y, task, settings.window, scaled_by)
    return replace(dataset, train_is_test=alone, file_notes=notes)


def _array_names(split: str, names: list[str]) -> list[str]:
    """Find a split's images and labels by Keras' names for them, by MedMNIST's, or the like."""
    found = (
        (match_name(name, names) for kind in kinds for name in (kind + split, split + kind))
        for kinds in (("x", "images"), ("y", "labels"))
    )
    return [next(filter(None, matches), "") for matches in found]


def _array(content: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    try:
        return np.atleast_1d(content[name])
    except ValueError as error:
        if "pickle" not in str(error):
            raise
        raise ValueError(
            f"{name} holds Python objects, which are unsafe to load; save it as numbers of one "
            "shape, or text with .astype(str)"
        ) from None
