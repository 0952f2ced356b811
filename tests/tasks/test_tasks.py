import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.utils.data import TensorDataset

import fl_lightning
from fl_lightning.settings.methods import METHODS
from tests.jobs import outcome
from tests.tasks.jobs import JOBS, run, settings_of, trained

OPTIONAL = {
    "classification": ["f1", "auroc"],
    "segmentation": ["f1"],
    "language-model": ["accuracy"],
}


def by_scikit_learn(name, output, labels):
    if name == "classes":
        chances, guess = output.double().softmax(1), output.argmax(1)
        return {
            "accuracy": metrics.accuracy_score(labels, guess),
            "f1": metrics.f1_score(labels, guess, average="macro"),
            "auroc": metrics.roc_auc_score(labels, chances, multi_class="ovr"),
            "loss": metrics.log_loss(labels, chances),
        }
    if name in ("one-logit", "multilabel"):
        average = "macro" if name == "multilabel" else "binary"
        return {
            "accuracy": metrics.accuracy_score(labels, output > 0),
            "f1": metrics.f1_score(labels, output > 0, average=average),
            "auroc": metrics.roc_auc_score(labels, output),
            "loss": metrics.log_loss(labels.flatten(), output.double().sigmoid().flatten()),
        }
    if name == "regression":
        return {
            "rmse": metrics.root_mean_squared_error(labels, output),
            "mae": metrics.mean_absolute_error(labels, output),
            "r2": metrics.r2_score(labels, output),
            "loss": metrics.mean_squared_error(labels, output),
        }
    if name == "tokens":
        chances, following = output[:, :-1].flatten(0, 1).double().softmax(1), labels[:, 1:]
        return {
            "perplexity": np.exp(metrics.log_loss(following.flatten(), chances)),
            "accuracy": metrics.accuracy_score(following.flatten(), chances.argmax(1)),
        }
    guess, average = (output.argmax(1), "macro") if name == "masks" else (output > 0, "binary")
    labels, guess = labels[labels != 255], guess[labels != 255]
    return {
        "iou": metrics.jaccard_score(labels, guess, average=average),
        "f1": metrics.f1_score(labels, guess, average=average),
        "accuracy": metrics.accuracy_score(labels, guess),
    }


@pytest.mark.parametrize("name", JOBS)
def test_auto_finds_the_task_and_its_metrics_are_scikit_learns(name):
    task, model, (_, test) = JOBS[name]
    result = run(settings_of(name) | {"task.metrics": OPTIONAL.get(task, ["auto"])})
    assert result.summary["task"].get("name", "classification") == task
    inputs, labels = test.tensors
    expected = by_scikit_learn(name, trained(model, result)(inputs), labels)
    assert {key: result.metrics[-1][key] for key in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_metrics_do_not_depend_on_the_workers():
    job = settings_of("multilabel")
    on_ray = run(job | {"engine.name": "ray", "engine.workers": 2})
    assert outcome(on_ray.folder) == outcome(run(job).folder)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_every_task(method):
    for name in JOBS.keys() - {"classes"}:
        rows = run(settings_of(name) | {"method.name": method, "train.rounds": 4}).metrics
        assert rows[-1]["loss"] < rows[0]["loss"], name


def test_the_best_round_follows_a_score_that_is_better_when_lower():
    job = {"task.score": "mae", "train.rounds": 3, "data.validation": 0.2}
    result = run(settings_of("regression") | job)
    errors = [row["validation_mae"] for row in result.metrics]
    assert errors[2] < errors[1] < errors[0]
    assert (result.summary["best_round"], result.score) == (3, result.metrics[2]["mae"])


def test_each_client_with_a_test_set_gets_its_score_and_the_worst_is_given():
    _, model, (train, test) = JOBS["regression"]
    trains, tests = ([TensorDataset(*s[:40]), TensorDataset(*s[40:])] for s in (train, test))
    result = run(model=model, data=(trains, tests))
    network, row = trained(model, result), result.metrics[-1]
    errors = [metrics.root_mean_squared_error(t.tensors[1], network(t.tensors[0])) for t in tests]
    assert [row["rmse_client_0"], row["rmse_client_1"]] == pytest.approx(errors, rel=1e-5)
    assert row["worst_rmse"] == pytest.approx(max(errors), rel=1e-5)


@pytest.mark.parametrize(
    ("labels", "outputs", "overrides", "cause"),
    [
        (torch.eye(3)[torch.arange(30) % 3], 3, {}, "task.name=classification if"),
        (torch.arange(30) - 5, 3, {}, "task.name=regression"),
        (torch.arange(30) / 7, 1, {"task.name": "classification"}, "labels are fractions"),
        (torch.arange(30) / 7, 2, {}, r"must have shape \(3, 1\)"),
        (torch.arange(30) / 7, 1, {"task.score": "iou"}, "this job has rmse, mae, r2, loss"),
        (torch.arange(30) / 7, 1, {"task.metrics": ["f1"]}, "regression has no f1"),
        (torch.full((30,), torch.nan), 1, {}, "a label is NaN"),
    ],
)
def test_an_unclear_or_unsuitable_task_is_refused(labels, outputs, overrides, cause):
    data = TensorDataset(torch.rand(30, 2), labels)
    with pytest.raises(fl_lightning.InputError, match=cause):
        run(overrides, model=nn.Linear(2, outputs), data=data)


def test_whole_numbers_for_a_model_with_one_output_are_a_regression():
    data = TensorDataset(torch.rand(30, 2), torch.arange(30) % 5)
    assert run(model=nn.Linear(2, 1), data=data).summary["score"] == "rmse"
