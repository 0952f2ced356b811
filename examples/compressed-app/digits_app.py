"""An ordinary Flower app, but for the two lines that name fl_lightning.

flower-simulation --app examples/compressed-app --num-supernodes 4
"""

import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits
from torch import nn

import fl_lightning

client = ClientApp(mods=[fl_lightning.CompressionMod()])
server = ServerApp()


def network(message: Message | None = None) -> nn.Module:
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    if message:
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model


def examples(context: Context, *, test: bool) -> tuple[torch.Tensor, torch.Tensor]:
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    node, nodes = context.node_config["partition-id"], context.node_config["num-partitions"]
    rows = torch.arange(node, len(labels), nodes)
    rows = rows[(torch.arange(len(rows)) % 5 == 0) == test]
    return pixels[rows].float() / 16, labels[rows]


@client.train()
def train(message: Message, context: Context) -> Message:
    model, (pixels, labels) = network(message), examples(context, test=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for rows in torch.randperm(len(labels)).split(16):
        optimizer.zero_grad()
        F.cross_entropy(model(pixels[rows]), labels[rows]).backward()
        optimizer.step()
    arrays, metrics = ArrayRecord(model.state_dict()), MetricRecord({"num-examples": len(labels)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    pixels, labels = examples(context, test=True)
    accuracy = (network(message)(pixels).argmax(1) == labels).float().mean().item()
    metrics = MetricRecord({"accuracy": accuracy, "num-examples": len(labels)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    strategy = fl_lightning.CompressedStrategy(FedAvg())
    strategy.start(grid, ArrayRecord(network().state_dict()), context.run_config["rounds"])
