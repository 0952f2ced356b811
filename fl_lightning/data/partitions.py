"""Splitting data for training and testing, and sharing it among clients.

Each example is used once at most, and no client is left empty.
"""

import logging
from collections.abc import Callable, Collection, Sequence

import numpy as np

from fl_lightning.seeding import Draw

log = logging.getLogger(__name__)

_TEST_SHARE = 5
_VALIDATION_NAMES = ("val", "valid", "validation")
TEST_NAMES = ("test", "testing", *_VALIDATION_NAMES)


def choose_splits(
    names: Collection[str], validates: bool, is_labelled: Callable[[str], bool] = lambda _: True
) -> dict[str, str]:
    """Return which of a user's files, folders or arrays is for `test`, and which for `validation`.

    Where there is no test split with labels, the validation split is tested on.
    """
    chosen: dict[str, str] = {}
    unread = set(names)
    for split, usual in (("test", TEST_NAMES), ("validation", (*_VALIDATION_NAMES, "dev"))):
        for name in usual if validates or split == "test" else ():
            if name in unread and split not in chosen:
                unread.remove(name)
                chosen |= {split: name} if is_labelled(name) else {}
    return chosen


def check_classes(
    classes: Sequence[str], train: np.ndarray, held_out: np.ndarray, tolerated: float = 0.0
) -> None:
    """Raise ValueError if the splits each have classes of their own, as when spelled in two ways.

    A share `tolerated` of the held-out labels may be of classes that training lacks.
    """
    unlearned = [classes[label] for label in np.setdiff1d(held_out, train)[:5]]
    untested = [classes[label] for label in np.setdiff1d(train, held_out)[:5]]
    if unlearned and untested and np.isin(held_out, train, invert=True).mean() > tolerated:
        raise ValueError(
            f"the splits name their classes differently: only the training set has {untested}, "
            f"only the held-out examples {unlearned}"
        )
    if unlearned:
        log.warning("held-out examples of %s count as errors: training has none", unlearned)


def held_out_rows(
    count: int, owners: np.ndarray | None, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Split data that has no test set: return its training rows, and the fifth that is for testing.

    Where the data comes split, each client gives a fifth of its own, and keeps at least one row.
    """
    order = Draw(seed, "test split").for_numpy().permutation(count)
    if owners is None:
        is_held = np.arange(count) < max(1, count // _TEST_SHARE)
    else:
        order = order[np.argsort(owners[order], kind="stable")]
        sizes = np.bincount(owners)
        places = np.arange(count) - np.repeat(sizes.cumsum() - sizes, sizes)
        is_held = places < np.repeat(np.maximum(sizes > 1, sizes // _TEST_SHARE), sizes)
    return np.sort(order[~is_held]), np.sort(order[is_held])


def iid(labels: np.ndarray, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Deal the examples out at random; sizes differ by one at most."""
    return np.array_split(rng.permutation(len(labels)), clients)


def dirichlet(
    labels: np.ndarray, clients: int, alpha: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Split each class among the clients in Dirichlet(α) shares, so that their sizes differ."""
    columns = [
        rng.multinomial(total, _softmax(_log_gammas(alpha, clients, rng)))
        for total in np.bincount(labels)
    ]
    counts = np.stack(columns, axis=1)
    sizes = counts.sum(axis=1)
    # Drawing again until nobody is empty would never end at a small α.
    for empty in np.flatnonzero(sizes == 0):
        donor = sizes.argmax()
        label = counts[donor].argmax()
        counts[[donor, empty], label] += (-1, 1)
        sizes[[donor, empty]] += (-1, 1)
    return _deal(labels, counts, rng)


def dirichlet_equal(
    labels: np.ndarray, clients: int, alpha: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Give all clients one size, each in its own Dirichlet(α) mix of classes (Hsu et al., 2019).

    A client whose class has run out takes the rest from its other classes, in proportion.
    """
    left = np.bincount(labels)
    counts = np.zeros((clients, len(left)), np.int64)
    for row in counts:
        preferences = _log_gammas(alpha, len(left), rng)
        while missing := len(labels) // clients - row.sum():
            mix = _softmax(np.where(left > 0, preferences, -np.inf))
            taken = np.minimum(rng.multinomial(missing, mix), left)
            row += taken
            left -= taken
    return _deal(labels, counts, rng)


def _log_gammas(alpha: float, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return logarithms of Gamma(α) draws; at a small α the draws themselves underflow to zero."""
    return np.log(rng.gamma(alpha + 1, size=count)) - rng.exponential(size=count) / alpha


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def _deal(labels: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return random rows for each client, `counts[client, label]` of each class."""
    owners = np.full(len(labels), len(counts))
    for label, column in enumerate(counts.T):
        rows = rng.permutation(np.flatnonzero(labels == label))[: column.sum()]
        owners[rows] = np.repeat(np.arange(len(counts)), column)
    return np.split(np.argsort(owners, kind="stable"), counts.sum(axis=1).cumsum())[:-1]
