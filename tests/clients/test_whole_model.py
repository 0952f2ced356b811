import gc
import signal

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import nn

import fl_lightning
from fl_lightning.data.batches import Batches
from fl_lightning.models.build import build_model
from tests.jobs import finish, outcome, small_run, small_training


def test_one_client_equals_a_bare_pytorch_loop():
    training = small_training(
        {
            "method.name": "fedavg",
            "data.clients": 1,
            "train.local_epochs": 2,
            "train.momentum": 0.9,
            "train.weight_decay": 0.01,
            "train.schedule": "cosine",
        }
    )
    model = build_model(training.config, training.task)
    for round_, lr in enumerate([0.1, 0.075, 0.025], 1):
        sgd = torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=0.01)
        total = 0.0
        for inputs, labels in Batches(training.engine._worker._nodes[0].shard, round_):
            loss = F.cross_entropy(model(inputs), labels)
            sgd.zero_grad(), loss.backward(), sgd.step()
            total += loss.item() * len(labels)
        assert training.run_round()["train_loss"] == pytest.approx(total / 200, rel=1e-4)
    torch.testing.assert_close(
        training.strategy.weights, dict(model.state_dict()), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_kept_optimizer_with_a_warm_up_equals_torchs_own(optimizer, batched):
    job = {"method.name": "fedavg", "data.clients": 1, "engine.batch_clients": batched}
    job |= {"model.name": "mlp", "train.lr": 0.01, "train.warmup_steps": 10}
    with_momentum = {"train.momentum": 0.9, "train.keep_optimizer": True}
    training = small_training(
        job | ({"train.optimizer": "adamw"} if optimizer == "adamw" else with_momentum)
    )
    model = build_model(training.config, training.task)
    torchs = (
        torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)
        if optimizer == "adamw"
        else torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    )
    warm_up = torch.optim.lr_scheduler.LambdaLR(torchs, lambda step: min(1, (step + 1) / 10))
    for round_ in (1, 2, 3):
        for inputs, labels in Batches(training.engine._worker._nodes[0].shard, round_):
            torchs.zero_grad(), F.cross_entropy(model(inputs), labels).backward()
            torchs.step(), warm_up.step()
    finish(training)
    torch.testing.assert_close(training.strategy.weights, dict(model.state_dict()))


@pytest.mark.parametrize(
    ("more", "is_kept"),
    [
        ({"train.optimizer": "adamw", "train.clients_per_round": 2}, True),
        ({"train.optimizer": "adamw", "train.clients_per_round": 1}, False),
        ({"train.optimizer": "adamw", "train.keep_optimizer": False}, False),
        ({"train.momentum": 0.9}, False),
    ],
)
def test_by_default_only_adamw_is_kept_and_only_where_most_clients_take_part(more, is_kept):
    training = small_training({"method.name": "fedavg", "train.rounds": 1} | more)
    finish(training)
    assert bool(list(training.engine.snapshot())) == is_kept


def test_a_kept_optimizer_resumes_exactly():
    job = {"method.name": "fedavg", "train.optimizer": "adamw", "train.warmup_steps": 8}
    stopped = small_run(job | {"train.rounds": 2}).folder
    fl_lightning.resume(stopped, {"train.rounds": 3})
    assert outcome(stopped) == outcome(small_run(job).folder)


def test_both_halves_of_a_split_model_warm_up():
    job = {"data.clients": 1, "train.warmup_steps": 10, "train.rounds": 2, "model.name": "mlp"}
    whole, split = (
        small_run(job | method).metrics[-1]["loss"]
        for method in ({"method.name": "fedavg"}, {"method.name": "sfl", "method.tau": 0})
    )
    assert split == pytest.approx(whole, rel=1e-5)


class Own(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


BOTH = pytest.mark.parametrize("job", [{}, {"model.name": Own}], ids=["Fabric", "Trainer"])


@BOTH
def test_slurms_variables_do_not_confuse_lightning(job, monkeypatch):
    expected = finish(small_training(job))
    slurm = {"NTASKS": 4, "PROCID": 3, "LOCALID": 1, "NODEID": 1, "JOB_NAME": "job", "JOB_ID": 7}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert finish(small_training(job)) == expected


@BOTH
def test_ctrl_c_in_training_stays_a_keyboard_interrupt(job, monkeypatch):
    training = small_training(job)
    monkeypatch.setattr(F, "cross_entropy", lambda *_, **__: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        training.run_round()
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("method", ["fedavg", "fedbif"])
def test_a_finished_client_holds_no_copy_of_the_model_until_the_next_collection(method):
    job = {"method.name": method, "train.momentum": 0.9, "model.widths": [5, 7]}
    training = small_training(job | ({"method.virtual": "redraw"} if method == "fedbif" else {}))

    def copies():
        training.run_round()
        return sum(
            type(item) is torch.Tensor and item.shape == (7, 5, 3, 3) for item in gc.get_objects()
        )

    gc.disable()
    try:
        assert copies() == copies()
    finally:
        gc.enable()
