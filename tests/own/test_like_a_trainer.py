"""With one client, a run of a LightningModule is a plain Trainer's fit and test."""

import threading
from typing import ClassVar

import lightning.pytorch as pl
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler

import fl_lightning
from fl_lightning.data.batches import Batches
from tests.jobs import outcome
from tests.own import lightning_modules as modules
from tests.own import things

pytestmark = pytest.mark.filterwarnings("ignore")

TRAIN, TEST = things.points(12), things.points(6, seed=1)
JOB = {"method.name": "fedavg", "engine.name": "local", "engine.device": "cpu", "data.clients": 1}
JOB |= {"train.rounds": 3, "train.local_epochs": 2, "train.evaluate_every": 3}


@pytest.fixture(autouse=True)
def _unshuffled(monkeypatch):
    """Have a client take its examples in their Dataset's order, as a plain DataLoader does."""
    monkeypatch.setattr(
        "fl_lightning.data.federation._subset", lambda _, __, n: torch.arange(n).numpy()
    )
    monkeypatch.setattr("fl_lightning.data.partitions.iid", lambda rows, *_: [rows])

    def rows(self, step):
        first = step % self.steps_an_epoch * self._shard.config.train.batch_size
        return torch.arange(first, first + self.sizes[step]).numpy()

    monkeypatch.setattr(Batches, "rows", rows)


def run(model, more=None, data=(TRAIN, TEST)):
    job = JOB | ({} if isinstance(data, pl.LightningDataModule) else {"train.batch_size": 6})
    return fl_lightning.run("digits", job | (more or {}), model=model, data=data)


def saved(result):
    return load_file(result.folder / "model.safetensors")


def made(kind):
    torch.manual_seed(0)
    return kind()


def plain_trainer():
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    logger = pl.loggers.logger.DummyLogger()
    return pl.Trainer(
        accelerator="cpu", max_epochs=6, num_sanity_val_steps=0, logger=logger, **quiet
    )


def assert_same(result, model, logged):
    torch.testing.assert_close(saved(result), dict(model.state_dict()), atol=1e-6, rtol=1e-5)
    assert {name: result.metrics[-1][name] for name in logged} == pytest.approx(logged, rel=1e-5)


@pytest.mark.parametrize("kind", modules.ORDINARY, ids=lambda kind: kind.__name__)
def test_an_ordinary_module(kind):
    model, trainer = made(kind), plain_trainer()
    trainer.fit(model, DataLoader(TRAIN, 6))
    assert_same(run(made(kind)), model, *trainer.test(model, DataLoader(TEST, 6), verbose=False))


@pytest.mark.parametrize("kind", [modules.BatchesChangedInHooks, modules.Probabilities])
def test_the_tasks_loss_is_of_what_the_module_is_given_and_means(kind):
    row = run(kind).metrics[-1]
    assert row["loss"] == pytest.approx(row["test_loss"], rel=1e-5)


class Data(pl.LightningDataModule):
    offset = 0.5

    def setup(self, stage):
        self.sets = {"fit": (Subset(TRAIN, range(11)), things.points(5, 2)), "test": TEST}[stage]

    def train_dataloader(self):
        return DataLoader(self.sets[0], 4, drop_last=True)

    def val_dataloader(self):
        return DataLoader(self.sets[1], 4)

    def test_dataloader(self):
        return DataLoader(self.sets, 4)

    def on_after_batch_transfer(self, batch, index):
        return batch[0] - self.offset * (1 + self.trainer.training), batch[1]


class AsksItsData(modules.Validated):
    def setup(self, stage):
        if stage == "fit":
            nn.init.constant_(self.head.weight[0], self.trainer.datamodule.offset)


def test_a_datamodule_gives_its_splits_its_batches_and_its_hooks():
    model, trainer = made(AsksItsData), plain_trainer()
    trainer.fit(model, Data())
    assert trainer.current_epoch == 5  # it has stopped early
    result = run(made(AsksItsData), data=Data())
    assert_same(result, model, *trainer.test(model, Data(), verbose=False))
    assert result.metrics[-1]["loss"] == pytest.approx(result.metrics[-1]["test_loss"], rel=1e-5)


class Counting(nn.Linear):
    """A plain module whose output in training grows with its calls."""

    def __init__(self):
        super().__init__(8, 3)
        self.calls = []

    def forward(self, x):
        self.calls += [None] * self.training
        return super().forward(x) * (len(self.calls) / 4 if self.training else 1)


class CountingOnItsClass(modules.Net):
    steps = 0
    seen: ClassVar = []

    def on_after_backward(self):
        type(self).steps += 1
        self.seen.append(None)
        self.head.weight.grad *= (self.steps + len(self.seen)) / 10


def test_class_attributes_last_from_round_to_round_and_are_put_back():
    result = run(made(CountingOnItsClass))
    assert (CountingOnItsClass.steps, CountingOnItsClass.seen) == (0, [])
    model = made(type("Fresh", (CountingOnItsClass,), {"seen": []}))
    plain_trainer().fit(model, DataLoader(TRAIN, 6))
    assert_same(result, model, {})


@pytest.mark.parametrize(
    "kind", [Counting, CountingOnItsClass, modules.Remembers, modules.HookedAtTheStart]
)
def test_two_clients_with_the_same_data_train_as_one_does(kind):
    one, two = (run(made(kind), {"data.clients": n}, ([TRAIN] * n, TEST)) for n in (1, 2))
    torch.testing.assert_close(saved(one), saved(two))


def test_a_plain_modules_state_lasts_from_round_to_round():
    at_once = run(made(Counting), {"train.rounds": 1, "train.local_epochs": 6})
    torch.testing.assert_close(saved(run(made(Counting))), saved(at_once))


@pytest.mark.parametrize("kind", [modules.Remembers, modules.MeanTeacher])
def test_a_modules_state_is_resumed_exactly(kind):
    stopped = run(kind, {"train.rounds": 2}).folder
    fl_lightning.resume(stopped, {"train.rounds": 3}, model=kind, data=(TRAIN, TEST))
    assert outcome(stopped) == outcome(run(kind).folder)


def rates_of(kind, more, data=(TRAIN, TEST)):
    """Return the rate and the epoch of each step that an optimizer takes in a run."""
    steps = []

    class Watched(kind):
        def optimizer(module):
            class Sgd(torch.optim.SGD):
                def step(self, closure):
                    closure()
                    steps.append((self.param_groups[0]["lr"], module.current_epoch))

            return Sgd(module.parameters(), 0.02)

    run(Watched, more, data)
    return steps[-12:]  # those before are a rehearsal


def test_the_schedule_and_the_warm_up_scale_a_one_cycle_rate():
    own = rates_of(modules.OneCycle, {})
    scaled = rates_of(modules.OneCycle, {"train.schedule": "cosine", "train.warmup_steps": 5})
    factors = [0.2, 0.4, 0.6, 0.8, *[0.75] * 4, *[0.25] * 4]
    assert [a[0] / b[0] for a, b in zip(scaled, own, strict=True)] == pytest.approx(factors)


@pytest.mark.parametrize("kind", [modules.OneCycle, modules.Cosine])
def test_a_client_that_sat_rounds_out_is_on_the_runs_schedule(kind):
    sampled = {"data.clients": 3, "train.clients_per_round": 1}
    assert rates_of(kind, sampled, ([TRAIN] * 3, TEST)) == rates_of(kind, {})


def test_a_compiled_module_keeps_its_step_and_its_names():
    compiled = torch.compile(made(modules.Net), backend="eager")
    torch.testing.assert_close(saved(run(compiled)), saved(run(made(modules.Net))))


class Annealed(modules.Net):
    temperature = 1.0

    def forward(self, x):
        return super().forward(x) / self.temperature

    def on_train_epoch_end(self):
        self.temperature *= 0.5


class Locking(modules.Net):
    def on_train_batch_end(self, *_):
        self.lock = threading.Lock()


class Growing(modules.Net):
    def on_train_epoch_end(self):
        self.extra = nn.Linear(2, 2)


class Peeking(modules.Net):
    def on_train_start(self):
        next(iter(self.trainer.train_dataloader))


class Untestable(modules.Net):
    def test_step(self, batch, index):
        return self.metric(batch)


class Weighted(Data):
    def train_dataloader(self):
        return DataLoader(TRAIN, 4, sampler=WeightedRandomSampler([1] * 12, 12))


ONE_ROUND = modules.scheduled(
    "Short", lambda o, _: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, 4), interval="step"
)


@pytest.mark.parametrize(
    ("model", "data", "cause"),
    [
        (Annealed, None, r"training changes self\.temperature, and with that its output"),
        (Locking, None, r"self\.lock becomes a lock"),
        (Growing, None, r"extra\.bias comes or goes"),
        (Untestable, None, "its test_step fails.*metric"),
        (Peeking, None, "reads training batches as it starts"),
        (modules.Validated, None, r"val_loss.*give data\.validation"),
        (
            modules.with_callback("Tuned", pl.callbacks.LearningRateFinder),
            None,
            "LearningRateFinder",
        ),
        (ONE_ROUND, None, "OneCycleLR ends after 4 steps, and the run has 12"),
        (modules.Net, Weighted(), "WeightedRandomSampler"),
        (Counting, Data(), r"Data\.on_after_batch_transfer needs a LightningModule"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_training(model, data, cause, tmp_path):
    with pytest.raises(fl_lightning.InputError, match=cause):
        run(model, data=data or (TRAIN, TEST))
    assert not list(tmp_path.rglob("metrics.csv"))
