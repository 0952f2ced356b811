"""From arrays as people save them to a `Dataset`. Raises ValueError where they are ambiguous."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from fl_lightning.data.examples import Dataset, Examples
from fl_lightning.data.windows import FULL, choose_window, labelling_of, to_8_bits
from fl_lightning.tasks.detection import LabelSurvey
from fl_lightning.tasks.spec import TaskSpec

log = logging.getLogger(__name__)

Split = tuple[np.ndarray, np.ndarray]


def as_dataset(
    train: Split, test: Split, task: str = "auto", window: Sequence[int] = ()
) -> Dataset:
    """Accept any common layout of images and any common form of labels."""
    images = [_channels_last(train[0], "x_train"), _channels_last(test[0], "x_test")]
    span = FULL
    if images[0].dtype in (np.uint16, np.int16) and (
        window or images[0].max() > 255 or images[0].min() < 0
    ):
        span = choose_window(images[0].flat[:: images[0].size // 2**22 + 1], window)
        images = [np.stack([to_8_bits(image, span) for image in split]) for split in images]
    images = _as_uint8(images)
    if other := _with_other_task(images, [train[1], test[1]], task):
        return replace(other, labelling={**other.labelling, **labelling_of(span)})
    labels, classes = number_classes(_flat(train[1], "y_train"), _flat(test[1], "y_test"))
    dataset = assemble((images[0], labels[0]), (images[1], labels[1]), classes)
    return replace(dataset, labelling=labelling_of(span))


def _with_other_task(
    images: list[np.ndarray], labels: list[np.ndarray], asked: str
) -> Dataset | None:
    """Return None if each image has one class, by name, by any number or one-hot."""
    if asked == "classification" or any(y.dtype.kind not in "buif" or not y.size for y in labels):
        return None
    survey = LabelSurvey()
    for y in labels:
        survey.add(torch.from_numpy(y.astype(np.float64 if y.dtype.kind == "f" else np.int64)))
    is_row = labels[0].ndim == 2 and len(labels[0]) == 1
    if asked == "auto" and survey.is_whole and (not survey.shape or survey.is_one_hot or is_row):
        return None
    name = survey.task_name(asked)
    spec = survey.described(TaskSpec.of_tensors(None, ()), name, [])
    blank = [(x, np.zeros(len(y), np.int64)) for x, y in zip(images, labels, strict=True)]
    dataset = assemble(blank[0], blank[1], spec.classes)
    kind = {"regression": np.float64, "multilabel": np.float32}.get(name, np.int16)
    train, test = (
        Examples(split.inputs, torch.from_numpy(y.astype(kind)))
        for split, y in zip((dataset.train, dataset.test), labels, strict=True)
    )
    labelling = {"name": name, "label_shape": spec.label_shape}
    return replace(dataset, train=train, test=test, labelling=labelling)


def assemble(train: Split, test: Split, classes: Sequence[str]) -> Dataset:
    """Check and wrap channels-last uint8 images and class numbers."""
    splits = []
    for name, (images, labels) in {"training": train, "test": test}.items():
        if len(images) != len(labels) or not len(images):
            raise ValueError(f"the {name} set has {len(images)} images and {len(labels)} labels")
        if labels.min() < 0 or labels.max() >= len(classes):
            raise ValueError(f"the {name} set has labels outside 0 to {len(classes) - 1}")
        splits.append(Examples.from_numpy(np.ascontiguousarray(images), labels.astype(np.int64)))
    if train[0].shape[1:] != test[0].shape[1:]:
        raise ValueError(
            f"training images have shape {train[0].shape[1:]}, test images {test[0].shape[1:]}"
        )
    return Dataset(splits[0], splits[1], tuple(classes))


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


def _as_uint8(splits: list[np.ndarray]) -> list[np.ndarray]:
    tops = []
    for name, images in zip(("x_train", "x_test"), splits, strict=True):
        low, high = float(images.min()), float(images.max())
        if not (low >= 0 and high <= 255):
            raise ValueError(
                f"{name} runs from {low:g} to {high:g}; pixels must run from 0 to 255 or from 0 "
                "to 1, not standardised"
            )
        if images.dtype.kind == "f" and 1.001 < high < 16 and not high.is_integer():
            raise ValueError(f"{name} runs up to {high:g}; clip it to 1, or scale it to 255")
        tops.append(1 if high <= 1.001 and images.dtype.kind in "bf" else 255)
    if tops[0] != tops[1] and splits[0].dtype == splits[1].dtype:
        raise ValueError(f"x_train runs from 0 to {tops[0]}, but x_test from 0 to {tops[1]}")
    return [_rounded(images, 255 // top) for images, top in zip(splits, tops, strict=True)]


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


def number_classes(train: np.ndarray, test: np.ndarray) -> tuple[list[np.ndarray], list[str]]:
    """Number the labels of both splits from 0, in sorted order; numerals sort as numbers."""
    found, inverses = zip(*(np.unique(y, return_inverse=True) for y in (train, test)), strict=True)
    in_train, in_test = ([str(label) for label in labels] for labels in found)
    names = {*in_train, *in_test}
    numerals = all(name.removeprefix("-").isdecimal() for name in names)
    classes = sorted(names, key=lambda name: (int(name) if numerals else 0, name))
    unlearned, untested = sorted(names - {*in_train}), sorted(names - {*in_test})
    if unlearned and untested:
        raise ValueError(
            f"the splits name their classes differently: only the training set has "
            f"{untested[:5]}, only the test set {unlearned[:5]}"
        )
    if unlearned:
        log.warning("the test set has classes with no training example: %s", unlearned[:5])
    number = {name: index for index, name in enumerate(classes)}
    labels = [
        np.array([number[name] for name in present], np.int64)[inverse]
        for present, inverse in zip((in_train, in_test), inverses, strict=True)
    ]
    return labels, classes
