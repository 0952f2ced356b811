from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import fl_lightning
from fl_lightning.data import custom
from fl_lightning.data.batches import Batches
from fl_lightning.training.loop import Training
from tests.jobs import command, finish, outcome, small_job, small_training
from tests.own import things

ALL = {"data.train_size": "all", "data.test_size": "all"}


def test_data_that_comes_split_stays_with_its_clients():
    train, test = things.clouds()
    shares = [Subset(train, range(10)), Subset(train, range(10, 40)), Subset(train, [99])]
    for given in (shares, dict(zip("abc", shares, strict=True))):
        federation = small_job(ALL | {"data.name": {"train": given, "test": test}}).federation
        assert federation.sizes == [10, 30, 1]
        held = {tuple(row.tolist()) for row in federation.share(1).inputs}
        assert held == {tuple(row.tolist()) for row in train.tensors[0][10:40]}


def test_a_lone_dataset_gives_a_fifth_for_testing():
    federation = small_job(ALL | {"data.name": things.points()}).federation
    sets = [
        {row.sum().item() for row in e.inputs}
        for e in (federation.train, federation.held_out["test"])
    ]
    assert (len(sets[0]), len(sets[1]), len(sets[0] | sets[1])) == (192, 48, 240)


class Streamed(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return iter(self.dataset)


@pytest.mark.parametrize(
    "form",
    [
        lambda data: [(x.double().numpy(), np.int32(y)) for x, y in data],
        lambda data: [(x.tolist(), torch.tensor([float(y)])) for x, y in data],
        lambda data: [{"features": x, "target": int(y), "id": "text"} for x, y in data],
        Streamed,
    ],
    ids=["numpy", "lists", "dicts", "iterable"],
)
def test_any_form_of_the_same_examples_gives_the_same_run(own_run, form):
    assert outcome(own_run(data=tuple(map(form, things.clouds()))).folder) == outcome(
        own_run().folder
    )


def test_data_too_large_to_hold_gives_the_same_run(own_run, monkeypatch):
    job = {"method.name": "dadaquant", "data.partition": "dirichlet", "data.validation": 0.1}
    held = own_run(job)
    monkeypatch.setattr(custom, "STACKED_BYTES", 0)
    read = own_run(job)
    assert outcome(read.folder) == outcome(held.folder)
    assert read.summary["data_fingerprint"] != held.summary["data_fingerprint"]


def test_several_inputs_go_to_the_model_by_name_or_in_order(own_run):
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x * mask)

    mask, model = torch.ones(8), Masked(8, 3)
    named = [[{"mask": mask, "x": x, "labels": y} for x, y in data] for data in things.clouds()]
    ordered = [[(x, mask, y) for x, y in data] for data in things.clouds()]
    first, second = (own_run(model=model, data=tuple(data)) for data in (named, ordered))
    assert outcome(first.folder) == outcome(second.folder)
    assert first.accuracy > 0.8


def test_our_models_take_a_dataset_of_pil_images(own_run):
    shades = [(Image.new("RGB", (6, 4), (200 * (n % 2), n, 9)), n % 2) for n in range(60)]
    result = own_run({"train.batch_size": 4}, model="cnn", data=(shades, shades))
    assert (result.summary["task"]["shape"], result.accuracy) == ([3, 4, 6], 1)


@pytest.mark.slow
def test_random_transforms_are_drawn_anew_by_the_seed_on_any_engine():
    path = things.__file__
    job = {"data.name": f"{path}:jittered", "model.name": f"{path}:mlp", "method.name": "thrift"}
    training = small_training(job | {"train.batch_size": 100})
    shard = training.engine._worker._nodes[0].shard
    sums = [Batches(shard, round_)[0]["x"].sum().item() for round_ in (1, 1, 2)]
    assert sums[0] == sums[1] != pytest.approx(sums[2], abs=1e-2)
    with closing(
        small_training(job | {"engine.name": "ray", "engine.workers": 2}).engine
    ) as engine:
        assert finish(Training(engine)) == finish(small_training(job))
        codec = job | {"method.name": f"{path.split('tests/')[0]}examples/new_codec.py:Ternary"}
        engine.take(small_job(codec))
        assert finish(Training(engine)) == finish(small_training(codec))


@pytest.mark.slow
def test_a_run_of_import_paths_is_evaluated_from_the_command_line(own_run):
    path = things.__file__
    result = own_run(model=f"{path}:token_layers", data=f"{path}:sentences")
    printed = command("evaluate", result.folder).stdout.split()
    assert printed[:2] == ["accuracy", f"{result.accuracy:.2%}"]
    assert printed[-2:] == ["lipschitz", "-"]


X = torch.zeros(6, 8)


@pytest.mark.parametrize(
    ("data", "more", "message"),
    [
        (
            ([things.points()] * 2, things.points()),
            {},
            "data.clients = 3: the data is split among 2",
        ),
        (
            ([things.points(), things.points(), things.points(0)], things.points()),
            {},
            "client 2 has no",
        ),
        (
            ([things.points()] * 3, things.points()),
            {"data.partition": "dirichlet"},
            "already split",
        ),
        (things.clouds, {"data.augment": True}, "must do its own augmenting"),
        ((DataLoader(things.points()),) * 2, {}, r"DataLoader's \.dataset"),
        ((X, X[:, 0]), {}, "TensorDataset"),
        (TensorDataset(X), {}, r"must be \(input, label\)"),
        (TensorDataset(X, X[:, 0] - 1), {}, "number the classes from 0"),
        (([(X[0], "cat")] * 3,) * 2, {}, "no labels that are numbers"),
        (([{"x": X[0], "class": 1}] * 3,) * 2, {}, "the key label or data.target"),
        (([(X[0], 0), (X[0, :5], 1)],) * 2, {}, r"example 1 has inputs of shape \[\(5,\)\]"),
        ((things.points(), TensorDataset(X[:, :5], X[:, 0])), {}, r"test inputs \[\(5,\)\]"),
        ((things.points(), things.points(0)), {}, "the test set is empty"),
        (lambda: None, {}, r"must be \(train, test\)"),
        (lambda root: root.read_text(), {}, r"FileNotFoundError.*test_data.py, line"),
    ],
)
def test_unusable_data_is_refused_with_the_cause(own_run, data, more, message):
    with pytest.raises(fl_lightning.InputError, match=message):
        own_run(more, data=data)


def test_datasets_that_name_different_classes_are_matched_by_name():
    def named(*classes):
        dataset = TensorDataset(X[: len(classes)], torch.arange(len(classes)))
        dataset.classes = classes
        return dataset

    shares = [named("cat", "dog"), Subset(named("dog", "fox"), [0, 1, 1]), named("fox")]
    federation = small_job(ALL | {"data.name": (shares, named("cat", "fox"))}).federation
    assert federation.task.classes == ("cat", "dog", "fox")
    assert [federation.class_counts(k).tolist() for k in range(3)] == [
        [1, 1, 0],
        [0, 1, 2],
        [0, 0, 1],
    ]
    assert federation.held_out["test"].labels.tolist() == [0, 2]


def test_a_dataset_with_a_generator_of_its_own_keeps_augmenting():
    class Noisy(TensorDataset):
        def __getitem__(self, row):
            return np.random.default_rng().random(8), row % 3

    first, second = (small_job(ALL | {"data.name": Noisy(X)}).federation for _ in range(2))
    assert isinstance(first.train.inputs, custom.LazyDataset)
    assert first.fingerprint() == second.fingerprint()
