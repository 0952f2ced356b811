"""Images in ``train|test/<class>/*``."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fl_lightning.data.arrays import assemble, number_classes
from fl_lightning.data.examples import Dataset
from fl_lightning.data.windows import FULL, choose_window, labelling_of, to_8_bits
from fl_lightning.machine import require_memory

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_SAMPLE = 200
"""How many training images decide the window of 16-bit pixels."""


def find_split(root: Path, names: tuple[str, ...]) -> Path | None:
    folders = {path.name.lower(): path for path in sorted(root.iterdir()) if path.is_dir()}
    return next((folders[name] for name in names if name in folders), None)


def read_folder(
    root: Path, side: int | None = None, spare: str | None = None, window: Sequence[int] = ()
) -> Dataset:
    alone = spare == "test" or (spare == "train" and not find_split(root, TRAIN_NAMES))
    train = _listing(root, TEST_NAMES if alone and spare == "train" else TRAIN_NAMES)
    test = train if alone else _test_listing(root, set(train.values()))
    labels, classes = number_classes(np.array([*train.values()]), np.array([*test.values()]))
    paths = [*train] if alone else [*train, *test]
    sizes, greys, depths = zip(*map(_header, paths), strict=True)
    # Beside images of 8 bits, which are never stretched, the others keep their full range.
    deep = list(train) if all(depths) else []
    sample = [np.asarray(_opened(path)).ravel() for path in deep[:: len(deep) // _SAMPLE + 1]]
    span = (
        choose_window(np.concatenate([x[:: len(x) // 2**16 + 1] for x in sample]), window)
        if deep
        else (window[0], window[1])
        if window
        else FULL
    )
    width, height = (side, side) if side else Counter(sizes).most_common(1)[0][0]
    mode, channels = ("L", 1) if all(greys) else ("RGB", 3)
    require_memory(
        2 * len(paths) * height * width * channels,
        f"{len(paths):,} images of {width}×{height} from {root}",
        "set a smaller data.image_size",
    )
    images = np.empty((len(paths), height, width, channels), np.uint8)

    def decode(index: int) -> None:
        images[index] = _pixels(paths[index], mode, (width, height), span).reshape(images.shape[1:])

    with ThreadPoolExecutor() as pool:  # Pillow releases the GIL while it decodes
        list(pool.map(decode, range(len(paths))))
    splits = (images[: len(train)], labels[0]), (images[-len(test) :], labels[1])
    return replace(assemble(*splits, classes), train_is_test=alone, labelling=labelling_of(span))


def _test_listing(root: Path, classes: set[str]) -> dict[Path, str]:
    """Pass over a test folder without labels, such as Tiny ImageNet's, if there is another."""
    for name in TEST_NAMES:
        with suppress(ValueError):
            if classes & set((listing := _listing(root, (name,))).values()):
                return listing
    return _listing(root, TEST_NAMES)


def _listing(root: Path, names: tuple[str, ...]) -> dict[Path, str]:
    """Return each image of a split with its class, leaving out hidden and stray files."""
    split = find_split(root, names)
    if split is None:
        raise ValueError(f"it has no folder {names[0]}; the layout is train|test/<class>/*")
    listing = {
        path: unicodedata.normalize("NFC", folder.name)
        for folder in sorted(split.iterdir())
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in SUFFIXES
        and not any(name.startswith((".", "__MACOSX")) for name in path.relative_to(split).parts)
    }
    if not listing:
        raise ValueError(f"{split} holds no images in <class>/ folders")
    return listing


def _header(path: Path) -> tuple[tuple[int, int], bool, bool]:
    """Return an image's upright size, whether it is grey, and whether it has over 8 bits."""
    try:
        with Image.open(path) as image:
            # Asking a PNG for its EXIF data would decode it, and it is photographs that have any.
            exif = image.getexif() if "exif" in image.info else Image.Exif()
            sideways = exif.get(ExifTags.Base.Orientation, 1) > 4
            size = (image.height, image.width) if sideways else image.size
            is_grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
            return size, is_grey, image.mode.startswith("I")
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} is not a readable image") from error


def _opened(path: Path) -> Image.Image:
    try:
        with Image.open(path) as opened:
            return ImageOps.exif_transpose(opened)
    except (OSError, SyntaxError) as error:
        raise ValueError(f"{path} is not a readable image: {error}") from error


def _pixels(path: Path, mode: str, size: tuple[int, int], window: tuple[int, int]) -> np.ndarray:
    image = _opened(path)
    if image.mode == "F":
        raise ValueError(f"{path} has float pixels of unknown range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits, not scale them
        image = Image.fromarray(to_8_bits(np.asarray(image), window))
    if image.mode == "P":
        image = image.convert("RGBA")
    return np.asarray(image.convert(mode).resize(size, Image.Resampling.BILINEAR))
