"""A data set by its settings."""

import importlib.util
import zipfile
import zlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from fl_lightning.data.arrays import as_dataset, assemble
from fl_lightning.data.examples import Dataset
from fl_lightning.data.folder import read_folder
from fl_lightning.data.published import read_published
from fl_lightning.errors import InputError
from fl_lightning.machine import require_memory
from fl_lightning.settings.data import DataSettings
from fl_lightning.settings.fields import match_name

NPZ_KEYS = ("x_train", "y_train", "x_test", "y_test")
_DIGITS_FILE = "datasets/data/digits.csv.gz"


def read_dataset(settings: DataSettings, spare: str | None = None, task: str = "auto") -> Dataset:
    """The `spare` split, "train" or "test", may be missing from an `npz` file or a `folder`."""
    try:
        dataset = _read(settings, spare, task)
        if (name := dataset.labelling.get("name", "classification")) != task != "auto":
            raise InputError(f"task.name = {task}: {settings.name} has one class for each image")
        classes, may_have_one = list(dataset.classes), spare == "test" or name != "classification"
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


def _read(settings: DataSettings, spare: str | None, task: str) -> Dataset:
    match settings.name:
        case "digits":
            return _digits()
        case "npz":
            return _npz(settings, spare, task)
        case "folder":
            side = settings.image_size
            return read_folder(
                settings.root, None if side == "auto" else side, spare, settings.window
            )
    return read_published(settings.name, settings.root)


def _digits() -> Dataset:
    """Return scikit-learn's 1,797 digits, of which every fifth of each class is for testing."""
    pixels, labels = _digits_table()
    images = np.rint(pixels.reshape(-1, 8, 8, 1) * (255 / 16)).astype(np.uint8)
    is_test = np.zeros(len(labels), bool)
    is_test[np.argsort(labels, kind="stable")[::5]] = True
    train, test = ((images[rows], labels[rows]) for rows in (~is_test, is_test))
    return assemble(train, test, "0123456789")


def _digits_table() -> tuple[np.ndarray, np.ndarray]:
    """Read its file where that can be found: importing scikit-learn takes a second."""
    package = importlib.util.find_spec("sklearn")
    if package and (path := Path(str(package.origin)).parent / _DIGITS_FILE).is_file():
        table = np.loadtxt(path, np.int64, delimiter=",")
        return table[:, :-1], table[:, -1]
    from sklearn.datasets import load_digits

    digits = load_digits()
    return digits.data, digits.target


def _spelling(key: str, keys: Collection[str]) -> str | None:
    """Find an array by Keras' name for it, by MedMNIST's, or the like."""
    axis, split = key.split("_")
    kinds = ("x", "images") if axis == "x" else ("y", "labels")
    splits = ("train",) if split == "train" else ("test", "val")
    # A test split without labels gives way to a validation split with them.
    labelled = [
        s
        for s in splits
        if any(match_name(n, keys) for k in ("y", "labels") for n in (k + s, s + k))
    ]
    names = (name for s in labelled or splits for k in kinds for name in (k + s, s + k))
    return next(filter(None, (match_name(name, keys) for name in names)), None)


def _npz(settings: DataSettings, spare: str | None, task: str) -> Dataset:
    path = settings.root
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("not an .npz file, or one that was cut short")
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    require_memory(2 * size, f"the arrays in {path}", "save fewer or smaller images, as uint8")
    with np.load(path) as content:
        spellings = {key: _spelling(key, list(content)) for key in NPZ_KEYS}
        alone = spare == "test" or (spare == "train" and not spellings["x_train"])
        keys = [key for key in NPZ_KEYS if not (alone and key.endswith(str(spare)))]
        arrays = []
        for key in keys:
            if (spelling := spellings[key]) is None:
                raise ValueError(f"it holds {list(content)}, but needs {', '.join(keys)}")
            try:
                arrays.append(content[spelling])
            except ValueError as error:
                if "pickle" not in str(error):
                    raise
                raise ValueError(
                    f"{spelling} holds Python objects, which are unsafe to load; save it as "
                    "numbers of one shape, or text with .astype(str)"
                ) from None
    dataset = as_dataset((arrays[0], arrays[1]), (arrays[-2], arrays[-1]), task, settings.window)
    return replace(dataset, train_is_test=alone)
