"""Images in ``train|test|val/<class>/*``, decoded by Pillow. Raises ValueError."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fl_lightning.data.examples import Dataset
from fl_lightning.data.images import FULL_WINDOW, assemble, choose_window, number_classes, to_8_bits
from fl_lightning.data.partitions import TEST_NAMES, choose_splits
from fl_lightning.machine import require_memory
from fl_lightning.settings.data import DataSettings

log = logging.getLogger(__name__)

TRAIN_NAMES = ("train", "training")
_NEED_A_PLUGIN = (".dcm", ".heic", ".heif", ".jxl", ".svg")
"""Images that Pillow does not know. They are refused, and not passed over."""
_SAMPLE = 200
"""How many images decide the window of 16-bit pixels."""


def subfolders(root: Path) -> dict[str, Path]:
    return {path.name.lower(): path for path in sorted(root.iterdir()) if path.is_dir()}


def read_folder(
    settings: DataSettings, spare: str | None, *, fills_alpha: bool = True, scaled_by: str = "train"
) -> Dataset:
    """Unless it `fills_alpha`, a transparent pixel keeps the colour that is stored for it."""
    folders = subfolders(settings.root)
    alone = spare == "test" or (spare == "train" and folders.keys().isdisjoint(TRAIN_NAMES))
    alone |= spare == "optional" and folders.keys().isdisjoint(TEST_NAMES)
    usual = TEST_NAMES if alone and spare == "train" else TRAIN_NAMES
    if not (first := next((name for name in usual if name in folders), None)):
        raise ValueError(f"it has no folder {usual[0]}; the layout is train|test/<class>/*")
    if not (train := _listing(folders[first])):
        raise ValueError(f"{folders[first]} holds no images in <class>/ folders")
    listings = {first: train}

    def is_labelled(name: str) -> bool:
        listings[name] = _listing(folders[name])
        if is_foreign := {*train.values()}.isdisjoint(listings[name].values()):
            log.warning("%s has no folder of a training class, so it is not used", folders[name])
        return not is_foreign

    chosen = {"train": first}
    chosen |= choose_splits(() if alone else folders, settings.takes_validation, is_labelled)
    if not (alone or "test" in chosen):
        raise ValueError("it has no folder test with images in the training classes' folders")
    files = {split: listings[name] for split, name in chosen.items()}
    names = {split: np.array([*own.values()]) for split, own in files.items()}
    labels, classes = number_classes(names | {"test": names.get("test", names["train"])})
    paths = [path for own in files.values() for path in own]
    sizes, greys, depths, alphas = zip(*map(_header, paths), strict=True)
    # Beside images of 8 bits, which are never stretched, the others keep their full range.
    typical = files.get(scaled_by, train)
    sample = [*typical][:: len(typical) // _SAMPLE + 1] if all(depths) else []
    pixels = (np.asarray(_decoded(path)).ravel() for path in sample)
    thinned = np.concatenate([np.empty(0), *(x[:: len(x) // 2**16 + 1] for x in pixels)])
    window = choose_window(thinned, settings.window or (() if sample else FULL_WINDOW))
    side = settings.image_size
    width, height = Counter(sizes).most_common(1)[0][0] if side == "auto" else (side, side)
    mode, channels = ("L", 1) if all(greys) else ("RGB", 3)
    what = f"{len(paths):,} images of {width}×{height} from {settings.root}"
    require_memory(
        2 * len(paths) * height * width * channels, what, "set a smaller data.image_size"
    )
    images = np.empty((len(paths), height, width, channels), np.uint8)

    def decode(index: int) -> None:
        image = _decoded(paths[index])
        if image.mode.startswith("I"):  # Pillow would clip 16 bits, not scale them
            image = Image.fromarray(to_8_bits(np.asarray(image), window))
        elif alphas[index]:
            image = _on_a_background(image) if fills_alpha else image.convert("RGBA")
        image = image.convert(mode).resize((width, height), Image.Resampling.BILINEAR)
        images[index] = np.asarray(image).reshape(images.shape[1:])

    with ThreadPoolExecutor() as pool:  # Pillow releases the GIL while it decodes
        list(pool.map(decode, range(len(paths))))
    ends = np.cumsum([len(own) for own in files.values()])
    splits = dict(zip(files, np.split(images, ends[:-1]), strict=True))
    splits.setdefault("test", splits["train"])
    dataset = assemble(splits, labels, classes, window, fills_alpha=fills_alpha and any(alphas))
    notes = {f"{path.name}/": "not used" for path in folders.values()}
    notes |= {f"{folders[n].name}/": f"{len(files[s]):,} images: {s}" for s, n in chosen.items()}
    return replace(dataset, train_is_test=alone, file_notes=notes)


def _listing(split: Path) -> dict[Path, str]:
    """Return each image of a split with its class. Hidden files are nobody's examples."""
    kinds = Image.registered_extensions().items()
    suffixes = {suffix for suffix, kind in kinds if Image.MIME.get(kind, "").startswith("image/")}
    listing, strays = {}, []
    for entry in sorted(split.iterdir()):
        for path in sorted(entry.rglob("*")) if entry.is_dir() else [entry]:
            if any(name.startswith((".", "__MACOSX")) for name in path.relative_to(split).parts):
                continue
            if path != entry and path.suffix.lower() in (*suffixes, *_NEED_A_PLUGIN):
                listing[path] = unicodedata.normalize("NFC", entry.name)
            elif path.is_file() and path.name.lower() not in ("thumbs.db", "desktop.ini"):
                strays.append(path)
    if strays and listing:
        message = "%d files are no images in a class's folder, and are not used; the first is %s"
        log.warning(message, len(strays), strays[0])
    return listing


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} is not a readable image: {error}") from error


def _header(path: Path) -> tuple[tuple[int, int], bool, bool, bool]:
    """Return an image's upright size, and whether it is grey, has over 8 bits, and has alpha."""
    with _opened(path) as image:
        if image.mode == "F":
            raise ValueError(f"{path} has float pixels of unknown range; save it with 8 or 16 bits")
        # Asking a PNG for its EXIF data would decode it, and it is photographs that have any.
        exif = image.getexif() if "exif" in image.info else Image.Exif()
        size = image.size[:: -1 if exif.get(ExifTags.Base.Orientation, 1) > 4 else 1]
        is_grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
        facts = (size[0], size[1]), is_grey, image.mode.startswith("I"), image.has_transparency_data
        if image.format == "TIFF" and getattr(image, "is_animated", False):
            image.seek(1)
            if image.size == size:  # a smaller page is a thumbnail
                raise ValueError(f"{path} is a stack of images; save each page, or give a Dataset")
        return facts


def _decoded(path: Path) -> Image.Image:
    with _opened(path) as image:
        return ImageOps.exif_transpose(image)


def _on_a_background(image: Image.Image) -> Image.Image:
    """Show an image on white, as a viewer does, or on black if it would vanish on white."""
    image = image.convert("RGBA")
    on_white, on_black = (
        Image.alpha_composite(Image.new("RGBA", image.size, colour), image)
        for colour in ("white", "black")
    )
    vanishes = np.asarray(on_white).min() > 223 and np.asarray(image)[..., 3].any()
    return on_black if vanishes else on_white
