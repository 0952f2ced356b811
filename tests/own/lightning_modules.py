"""LightningModules as people write them. Each is `Net` with one more of Lightning's features."""

import collections
import copy
import dataclasses
import datetime
import random

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch import callbacks
from torch import nn
from torch.optim import lr_scheduler, swa_utils

ORDINARY = []


def ordinary(cls):
    ORDINARY.append(cls)
    return cls


@ordinary
class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(8, 6), nn.Tanh()), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.body(x))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, index):
        self.log("train_loss", loss := self.loss(batch), on_step=False, on_epoch=True)
        return loss

    def test_step(self, batch, index):
        self.log("test_loss", self.loss(batch))

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), 0.02)

    def configure_optimizers(self):
        return self.optimizer()


def scheduled(name, make, **config):
    def configure_optimizers(self):
        optimizer = self.optimizer()
        scheduler = {"scheduler": make(optimizer, self.trainer), **config}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    return type(name, (Net,), {"configure_optimizers": configure_optimizers})


def with_callback(name, make, base=Net):
    return type(name, (base,), {"configure_callbacks": lambda self: make()})


OneCycle = scheduled(
    "OneCycle",
    lambda o, trainer: lr_scheduler.OneCycleLR(o, 0.05, trainer.estimated_stepping_batches),
    interval="step",
)
Cosine = scheduled("Cosine", lambda o, t: lr_scheduler.CosineAnnealingLR(o, t.max_epochs))
ORDINARY += [
    OneCycle,
    Cosine,
    scheduled(
        "WarmThenDecay",
        lambda o, _: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LambdaLR(o, lambda s: s / 5), lr_scheduler.ExponentialLR(o, 0.8)], [5]
        ),
        interval="step",
    ),
    scheduled("EveryThirdEpoch", lambda o, _: lr_scheduler.StepLR(o, 1, 0.3), frequency=3),
    scheduled(
        "Plateau",
        lambda o, _: lr_scheduler.ReduceLROnPlateau(o, "max", factor=0.5, patience=2),
        monitor="train_loss",
    ),
    with_callback("Monitored", callbacks.LearningRateMonitor, Cosine),
    with_callback("Stopped", lambda: callbacks.EarlyStopping("train_loss", 10, patience=2)),
    with_callback("Accumulating", lambda: callbacks.GradientAccumulationScheduler({3: 2})),
    with_callback("Swa", lambda: callbacks.StochasticWeightAveraging(0.01, 2, 2, device="cpu")),
    with_callback("Ema", lambda: callbacks.WeightAveraging(avg_fn=swa_utils.get_ema_avg_fn(0.7))),
    with_callback("Checkpointed", lambda: callbacks.ModelCheckpoint(monitor="train_loss")),
]


@ordinary
class Momentum(Net):
    def optimizer(self):
        groups = [
            {"params": self.body.parameters(), "lr": 0.01},
            {"params": self.head.parameters()},
        ]
        return torch.optim.SGD(groups, 0.1, momentum=0.9, nesterov=True)


@ordinary
class Lbfgs(Net):
    def optimizer(self):
        return torch.optim.LBFGS(self.parameters(), 0.05, max_iter=2)


@ordinary
class Finetuned(Net):
    def __init__(self):
        super().__init__()
        self.backbone = self.body

    def optimizer(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.02)

    def configure_callbacks(self):
        return callbacks.BackboneFinetuning(3)


@ordinary
class ThawedByHand(Net):
    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 3:
            self.body.requires_grad_(True)


@ordinary
class MeanTeacher(Net):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.body).requires_grad_(False)

    def loss(self, batch):
        return super().loss(batch) + F.mse_loss(self.body(batch[0]), self.teacher(batch[0]))

    def on_train_batch_end(self, *_):
        for old, new in zip(self.teacher.parameters(), self.body.parameters(), strict=True):
            old.data = 0.8 * old.data + 0.2 * new.data


@ordinary
class TwoOptimizers(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch) / (1 + self.global_step))
                optimizer.step()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first = torch.optim.RMSprop(self.body.parameters(), 0.01)
        second = torch.optim.Adagrad(self.head.parameters(), 0.1)
        return [first, second], [lr_scheduler.ExponentialLR(second, 0.7)]


@ordinary
class WarmedInOptimizerStep(Net):
    def optimizer_step(self, epoch, index, optimizer, closure):
        optimizer.step(closure=closure)
        optimizer.param_groups[0]["lr"] = 0.003 * (self.trainer.global_step + 1)


@ordinary
class ClippedAndClamped(Net):
    def configure_gradient_clipping(self, optimizer, **_):
        self.clip_gradients(optimizer, 0.01, "value")

    def on_before_zero_grad(self, optimizer):
        self.head.weight.data.clamp_(-0.3, 0.3)


@ordinary
class SkipsBatches(Net):
    def training_step(self, batch, index):
        return None if self.trainer.fit_loop.total_batch_idx % 3 == 1 else self.loss(batch)


@ordinary
class ScaledInSetup(Net):
    """Its setup would do harm if it ran twice on one module."""

    def __init__(self):
        super().__init__()
        self.lr = 0.001

    def setup(self, stage):
        if stage == "fit":
            self.lr *= self.trainer.estimated_stepping_batches
            self.head.weight.data.mul_(0.5)
            self.body.append(nn.Linear(6, 6))
            nn.init.eye_(self.body[-1].weight), nn.init.zeros_(self.body[-1].bias)

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), self.lr)


@ordinary
class HookedAtTheStart(Net):
    def on_fit_start(self):
        self.class_weights = torch.tensor([1.0, 2, 3], device=self.device)
        self.head.weight.register_hook(lambda gradient: 2 * gradient)
        self.body.register_forward_hook(lambda layer, inputs, output: 0.5 * output)

    def on_train_start(self):
        nn.init.ones_(self.head.bias)
        self.first = self.head.weight.detach().clone()

    def loss(self, batch):
        distance = (self.head.weight - self.first).square().sum()
        return F.cross_entropy(self(batch[0]), batch[1], self.class_weights) + distance

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@ordinary
class BestWeightsAtTheEnd(Net):
    def on_train_epoch_end(self):
        if self.current_epoch == 2:
            self.best = copy.deepcopy(self.state_dict())

    def on_train_end(self):
        self.load_state_dict(self.best)


@ordinary
class BatchesChangedInHooks(Net):
    def on_before_batch_transfer(self, batch, index):
        batch[0] = batch[0] * 2
        return batch

    def on_after_batch_transfer(self, batch, index):
        return batch[0] + (0.5 if self.trainer.training else 0.25), batch[1]


@ordinary
class Metered(Net):
    def __init__(self):
        super().__init__()
        self.seen = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.tested, self.outputs = self.seen.clone(), []

    def training_step(self, batch, index):
        self.seen(self(batch[0]), batch[1])
        self.log("seen", self.seen, on_step=False, on_epoch=True)
        return self.loss(batch) * (1.5 - self.trainer.callback_metrics.get("seen", 0))

    def test_step(self, batch, index):
        self.outputs.append(self.loss(batch))
        self.tested.update(self(batch[0]), batch[1])

    def on_test_epoch_end(self):
        self.log_dict({"test_loss": sum(self.outputs), "test_acc": self.tested.compute()})


@ordinary
class UsesItsLogger(Net):
    def __init__(self, rate=0.02):
        super().__init__()
        self.save_hyperparameters()

    def on_train_epoch_end(self):
        self.logger.log_metrics({"rate": self.hparams.rate}, self.global_step)
        self.hparams.rate *= 0.5
        self.optimizers().param_groups[0]["lr"] = self.hparams.rate


@dataclasses.dataclass
class Tally:
    steps: int = 0


@ordinary
class Remembers(Net):
    """It has state of many kinds, and its loss depends on all of them."""

    def __init__(self):
        super().__init__()
        self.recent, self.history = collections.deque(maxlen=3), collections.defaultdict(list)
        self.generators = np.random.default_rng(0), random.Random(0), torch.Generator()
        self.tally, self.counts, self.later = Tally(), np.zeros(2), None
        self.register_buffer("scratch", torch.zeros(()), persistent=False)
        self.register_buffer("total", torch.zeros(()))

    def training_step(self, batch, index):
        loss, (numpys, pythons, torchs) = self.loss(batch), self.generators
        self.recent.append(loss.detach())
        self.history[index].append((np.float32(loss.item()), Tally(self.tally.steps)))
        self.later = self.later or (
            np.random.RandomState(1),
            collections.Counter(),
            {1},
            self.device,
        )
        self.noted = datetime.datetime(2020, 1, 1), batch[0].shape, loss.dtype, np.array(["a"])
        self.later[1]["steps"] += 1
        self.tally.steps, self.counts[index] = self.tally.steps + 1, self.counts[index] + 1
        self.scratch, self.total = self.scratch + 1, self.total + 1
        draws = numpys.random() + pythons.random() + torch.rand((), generator=torchs)
        counts = self.later[1]["steps"] + self.scratch + self.total + self.counts.sum()
        earlier = sum(value + tally.steps for value, tally in self.history[index])
        return loss * (draws + self.later[0].rand() + sum(self.recent) + (counts + earlier) / 20)


@ordinary
class ClosesOverItself(Net):
    def __init__(self):
        super().__init__()
        self.features = []
        self.body.register_forward_hook(lambda layer, inputs, out: self.features.append(out))
        self.classify = lambda x: self.head(x)

    def forward(self, x):
        self.body(x)
        return self.classify(self.features.pop())


@ordinary
class Normed(Net):
    def __init__(self):
        super().__init__()
        self.body.insert(1, nn.BatchNorm1d(6))
        self.body[0].bias = None
        self.head = nn.utils.parametrizations.weight_norm(self.head)

    def on_train_epoch_end(self):
        if self.current_epoch == 2:
            self.body[1].eval()


@ordinary
class Recurrent(Net):
    def __init__(self):
        super().__init__()
        self.body = nn.GRU(2, 6, batch_first=True)

    def forward(self, x):
        return self.head(self.body(x.view(-1, 4, 2))[0][:, -1])


@ordinary
class Probabilities(Net):
    def forward(self, x):
        return super().forward(x).softmax(1)

    def loss(self, batch):
        return F.nll_loss(self(batch[0]).log(), batch[1])


class Validated(Net):
    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer := self.optimizer(), "max", patience=1)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}

    def configure_callbacks(self):
        return callbacks.EarlyStopping("val_loss", min_delta=10, patience=4)
