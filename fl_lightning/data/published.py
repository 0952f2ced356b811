"""CIFAR, SVHN, MNIST and Fashion-MNIST: files under the root if there are any, else a download.

torchvision downloads and verifies them. They are read here because its readers take neither
gzipped idx files in place nor a copy whose checksum differs, such as a subset.
"""

import contextlib
import filecmp
import gzip
import http.client
import io
import logging
import pickle
import shutil
import socket
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fl_lightning.data.examples import Dataset
from fl_lightning.data.folder import TRAIN_NAMES, read_folder, subfolders
from fl_lightning.data.images import assemble
from fl_lightning.data.partitions import TEST_NAMES
from fl_lightning.errors import InputError
from fl_lightning.settings.data import DataSettings

log = logging.getLogger(__name__)

Split = tuple[np.ndarray, np.ndarray]
_DOWNLOAD_ERRORS = (
    OSError,
    RuntimeError,
    EOFError,
    http.client.HTTPException,
    tarfile.TarError,
    zlib.error,
)


class _UnreadableError(ValueError):
    """The files of one split are there, but cannot be parsed."""

    def __init__(self, paths: list[Path], cause: Exception) -> None:
        super().__init__(f"cannot read {', '.join(map(str, paths))}: {cause}")
        self.paths = paths


class _ArraysOnly(pickle.Unpickler):
    """CIFAR's batches are pickles. This one builds arrays and can run nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        is_numpy = module.partition(".")[0] == "numpy"
        if is_numpy and name in {"ndarray", "dtype", "_reconstruct", "_frombuffer", "scalar"}:
            return super().find_class(module, name)
        if (module, name) == ("_codecs", "encode"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no CIFAR batch does")


def _cifar(*paths: Path) -> Split:
    images, labels = [], []
    for path in paths:
        batch = _ArraysOnly(io.BytesIO(path.read_bytes()), encoding="latin1").load()
        batch = {k.decode() if isinstance(k, bytes) else k: value for k, value in batch.items()}
        images.append(np.asarray(batch["data"], np.uint8).reshape(-1, 3, 32, 32))
        labels.append(batch["labels"] if "labels" in batch else batch["fine_labels"])
    return np.concatenate(images).transpose(0, 2, 3, 1), np.concatenate(labels)


def _svhn(path: Path) -> Split:
    from scipy.io import loadmat

    content = loadmat(path)
    images = content["X"].astype(np.uint8).transpose(3, 0, 1, 2)
    return images, content["y"].reshape(-1) % 10  # the file calls the digit zero 10


def _idx_array(path: Path) -> np.ndarray:
    data = path.read_bytes()
    data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
    if data[:3] != b"\0\0\x08":
        raise ValueError("not an idx file of bytes")
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * data[3]).reshape(shape)


def _idx(images: Path, labels: Path) -> Split:
    return _idx_array(images)[..., None], _idx_array(labels)


@dataclass(frozen=True)
class PublishedDataset:
    torchvision_class: str
    subfolder: str
    train_files: tuple[str, ...]
    test_files: tuple[str, ...]
    read: Callable[..., Split]
    classes: int = 10


_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
_IDX_TRAIN = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte")
_IDX_TEST = ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
# These two sets have the same file names.
_FIRST_LABELS = {
    (5, 0, 4, 1, 9, 2, 1, 3, 1, 4): "mnist",
    (9, 0, 0, 3, 0, 2, 7, 2, 5, 5): "fashion-mnist",
}
PUBLISHED = {
    "cifar10": PublishedDataset(
        "CIFAR10", "cifar-10-batches-py", _BATCHES, ("test_batch",), _cifar
    ),
    "cifar100": PublishedDataset(
        "CIFAR100", "cifar-100-python", ("train",), ("test",), _cifar, 100
    ),
    "svhn": PublishedDataset("SVHN", "svhn", ("train_32x32.mat",), ("test_32x32.mat",), _svhn),
    "mnist": PublishedDataset("MNIST", "MNIST/raw", _IDX_TRAIN, _IDX_TEST, _idx),
    "fashion-mnist": PublishedDataset(
        "FashionMNIST", "FashionMNIST/raw", _IDX_TRAIN, _IDX_TEST, _idx
    ),
}


def read_published(name: str, root: Path) -> Dataset:
    source = PUBLISHED[name]
    files = _find(source, root, name)
    folders = subfolders(root).keys() if root.is_dir() and not files else set[str]()
    if folders & {*TRAIN_NAMES} and folders & {*TEST_NAMES}:
        dataset = read_folder(DataSettings(root=root), None)
        if len(dataset.classes) != source.classes:
            raise ValueError(f"it has {len(dataset.classes)} classes; {name} has {source.classes}")
        return dataset
    try:
        splits = _read_splits(source, files or _download(source, root, name))
    except _UnreadableError as error:
        download_folder = root if name == "svhn" else root / source.subfolder
        if not files or error.paths[0].parent != download_folder:
            raise
        splits = _fetch_again(source, root, name, list(files.values()), error)
    if (other := _FIRST_LABELS.get(tuple(splits[0][1][:10].tolist()), name)) != name:
        raise ValueError(f"its files are those of {other}; give data.name={other} or another root")
    (x, y), (test_x, test_y) = splits
    if not np.isin(np.concatenate([y, test_y]), range(source.classes)).all():
        raise ValueError(f"it has labels outside 0 to {source.classes - 1}")
    labels = {"train": y.astype(np.int64), "test": test_y.astype(np.int64)}
    return assemble({"train": x, "test": test_x}, labels, list(map(str, range(source.classes))))


def _read_splits(source: PublishedDataset, files: dict[str, Path]) -> list[Split]:
    splits = []
    for names in (source.train_files, source.test_files):
        paths = [files[file] for file in names]
        try:
            splits.append(source.read(*paths))
        except MemoryError:
            raise ValueError(f"there is too little memory to read {paths[0]}") from None
        except Exception as error:  # each format's parser fails in its own way
            raise _UnreadableError(paths, error) from error
    return splits


def _fetch_again(
    source: PublishedDataset, root: Path, name: str, paths: list[Path], damage: _UnreadableError
) -> list[Split]:
    """Replace what an interrupted download may have left. The files may also be a user's own."""
    try:
        with _set_aside(paths, damage.paths, root) as folder:
            log.warning("%s; moving that to %s, and fetching %s again", damage, folder, name)
            return _read_splits(source, _download(source, root, name))
    except (OSError, ValueError) as error:
        cause = error.__cause__ if isinstance(error, InputError) else error
        raise InputError(
            f"data.root = {root}: {damage}; fetching {name} again failed too, so the files are as "
            f"they were: {' '.join(str(cause).split())}"
        ) from None


@contextlib.contextmanager
def _set_aside(paths: list[Path], unreadable: list[Path], root: Path) -> Iterator[Path]:
    """Keep files in a new folder while a download may overwrite them. If it fails, put them back.

    Readable files also stay in place, so that those whose checksum is right are not fetched again.
    """
    folder, kept = Path(tempfile.mkdtemp(prefix="unreadable-", dir=root)), []
    try:
        for path in paths:
            shutil.move(path, folder / path.name)
            kept.append(path)
            if path not in unreadable:
                shutil.copyfile(folder / path.name, path)
        yield folder
    except BaseException:
        for path in kept:
            path.unlink(missing_ok=True)
            shutil.move(folder / path.name, path)
        folder.rmdir()
        raise
    for path in kept:
        if path.is_file() and filecmp.cmp(folder / path.name, path, shallow=False):
            (folder / path.name).unlink()


def _find(source: PublishedDataset, root: Path, name: str) -> dict[str, Path] | None:
    wanted = source.train_files + source.test_files
    for folder in (root / source.subfolder, root / name, root / "raw", root):
        found = {
            file: folder / spelling
            for file in wanted
            for spelling in (f"{file}.gz", file.replace("-idx", ".idx"), file)
            if (folder / spelling).is_file()
        }
        if len(found) == len(wanted):
            return found
    return None


def _download(source: PublishedDataset, root: Path, name: str) -> dict[str, Path]:
    import torchvision.datasets

    log.info("fetching %s into %s", name, root)
    fetch = getattr(torchvision.datasets, source.torchvision_class)
    splits: list[dict[str, str]] = (
        [{"split": "train"}, {"split": "test"}] if name == "svhn" else [{}]
    )
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(30)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            for split in splits:
                fetch(root, download=True, **split)
    except _DOWNLOAD_ERRORS as error:
        raise InputError(
            f"data.root = {root} does not hold {name} ({source.train_files[0]} and the rest), "
            f"and the download failed: {' '.join(str(error).split())}"
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
    files = _find(source, root, name)
    if files is None:
        raise ValueError(f"the download of {name} left no files there")
    return files
