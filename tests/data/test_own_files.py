"""`npz` and `folder`, clean and as people really save them."""

import numpy as np
import pytest
from PIL import Image

from fl_lightning import InputError
from fl_lightning.data.sources import read_dataset
from fl_lightning.settings.data import DataSettings

X = np.random.default_rng(0).integers(256, size=(12, 6, 6, 3), dtype=np.uint8)
Y = np.arange(12) // 4
NAMES = np.array(["cat", "dog", "éclair"])


def from_npz(x=X, y=Y, **others):
    np.savez("set.npz", **{"x_train": x, "y_train": y, "x_test": x, "y_test": y} | others)
    return read_dataset(DataSettings(name="npz", root="set.npz"))


def assert_clean(dataset, images=X):
    for split in (dataset.train, dataset.test):
        assert np.array_equal(split.inputs, images)
        assert split.labels.tolist() == Y.tolist()
    assert len(dataset.classes) == 3


@pytest.mark.parametrize(
    "x",
    [X, X.transpose(0, 3, 1, 2), X / 255, (X / 255).astype("f2"), X.astype("f4"), X.astype(int)],
    ids=["clean", "channels first", "unit floats", "half floats", "floats to 255", "int64"],
)
def test_images_in_any_common_form(x):
    assert_clean(from_npz(x=x))


@pytest.mark.parametrize("x", [X[..., 0], X[..., :1], X[:, None, :, :, 0]])
def test_grey_images_with_or_without_a_channel_axis(x):
    assert_clean(from_npz(x=x), X[..., :1])


@pytest.mark.parametrize(
    "y",
    [
        Y[:, None],
        np.eye(3)[Y],
        NAMES[Y],
        np.char.encode(NAMES)[Y],
        Y + 1,
        Y.astype(float),
        np.array(["2", "10", "11"])[Y],
    ],
    ids=["column", "one-hot", "text", "bytes", "from 1", "floats", "numerals"],
)
def test_labels_in_any_common_form(y):
    assert_clean(from_npz(y=y))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": X.reshape(12, -1)}, r"x_train has shape \(12, 108\); reshape"),
        ({"x": X[:, :3]}, "channels-first or channels-last"),
        ({"x": X / 127.5 - 1}, "not standardised"),
        ({"x": X / 250}, "runs up to 1.02; clip it to 1"),
        ({"x": X / 255 * [1, 0.002, 1]}, "8 bits would lose its detail"),
        ({"x": X * np.nan}, "runs from nan"),
        ({"x": X / 255, "x_test": X / 1}, "but x_test from 0 to 255"),
        ({"x_test": X[:, :5]}, "test images"),
        ({"y_train": Y[:-1]}, "12 images and 11 labels"),
        ({"y": np.full((12, 3), 1 / 3)}, "turn soft labels into classes"),
        ({"y": NAMES[Y].astype(object)}, "y_train holds Python objects"),
        ({"y_train": Y + 1}, "name their classes differently"),
        ({"y": Y * 0}, "two classes or more"),
    ],
)
def test_ambiguous_arrays_are_refused_with_the_cause(arrays, cause):
    with pytest.raises(InputError, match=cause if "soft" in cause else f"set.npz: .*{cause}"):
        from_npz(**arrays)


def test_arrays_that_cannot_fit_are_refused_unread(monkeypatch):
    monkeypatch.setattr("fl_lightning.machine.available_memory", lambda: 1000)
    with pytest.raises(InputError, match="of memory, but 1 kB is available"):
        from_npz()


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "mes données"
    for split in ("train", "test"):
        for index, (image, name) in enumerate(zip(X, NAMES[Y], strict=True)):
            (root / split / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(root / split / name / f"{index:02}.png")
    return root


def from_folder(root, **settings):
    return read_dataset(DataSettings(name="folder", root=root, **settings))


def test_stray_files_other_suffixes_and_val_change_nothing(root):
    for stray in (".DS_Store", "train/.DS_Store", "train/cat/._00.png", "train/cat/Thumbs.db"):
        (root / stray).write_bytes(b"junk")
    (root / "train/.ipynb_checkpoints").mkdir()
    Image.fromarray(X[0]).save(root / "train/.ipynb_checkpoints/00.png")
    (root / "train/cat/01.png").rename(root / "train/cat/01.PNG")
    Image.fromarray(X[2]).convert("RGBA").save(root / "train/cat/02.png")
    Image.fromarray(X[3]).quantize(256).save(root / "train/cat/03.png")
    (root / "test").rename(root / "Val")
    assert_clean(from_folder(root))


def test_odd_sizes_and_modes_are_brought_to_the_commonest(root):
    Image.new("L", (20, 11), 200).save(root / "train/cat/00.png")
    Image.fromarray(np.full((6, 6), 100 * 257, np.uint16)).save(root / "train/cat/01.png")
    images = from_folder(root).train.inputs
    assert (images[0] == 200).all()
    assert (images[1] == 100).all()
    assert np.array_equal(images[2:], X[2:])
    assert from_folder(root, image_size=4).train.inputs.shape == (12, 4, 4, 3)


def test_a_class_missing_from_one_split_keeps_the_others_numbers(root):
    for path in (root / "test/cat").iterdir():
        path.unlink()
    assert from_folder(root).test.labels.tolist() == Y[4:].tolist()


@pytest.mark.parametrize("length", [0, 60])
def test_a_broken_image_is_named(root, length):
    path = root / "train/dog/05.png"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"05\.png is not a readable image"):
        from_folder(root)


def test_medmnists_names_for_the_arrays():
    arrays = {f"{split}_images": X for split in ("train", "val", "test")}
    np.savez("set.npz", **arrays, train_labels=Y[:, None], val_labels=Y * 0, test_labels=Y[:, None])
    dataset = read_dataset(DataSettings(name="npz", root="set.npz"))
    assert_clean(dataset)
    assert dataset.validation.labels.tolist() == [0] * 12
    assert read_dataset(DataSettings(name="npz", root="set.npz", validation=0)).validation is None


def test_a_third_folder_is_for_validation(root):
    (root / "Valid/dog").mkdir(parents=True)
    Image.fromarray(X[5]).save(root / "Valid/dog/0.png")
    dataset = from_folder(root)
    assert_clean(dataset)
    assert np.array_equal(dataset.validation.inputs, X[5:6])
    assert dataset.validation.labels.tolist() == [1]
    assert dataset.file_notes["Valid/"] == "1 images: validation"


def test_an_image_that_would_be_lost_in_part_or_whole_is_refused(root):
    pages = [Image.fromarray(image) for image in X]
    pages[0].save(root / "train/dog/stack.tif", save_all=True, append_images=pages[1:])
    with pytest.raises(InputError, match=r"stack\.tif is a stack"):
        from_folder(root)
    (root / "train/cat/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(InputError, match=r"phone\.HEIC is not a readable image"):
        from_folder(root)


@pytest.mark.parametrize(
    ("counts", "classes"),
    [
        ({0: 700, 1: 200, 2: 50, 255: 50}, 3),
        ({0: 690, 1: 10, 255: 300}, 2),
        ({0: 500, 255: 500}, None),
        ({0: 500, 1: 1, 255: 499}, None),
        ({0: 400, 128: 300, 255: 300}, None),
        (dict.fromkeys(range(6, 256), 4), None),
    ],
)
def test_255_in_a_mask_is_left_out_unless_it_is_the_white_of_grey_levels(counts, classes):
    masks = np.resize(np.repeat(list(counts), list(counts.values())), (12, 25, 40))
    if classes:
        assert len(from_npz(y=masks).classes) == classes
    else:
        with pytest.raises(InputError, match="look like grey levels"):
            from_npz(y=masks)


def test_a_labelled_val_is_taken_beside_an_unlabelled_test(root):
    (root / "test").rename(root / "val")
    (root / "test/images").mkdir(parents=True)
    Image.fromarray(X[0]).save(root / "test/images/0.png")
    assert_clean(from_folder(root))


@pytest.mark.parametrize(
    ("low", "kind"), [(1024, np.uint16), (40_000, np.uint16), (-100, np.int16)]
)
def test_sixteen_bit_images_of_a_narrow_range_keep_their_contrast(low, kind, tmp_path):
    slices = (X[..., 0].astype(int) + low).astype(kind)
    for split in ("train", "test"):
        for index, (image, name) in enumerate(zip(slices, NAMES[Y], strict=True)):
            (tmp_path / split / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(tmp_path / split / name / f"{index:02}.tif")
    for dataset in (from_npz(slices), from_folder(tmp_path)):
        assert np.abs(dataset.train.inputs.numpy().astype(int) - X[..., :1]).max() <= 2


def test_fractions_in_an_npz_are_a_regression():
    dataset = from_npz(y=Y + 0.5)
    assert dataset.labelling["name"] == "regression"
    assert dataset.train.labels.tolist() == (Y + 0.5).tolist()
