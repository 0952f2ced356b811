"""From arrays of images to a `Dataset` of 8-bit pixels. Raises ValueError if they are unclear."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fl_lightning.data.examples import Dataset, Examples
from fl_lightning.data.partitions import check_classes
from fl_lightning.tasks.detection import LabelSurvey
from fl_lightning.tasks.spec import TaskSpec

log = logging.getLogger(__name__)

FULL_WINDOW = (0, 65536)
_OUTLIERS = 0.05
"""The percent of 16-bit pixels at each end that may be clipped, such as a sensor's hot ones."""
_ROUNDING = 0.05
"""The most that rounding to 8 bits may add to a channel, relative to its deviation."""

Arrays = Mapping[str, np.ndarray]
"""One for each split: train, test and perhaps validation."""


def from_arrays(
    pixels: Arrays, labels: Arrays, task: str, window: Sequence[int], scaled_by: str = "train"
) -> Dataset:
    """Accept any common layout of images and any common form of labels."""
    images = {split: _channels_last(x, f"x_{split}") for split, x in pixels.items()}
    sample, span = images[scaled_by], FULL_WINDOW
    if sample.dtype in (np.uint16, np.int16) and (window or sample.max() > 255 or sample.min() < 0):
        span = choose_window(sample.flat[:: sample.size // 2**22 + 1], window)
        images = {s: np.stack([to_8_bits(image, span) for image in x]) for s, x in images.items()}
    images = _as_uint8(images)
    if spec := _other_task(labels, task):
        kind = {"regression": np.float64, "multilabel": np.float32}.get(spec.name, np.int16)
        labels = {split: y.astype(kind) for split, y in labels.items()}
        return assemble(
            images, labels, spec.classes, span, name=spec.name, label_shape=spec.label_shape
        )
    flat = {split: _flat(y, f"y_{split}") for split, y in labels.items()}
    return assemble(images, *number_classes(flat), span)


def _other_task(labels: Arrays, asked: str) -> TaskSpec | None:
    """Return None if each image has one class, by name, by any number or one-hot."""
    are_numbers = all(y.dtype.kind in "buif" and y.size for y in labels.values())
    if asked == "classification" or not are_numbers:
        return None
    survey = LabelSurvey()
    for y in labels.values():
        survey.add(torch.from_numpy(y.astype(np.float64 if y.dtype.kind == "f" else np.int64)))
    is_row = labels["train"].ndim == 2 and len(labels["train"]) == 1
    if asked == "auto" and survey.is_whole and (not survey.shape or survey.is_one_hot or is_row):
        return None
    return survey.described(TaskSpec.of_tensors(None, ()), survey.task_name(asked), [])


def assemble(
    images: Arrays,
    labels: Arrays,
    classes: Sequence[str],
    window: tuple[int, int] = FULL_WINDOW,
    **labelling: Any,
) -> Dataset:
    """Check and wrap channels-last uint8 images. `labelling` has fields of their `TaskSpec`."""
    splits, shape = {}, images["train"].shape[1:]
    for split, x in images.items():
        if len(x) != len(labels[split]) or not len(x):
            raise ValueError(f"the {split} set has {len(x)} images and {len(labels[split])} labels")
        if x.shape[1:] != shape:
            raise ValueError(f"training images have shape {shape}, {split} images {x.shape[1:]}")
        splits[split] = Examples.from_numpy(np.ascontiguousarray(x), labels[split])
    labelling |= {} if window == FULL_WINDOW else {"window": window}
    dataset = Dataset(splits["train"], splits["test"], tuple(classes), labelling=labelling)
    return replace(dataset, validation=splits.get("validation"))


def choose_window(sample: np.ndarray, given: Sequence[int]) -> tuple[int, int]:
    """Return the 16-bit values that become 0 and 256: those given, or else by the sample."""
    if given:
        return given[0], given[1]
    low, high = map(int, np.percentile(sample, [_OUTLIERS, 100 - _OUTLIERS], method="nearest"))
    if low >= 0 and high < FULL_WINDOW[1] and high - low > FULL_WINDOW[1] // 2:
        return FULL_WINDOW
    log.info("pixels from %d to %d become black to white; data.window changes that", low, high)
    return low, high + 1


def to_8_bits(pixels: np.ndarray, window: tuple[int, int]) -> np.ndarray:
    low, high = window
    return ((pixels.astype(np.int64) - low) * 256 // (high - low)).clip(0, 255).astype(np.uint8)


def _channels_last(images: np.ndarray, name: str) -> np.ndarray:
    if images.dtype.kind not in "buif" or not images.size:
        raise ValueError(f"{name} holds no pixels: it is {images.dtype} of shape {images.shape}")
    if images.ndim == 3:
        return images[..., None]
    if images.ndim != 4:
        raise ValueError(
            f"{name} has shape {images.shape}; reshape it to (count, height, width[, channels])"
        )
    first, middle, last = images.shape[1:]
    if (first <= 4) != (last <= 4):
        is_first = first <= 4
    elif (first == middle) != (middle == last):  # many bands, and square images
        is_first = middle == last
    else:
        raise ValueError(
            f"{name} has shape {images.shape}, which could be channels-first or channels-last"
        )
    return images.transpose(0, 2, 3, 1) if is_first else images


def _as_uint8(splits: Arrays) -> dict[str, np.ndarray]:
    tops, train = {}, splits["train"]
    for split, images in splits.items():
        low, high = float(images.min()), float(images.max())
        if not (low >= 0 and high <= 255):
            raise ValueError(
                f"x_{split} runs from {low:g} to {high:g}; pixels must run from 0 to 255 or from 0 "
                "to 1, not standardised"
            )
        if images.dtype.kind == "f" and 1.001 < high < 16 and not high.is_integer():
            raise ValueError(f"x_{split} runs up to {high:g}; clip it to 1, or scale it to 255")
        top = tops[split] = 1 if high <= 1.001 and images.dtype.kind in "bf" else 255
        if top != tops["train"] and images.dtype == train.dtype:
            raise ValueError(
                f"x_train runs from 0 to {tops['train']}, but x_{split} from 0 to {top}"
            )
    sample = train[:: train.size // 2**20 + 1].reshape(-1, train.shape[-1]).astype(np.float64)
    levels = sample * 255 / tops["train"]
    is_lost = (levels - np.rint(levels)).std(0) > _ROUNDING * levels.std(0) + 1e-9
    if is_lost.any():
        channel = sample[:, is_lost.argmax()]
        raise ValueError(
            f"a channel of x_train runs from {channel.min():g} to {channel.max():g}, and 8 bits "
            "would lose its detail; stretch it to run from 0 to 1, or give a Dataset of floats"
        )
    return {split: _rounded(images, 255 // tops[split]) for split, images in splits.items()}


def _rounded(images: np.ndarray, scale: int) -> np.ndarray:
    if images.dtype == np.uint8:
        return images
    pixels, rows = np.empty(images.shape, np.uint8), max(1, 2**20 // images[0].size)
    for start in range(0, len(images), rows):  # in pieces, so that no float copy of it all is made
        pixels[start : start + rows] = np.rint(images[start : start + rows].astype("f4") * scale)
    return pixels


def _flat(labels: np.ndarray, name: str) -> np.ndarray:
    """Return one whole number or one string an example."""
    if labels.ndim == 2 and 1 in labels.shape:
        labels = labels.reshape(-1)
    elif labels.ndim == 2:
        if labels.dtype.kind not in "buif" or not (
            np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()
        ):
            raise ValueError(f"{name} has {labels.shape[1]} columns but is not one-hot")
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise ValueError(f"{name} has shape {labels.shape}; it needs one label an example")
    if labels.dtype.kind in "SU":
        return np.char.strip(np.char.decode(labels) if labels.dtype.kind == "S" else labels)
    if labels.dtype.kind not in "buif" or not (np.isfinite(labels) & (labels // 1 == labels)).all():
        raise ValueError(f"{name} holds values that are neither whole numbers nor text")
    return labels.astype(np.int64)


def number_classes(labels: Arrays) -> tuple[dict[str, np.ndarray], list[str]]:
    """Number the labels of all splits from 0, in sorted order; numerals sort as numbers."""
    names, places = np.unique(np.concatenate(list(labels.values())), return_inverse=True)
    if all(str(name).removeprefix("-").isdecimal() for name in names):
        order = np.argsort([int(name) for name in names], kind="stable")
        names, places = names[order], np.argsort(order)[places]
    classes, ends = list(map(str, names)), np.cumsum([len(y) for y in labels.values()])
    numbers = dict(zip(labels, np.split(places.astype(np.int64), ends[:-1]), strict=True))
    check_classes(classes, numbers["train"], places[ends[0] :])
    return numbers, classes
