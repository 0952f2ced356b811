"""A config as a Flower app with the mod: python -m benchmarks.config_through_the_mod reference.

The nodes train as a run's clients do, on the same batches, so compare it with the config's own run.
Flower's FedAvg samples the nodes and averages. The nodes hold the first model.
"""

import argparse
import logging
import random
from collections import defaultdict

import numpy as np
import torch
from fl_lightning.clients.fedavg import FedAvgClient
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from fl_lightning import CompressedStrategy, CompressionMod
from fl_lightning.data.batches import Normalise, Shard, as_batch
from fl_lightning.data.federation import load_federation
from fl_lightning.data.items import predict
from fl_lightning.link.store import Store
from fl_lightning.models.build import build_model
from fl_lightning.models.devices import CPU
from fl_lightning.seeding import Draw
from fl_lightning.settings.reader import parse_overrides, read_config
from fl_lightning.tasks.base import build_task
from tests.flower.compression.apps import InProcess


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--bits", type=float, default=0.45)
    parser.add_argument("--last", type=int, default=5, help="the tested rounds to average")
    arguments = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    config = read_config(arguments.config, parse_overrides(arguments.overrides))
    federation, settings, nodes = load_federation(config), config.train, config.data.clients
    task, test = federation.task, federation.held_out["test"]
    model, normalise = build_model(config, task), Normalise(task, CPU, row_major=False)
    client, memories = FedAvgClient(config, model, CPU), defaultdict(Store)
    first = ArrayRecord(client.tensors)
    app = ClientApp(mods=[CompressionMod(bits=arguments.bits, initial_arrays=lambda: first)])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        node, content = (context.node_id - 10) % nodes, message.content
        shard = Shard(config, task, node, federation.share(node), normalise)
        client.memory = memories[node]
        client.train(
            content["arrays"].to_torch_state_dict(), content["config"]["server-round"], shard
        )
        metrics = MetricRecord({"num-examples": len(shard.examples)})
        records = RecordDict({"arrays": ArrayRecord(client.tensors), "metrics": metrics})
        return Message(records, reply_to=message)

    @torch.no_grad()
    def evaluate(round_: int, arrays: ArrayRecord) -> None:
        if round_ in range(settings.rounds, 0, -settings.evaluate_every)[: arguments.last]:
            client.load(arrays.to_torch_state_dict())
            hits = []
            for start in range(0, len(test), 250):
                batch = as_batch(test[start : start + 250], normalise, Draw(0, "test"))
                scores, targets = predict(model.eval(), batch, build_task(task))
                hits += (scores.argmax(1) == targets).tolist()
            accuracies.append(np.mean(hits))

    random.seed(config.seed)
    share, accuracies = config.clients_per_round / nodes, []
    inner = FedAvg(fraction_train=share, fraction_evaluate=0)
    strategy, grid = (
        CompressedStrategy(inner, bits=arguments.bits),
        InProcess(app, nodes, keeps_messages=False),
    )
    strategy.start(grid, first, settings.rounds, evaluate_fn=evaluate)
    print(f"Accuracy {100 * np.mean(accuracies):.2f}%, saving {strategy.traffic.saving:.1f}×")


if __name__ == "__main__":
    main()
