"""FedAvg as a usual Flower app with Lightning. Its data is cached, and the server tests."""

from functools import cache

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from PIL import Image
from plain import CLIENTS, DEVICE, TRAIN, examples, network
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import Compose, Normalize, ToTensor

server, client = ServerApp(), ClientApp()


class Images(Dataset):
    def __init__(self, client: int | None) -> None:
        pixels, self.labels = examples(client)
        self.images = [Image.fromarray(image) for image in pixels]
        self.transform = Compose([ToTensor(), Normalize([0.5] * 3, [0.5] * 3)])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(self.images[index]), self.labels[index]


@cache
def loader(client: int | None) -> DataLoader:
    size = 128 if client is None else TRAIN["batch_size"]
    return DataLoader(Images(client), size, shuffle=client is not None)


class Classifier(pl.LightningModule):
    def __init__(self, arrays: ArrayRecord | None = None) -> None:
        super().__init__()
        self.network = network()
        if arrays:
            self.load_state_dict(arrays.to_torch_state_dict())

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = F.cross_entropy(self.network(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def test_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("loss", F.cross_entropy(self.network(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), TRAIN["lr"])


def trainer() -> pl.Trainer:
    """It writes no logs and no checkpoints, since no other contestant does for each client."""
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "logger": False}
    return pl.Trainer(accelerator=DEVICE, devices=1, max_epochs=1, **quiet)


@client.train()
def train(message: Message, context: Context) -> Message:
    model, data = Classifier(message.content["arrays"]), loader(context.node_config["partition-id"])
    trainer().fit(model, data)
    metrics = MetricRecord({"num-examples": len(data.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


def test(round_: int, arrays: ArrayRecord) -> MetricRecord | None:
    if not round_:
        return None
    (scores,) = trainer().test(Classifier(arrays), loader(None), verbose=False)
    print("round", round_, flush=True)
    return MetricRecord(scores)


class StrictFedAvg(FedAvg):
    """A round in which clients fail would be quick."""

    def aggregate_train(self, server_round: int, replies: list[Message]) -> tuple:
        assert sum(reply.has_content() for reply in replies) == CLIENTS
        return super().aggregate_train(server_round, replies)


@server.main()
def main(grid: Grid, context: Context) -> None:
    strategy = StrictFedAvg(fraction_evaluate=0, min_train_nodes=CLIENTS)
    strategy.start(grid, ArrayRecord(Classifier().state_dict()), TRAIN["rounds"], evaluate_fn=test)
