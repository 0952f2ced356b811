import numpy as np
import pytest

from fl_lightning.data import partitions

LABELS = np.arange(5000) % 10


def rng():
    return np.random.default_rng(0)


def class_shares(shares):
    return np.array([np.bincount(LABELS[rows], minlength=10) / len(rows) for rows in shares])


def test_iid_deals_everything_evenly():
    shares = partitions.iid(LABELS, 7, rng())
    assert sorted(np.concatenate(shares)) == list(range(5000))
    assert {len(rows) for rows in shares} == {714, 715}


@pytest.mark.parametrize("partition", [partitions.dirichlet, partitions.dirichlet_equal])
@pytest.mark.parametrize("alpha", [0.001, 0.1, 1000])
@pytest.mark.parametrize("clients", [1, 10, 1000, 5000])
def test_no_example_twice_and_no_client_empty(partition, alpha, clients):
    shares = partition(LABELS, clients, alpha, rng())
    assert sorted(np.concatenate(shares)) == list(range(5000))
    assert len(shares) == clients
    assert min(map(len, shares)) >= 1


def test_dirichlet_shares_of_a_class_have_the_textbook_variance():
    labels = np.arange(200_000) % 200
    shares = partitions.dirichlet(labels, 10, 0.5, rng())
    of_class = np.array([np.bincount(labels[rows], minlength=200) / 1000 for rows in shares])
    assert of_class.var() == pytest.approx(0.1 * 0.9 / (10 * 0.5 + 1), rel=0.1)


@pytest.mark.parametrize(("alpha", "low", "high"), [(0.05, 1, 2.5), (0.3, 3, 5.5), (1000, 9.5, 10)])
def test_equal_clients_hold_as_many_classes_as_the_paper_says(alpha, low, high):
    shares = partitions.dirichlet_equal(LABELS, 20, alpha, rng())
    assert {len(rows) for rows in shares} == {250}
    assert low <= (class_shares(shares) > 0.05).sum(axis=1).mean() <= high
