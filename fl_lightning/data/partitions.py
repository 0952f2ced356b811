"""Sharing examples among clients. Each is used once at most, and no client is left empty."""

import numpy as np

from fl_lightning.seeding import Draw

_TEST_SHARE = 5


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
