"""Each data set's own file layout, written here at a small size."""

import gzip
import os
import pickle
import struct
import urllib.error

import numpy as np
import pytest
import torchvision
from scipy.io import savemat

from fl_lightning import InputError
from fl_lightning.data.published import read_published
from fl_lightning.data.sources import read_dataset
from fl_lightning.settings.sections import DataSettings

IMAGES = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
LABELS = [0, 3, 9, 1]


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    def refuse(*args, **kwargs):
        raise urllib.error.URLError("no network")

    monkeypatch.setattr("urllib.request.urlopen", refuse)


def write_cifar(folder, files, label_key):
    folder.mkdir(parents=True)
    batch = {"data": IMAGES.transpose(0, 3, 1, 2).reshape(4, 3072), label_key: LABELS}
    for file in files:
        (folder / file).write_bytes(pickle.dumps(batch, protocol=2))


def write_idx(folder, suffix, encode):
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "t10k"):
        images = struct.pack(">4I", 2051, 4, 32, 32) + IMAGES[..., 0].tobytes()
        labels = struct.pack(">2I", 2049, 4) + bytes(LABELS)
        (folder / f"{split}-images-idx3-ubyte{suffix}").write_bytes(encode(images))
        (folder / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(encode(labels))


def assert_holds(examples, images):
    assert np.array_equal(examples.inputs, images)
    assert examples.labels.tolist() == LABELS


def test_cifar10(tmp_path):
    files = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    write_cifar(tmp_path / "cifar-10-batches-py", files, "labels")
    for root in (tmp_path, tmp_path / "cifar-10-batches-py"):
        dataset = read_published("cifar10", root)
        assert_holds(dataset.test, IMAGES)
        assert len(dataset.train) == 20


def test_cifar100(tmp_path):
    write_cifar(tmp_path / "cifar-100-python", ["train", "test"], "fine_labels")
    dataset = read_published("cifar100", tmp_path)
    assert_holds(dataset.train, IMAGES)
    assert len(dataset.classes) == 100


def test_a_cifar_batch_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    for name in ("train", "test"):
        (tmp_path / name).write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ValueError, match="mkdir, which no CIFAR batch does"):
        read_published("cifar100", tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_svhn_calls_zero_ten(tmp_path):
    content = {"X": IMAGES.transpose(1, 2, 3, 0), "y": np.array([[10], [3], [9], [1]], np.uint8)}
    for split in ("train", "test"):
        savemat(tmp_path / f"{split}_32x32.mat", content)
    assert_holds(read_published("svhn", tmp_path).train, IMAGES)


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist"])
def test_gzipped_idx_files_are_read_in_place(tmp_path, name):
    write_idx(tmp_path, ".gz", gzip.compress)
    assert_holds(read_published(name, tmp_path).train, IMAGES[..., :1])
    assert len(list(tmp_path.iterdir())) == 4


def test_missing_files_are_fetched_by_torchvision_and_read_as_it_reads_them(tmp_path, monkeypatch):
    def download(dataset):
        write_idx(tmp_path / dataset.raw_folder, "", bytes)

    monkeypatch.setattr(torchvision.datasets.MNIST, "download", download)
    ours = read_published("fashion-mnist", tmp_path)
    assert_holds(ours.train, torchvision.datasets.FashionMNIST(tmp_path).data[..., None])


@pytest.mark.parametrize("name", ["cifar10", "svhn", "mnist"])
def test_a_failed_download_names_the_folder(tmp_path, name):
    with pytest.raises(InputError, match=f"data.root = .* does not hold {name} .*no network"):
        read_dataset(DataSettings(name=name, root=tmp_path))


def test_a_truncated_file_is_named(tmp_path):
    write_idx(tmp_path, "", lambda data: data[:-1])
    with pytest.raises(InputError, match=r"cannot read .*train-images-idx3-ubyte"):
        read_dataset(DataSettings(name="mnist", root=tmp_path))


def test_mnists_files_under_fashions_name_get_a_warning(tmp_path, caplog):
    for split in ("train", "t10k"):
        labels = struct.pack(">2I", 2049, 10) + bytes([5, 0, 4, 1, 9, 2, 1, 3, 1, 4])
        (tmp_path / f"{split}-labels-idx1-ubyte").write_bytes(labels)
        (tmp_path / f"{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 2051, 10, 1, 1) + bytes(10)
        )
    read_published("mnist", tmp_path)
    assert not caplog.text
    read_published("fashion-mnist", tmp_path)
    assert "are those of mnist" in caplog.text
