"""What a run measures is what the mod sends."""

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.nn.functional import cross_entropy

import fl_lightning
from tests.flower.compression.apps import InProcess, reply_with
from tests.own.things import points

NODES, ROUNDS, HEADERS = 4, 6, 100
PARTS, TEST = [points(64, seed=k) for k in range(NODES)], points(1000, seed=9)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 3))


def through_the_mod(both):
    app, model = ClientApp(mods=[fl_lightning.CompressionMod(**both)]), network()
    first = ArrayRecord(model.state_dict())

    @app.train()
    def train(message, context):
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        x, y = PARTS[context.node_id % NODES].tensors
        sgd = torch.optim.SGD(model.parameters(), 0.1)
        sgd.zero_grad(), cross_entropy(model(x), y).backward(), sgd.step()
        return reply_with(model.state_dict(), message)

    strategy = fl_lightning.CompressedStrategy(FedAvg(fraction_evaluate=0), **both)
    end = strategy.start(InProcess(app, NODES), first, ROUNDS).arrays
    model.load_state_dict(end.to_torch_state_dict())
    x, y = TEST.tensors
    return strategy.traffic, (model(x).argmax(1) == y).float().mean().item()


@pytest.mark.parametrize(
    "both",
    [
        {"codec": "topk", "fraction": 0.1},
        {"codec": "fedpaq", "bits": 4},
        {"codec": "eden", "bits": 2},
        {"codec": "round", "step": 1},
        {"codec": "thrift", "bits": 1.0},
    ],
    ids=lambda both: both["codec"],
)
def test_the_same_job_sends_the_same_bytes_and_learns_as_much(both):
    job = {f"{way}.{key}": value for way in ("uplink", "downlink") for key, value in both.items()}
    job |= {"method.name": "fedavg", "uplink.feedback": "ef", "engine.name": "local"}
    job |= {"data.clients": NODES, "train.rounds": ROUNDS, "train.batch_size": 64}
    job |= {"train.lr": 0.1, "train.local_epochs": 1}
    run = fl_lightning.run("digits", job, model=network(), data=(PARTS, TEST))
    traffic, accuracy = through_the_mod(both)
    headers = HEADERS * NODES * ROUNDS
    assert traffic.uplink_bytes == pytest.approx(run.uplink_bytes, abs=headers)
    # The mod's first model is exact. Under Thrift, a run's has six bits a value.
    first = NODES * 4 * run.summary["parameters"]
    later = run.downlink_bytes - run.metrics[0]["downlink_bytes"]
    assert traffic.downlink_bytes - first == pytest.approx(later, abs=headers)
    assert run.uplink_bytes > 5 * headers
    assert accuracy == pytest.approx(run.accuracy, abs=0.03)
