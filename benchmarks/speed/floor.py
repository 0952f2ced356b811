"""The floor: a job's training steps and test pass in a bare loop, with no messages.

It has our models, memory format, optimizer and allocator setting. Whole-model clients are shared
out over as many processes as we have workers. A split job runs in one.
"""

import itertools
import multiprocessing
import sys
from collections.abc import Iterator
from multiprocessing.synchronize import Barrier

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_lightning.data.batches import Normalise
from fl_lightning.data.federation import load_federation
from fl_lightning.engines.base import test_batch_size
from fl_lightning.machine import keep_freed_memory
from fl_lightning.models.build import build_model, place
from fl_lightning.models.devices import own_device
from fl_lightning.models.optimizer import Sgd
from fl_lightning.models.split import halves, narrowed
from fl_lightning.models.tensors import bit_trained
from fl_lightning.plugins.loading import import_object
from fl_lightning.settings.config import Config
from fl_lightning.settings.reader import read_config
from fl_lightning.wire.bitplanes import CodedTensor
from fl_lightning.wire.messages import Roster


class Bench:
    def __init__(self, config: Config) -> None:
        self.config = config
        torch.set_num_threads(1)
        keep_freed_memory()
        self.device, self.data = own_device(config.engine), load_federation(config)
        self.model = build_model(config, self.data.task)
        place(self.model, self.device, config.model)
        self.normalise = Normalise(self.data.task, self.device)
        self.shares = [self.data.share(k).to(self.device) for k in range(config.data.clients)]
        self.held_out = self.data.held_out["test"].to(self.device)

    def batches(self, client: int) -> Iterator[tuple[Tensor, Tensor]]:
        share, size = self.shares[client], self.config.train.batch_size
        for rows in torch.randperm(len(share), device=self.device).split(size):
            yield self.normalise(share.inputs.index_select(0, rows)), share.labels[rows]

    @torch.no_grad()
    def test(self, part: int = 0, parts: int = 1) -> float:
        size, loss = test_batch_size(self.data.task), 0
        self.model.eval()
        for start in range(part * size, len(self.held_out), parts * size):
            batch = self.held_out[start : start + size]
            loss += F.cross_entropy(self.model(self.normalise(batch.inputs)), batch.labels)
        self.model.train()
        return float(loss)


def virtual_bits(model: nn.Module, device: torch.device) -> list:
    build = import_object("clients.virtual_bits:VirtualBits")
    storage = import_object("clients.virtual_bits:STORAGE")["float32"]
    generator, trained = torch.Generator(device), []
    for weight in map(model.get_parameter, bit_trained(model, "hidden")):
        coded = CodedTensor.quantize(weight.detach(), 4, generator)
        received = import_object("clients.virtual_bits:Received").of(coded, range(3, 4), weight)
        trained.append(build(weight, received, {3: weight.detach().abs()}, storage, generator))
    return trained


def whole_model_rounds(bench: Bench, rank: int = 0, processes: int = 1) -> Iterator[None]:
    """Make one round's training steps for each item that is asked for."""
    model, train = bench.model, bench.config.train
    optimizer = Sgd(model.parameters(), train)
    bits = virtual_bits(model, bench.device) if bench.config.method.name == "fedbif" else []
    while True:
        for client in range(rank, len(bench.shares), processes):
            for images, labels in bench.batches(client):
                F.cross_entropy(model(images), labels).backward()
                for each in bits:
                    each.step(train.lr, train)
                optimizer.step(train.lr)
        yield


def split_rounds(bench: Bench) -> Iterator[None]:
    """Make one round's training steps for each item that is asked for."""
    config, data, clients = bench.config, bench.data, range(len(bench.shares))
    roster = Roster(tuple(clients), tuple(data.sizes))
    server = import_object(config.row.strategy)(config, data.task, bench.model, roster)
    server.counts = {client: data.class_counts(client) for client in clients}
    joined = import_object("strategies.split:JoinedBatch")
    offsets = import_object("strategies.split:calibration_offsets")
    order = sorted(clients, key=server.width_of.__getitem__)
    fronts = [narrowed(halves(bench.model)[0], server.width_of[client]) for client in order]
    optimizers = [Sgd(front.parameters(), config.train) for front in fronts]
    counts = torch.stack([server.counts[client] for client in order]).to(bench.device)
    calibration = offsets(counts, config.method.tau, config.method.count_floor)
    ends = [0, *itertools.accumulate(map(server.width_of.count, server.widths))]
    groups = dict(zip(server.widths, itertools.pairwise(ends), strict=True))
    while True:
        for step in zip(*map(bench.batches, order), strict=True):
            outputs = [front(images) for front, (images, _) in zip(fronts, step, strict=True)]
            size, parts = len(outputs[0]), []
            for width, (first, last) in groups.items():
                part, missing = torch.cat(outputs[first:last]), server.widths[-1] - width
                parts.append(F.pad(part, (0, 0, 0, 0, 0, missing)) if missing else part)
            batch = joined(
                torch.cat(parts).contiguous(memory_format=torch.channels_last),
                torch.cat([labels for _, labels in step]),
                calibration.repeat_interleave(size, 0),
                {
                    width: slice(size * first, size * last)
                    for width, (first, last) in groups.items()
                },
            )
            server.back.step(server.losses(batch).mean(), 1.0)
            for optimizer in optimizers:
                optimizer.step(config.train.lr)
        yield


def whole_model(config: Config, rank: int, barrier: Barrier) -> None:
    bench = Bench(config)
    for round_, _ in enumerate(whole_model_rounds(bench, rank, barrier.parties), 1):
        bench.test(rank, barrier.parties)
        if barrier.wait() == 0:
            print("round", round_, flush=True)


def split(config: Config) -> None:
    bench = Bench(config)
    for round_, _ in enumerate(split_rounds(bench), 1):
        for _ in config.method.widths():
            bench.test()
        print("round", round_, flush=True)


if __name__ == "__main__":
    job = read_config(sys.argv[1])
    if job.method.name == "heterosfl":
        split(job)
    else:
        processes = multiprocessing.get_context("fork")
        barrier = processes.Barrier(job.engine.workers)
        for rank in range(1, barrier.parties):
            processes.Process(target=whole_model, args=(job, rank, barrier)).start()
        whole_model(job, 0, barrier)
