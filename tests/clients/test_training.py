import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from fl_lightning.clients.training import StepHook
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import fl_lightning
from tests.jobs import small_training


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, x):
        return self.layer(x)


class Lit(Plain, pl.LightningModule):
    def training_step(self, batch, _):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


@pytest.mark.parametrize("kind", [Plain, Lit])
def test_three_steps_are_sgd_on_the_loss_with_the_term_written_out(kind):
    torch.manual_seed(0)
    model, x, y = kind(), torch.randn(8, 3), torch.arange(8) % 2
    job = {"method.name": "fedavg", "engine.name": "local", "data.clients": 1, "train.rounds": 1}
    job |= {"train.local_epochs": 3, "train.batch_size": 8, "train.lr": 0.5, "train.proximal": 0.8}
    result = fl_lightning.run("digits", job, model=model, data=[TensorDataset(x, y)] * 2)

    received = [p.detach().clone() for p in model.parameters()]
    sgd, losses = torch.optim.SGD(model.parameters(), 0.5), []
    for _ in range(3):
        losses.append(F.cross_entropy(model(x), y))
        distance = sum(
            (p - r).square().sum() for p, r in zip(model.parameters(), received, strict=True)
        )
        sgd.zero_grad(), (losses[-1] + 0.8 / 2 * distance).backward(), sgd.step()
    torch.testing.assert_close(
        load_file(result.folder / "model.safetensors"), dict(model.state_dict())
    )
    assert result.metrics[0]["train_loss"] == pytest.approx(sum(losses).item() / 3)


@pytest.mark.parametrize("kind", [Plain, Lit])
def test_a_hook_decides_each_step_and_no_gradient_outlasts_the_round(kind):
    class Ones(StepHook):
        def before_step(self, parameters):
            for parameter in parameters.values():
                parameter.grad.fill_(1)

        def after_step(self, parameters):
            seen.append(parameters["layer.bias"].tolist())

    data = [TensorDataset(torch.randn(8, 3), torch.arange(8) % 2)] * 2
    job = {"method.name": "fedavg", "data.clients": 1, "train.batch_size": 4, "train.lr": 0.5}
    job |= {"data.train_size": "all", "data.test_size": "all"}
    worker = small_training(job | {"model.name": kind, "data.name": lambda: data}).engine._worker
    client, seen = worker._method, []
    zeros = {name: torch.zeros_like(tensor) for name, tensor in client.tensors.items()}
    client.train(zeros, 1, worker._nodes[0].shard, hooks=[Ones()])
    assert seen == [[-0.5, -0.5], [-1, -1]]
    assert all(parameter.grad is None for parameter in client.model.parameters())
