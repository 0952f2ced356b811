"""Each data set's own file layout, written here at a small size."""

import gzip
import hashlib
import http.client
import io
import os
import pickle
import struct
import tarfile
import urllib.error

import numpy as np
import pytest
import torchvision
from scipy.io import savemat

from fl_lightning import InputError
from fl_lightning.data.published import read_published
from fl_lightning.data.sources import read_dataset
from fl_lightning.settings.data import DataSettings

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


def test_mnists_files_under_fashions_name_are_refused(tmp_path):
    for split in ("train", "t10k"):
        labels = struct.pack(">2I", 2049, 10) + bytes([5, 0, 4, 1, 9, 2, 1, 3, 1, 4])
        (tmp_path / f"{split}-labels-idx1-ubyte").write_bytes(labels)
        (tmp_path / f"{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 2051, 10, 1, 1) + bytes(10)
        )
    assert len(read_published("mnist", tmp_path).train) == 10
    with pytest.raises(ValueError, match="are those of mnist"):
        read_published("fashion-mnist", tmp_path)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Have torchvision fetch small files of all three layouts; return their bytes by name."""
    origin, datasets = tmp_path / "origin", torchvision.datasets
    write_idx(origin, ".gz", gzip.compress)
    for split in ("train", "test"):
        savemat(origin / f"{split}_32x32.mat", {"X": IMAGES.transpose(1, 2, 3, 0), "y": LABELS})
    write_cifar(origin / "cifar-100-python", ["train", "test"], "fine_labels")
    with tarfile.open(origin / "cifar-100-python.tar.gz", "w:gz") as archive:
        archive.add(origin / "cifar-100-python", "cifar-100-python")
    files = {path.name: path.read_bytes() for path in origin.rglob("*") if path.is_file()}
    md5 = {name: hashlib.md5(data).hexdigest() for name, data in files.items()}

    resources = [(name, md5[name]) for name, _ in datasets.MNIST.resources]
    monkeypatch.setattr(datasets.MNIST, "resources", resources)
    splits = {
        s: [url, name, md5.get(name)] for s, (url, name, _) in datasets.SVHN.split_list.items()
    }
    monkeypatch.setattr(datasets.SVHN, "split_list", splits)
    monkeypatch.setattr(datasets.CIFAR100, "tgz_md5", md5["cifar-100-python.tar.gz"])
    for split in ("train", "test"):
        monkeypatch.setattr(datasets.CIFAR100, f"{split}_list", [[split, md5[split]]])
    monkeypatch.setattr(datasets.CIFAR100, "_load_meta", lambda self: None)

    def respond(request):
        data = files[request.full_url.rpartition("/")[2]]
        if isinstance(data, Exception):
            raise data
        response = io.BytesIO(data)
        response.url, response.length = request.full_url, len(data)
        return response

    monkeypatch.setattr("urllib.request.urlopen", respond)
    return files


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("name", "cut", "not_reached"),
    [
        ("svhn", "test_32x32.mat", None),
        ("mnist", "MNIST/raw/t10k-labels-idx1-ubyte", None),
        ("mnist", "MNIST/raw/t10k-labels-idx1-ubyte.gz", "MNIST/raw/t10k-labels-idx1-ubyte"),
        ("cifar100", "cifar-100-python/test", None),
    ],
)
def test_an_interrupted_download_heals_and_loses_nothing(
    name, cut, not_reached, served, tmp_path, caplog
):
    root = tmp_path / "data"
    whole = read_published(name, root)
    (root / cut).write_bytes(part := (root / cut).read_bytes()[:10])
    if not_reached:
        (root / not_reached).unlink()
    del served["train_32x32.mat"]  # what is whole is not fetched again
    assert_holds(read_published(name, root).test, whole.test.inputs)
    assert [path.read_bytes() for path in root.glob("unreadable-*/*")] == [part]
    assert f"fetching {name} again" in caplog.text


@pytest.mark.parametrize("failure", [http.client.BadStatusLine("garbled"), EOFError("garbled")])
def test_files_are_put_back_if_fetching_them_again_fails(failure, served, tmp_path):
    (root := tmp_path / "data").mkdir()
    savemat(root / "train_32x32.mat", {"X": IMAGES[:2].transpose(1, 2, 3, 0), "y": LABELS[:2]})
    (root / "test_32x32.mat").write_bytes(b"cut short")
    before, served["test_32x32.mat"] = contents(root), failure
    with pytest.raises(InputError, match=r"cannot read .*test_32x32.mat.*again failed.*garbled"):
        read_published("svhn", root)
    assert contents(root) == before
