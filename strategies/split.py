"""Split federated learning: clients hold the model's front, and the server trains the one back.

This is `sfl`, `sample-reduce`, `split-topk`, `idbl` and `hetbl`, which differ only in what a group
sends, and the base of `heterosfl`.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
from typing import Any, cast

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from torch import Tensor, nn

from fl_lightning.codecs.backend import TORCH
from fl_lightning.codecs.payload import Payload, decode_plain, encode_count, part
from fl_lightning.codecs.quantizers import at_width
from fl_lightning.data.batches import row_major
from fl_lightning.errors import RunError
from fl_lightning.link.meter import Traffic, coding
from fl_lightning.models.build import place
from fl_lightning.models.custom import in_training
from fl_lightning.models.devices import at_precision, own_device
from fl_lightning.models.optimizer import build_optimizer, clip_gradients
from fl_lightning.models.split import (
    PER_FILTER,
    as_input,
    halves,
    output_shape,
    output_width,
    with_own_norms,
)
from fl_lightning.models.tensors import Tensors, assign, copy_of, tensors_of, trained_names
from fl_lightning.models.transfers import to_device, to_host
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.settings.split import SplitSettings
from fl_lightning.tasks.base import build_task
from fl_lightning.tasks.spec import TaskSpec
from fl_lightning.wire.links import Links
from fl_lightning.wire.messages import Roster, reading
from fl_lightning.wire.split import CutFormat, Fronts, SentBatch, label_bytes

from .averaging import WeightedMean
from .base import FederatedStrategy, Metrics, Replies


def calibration_offsets(counts: Tensor, tau: float, floor: float) -> Tensor:
    """Return τ · n_c^(−¼) for a client's class counts (Zhang et al., 2022)."""
    return tau * counts.float().clamp(min=floor) ** -0.25


def calibrated(scores: Tensor, offsets: Tensor) -> Tensor:
    """Only a task with classes has offsets."""
    return scores - offsets if offsets.numel() else scores


class Back:
    """The server's half of the model, and its optimizer.

    All widths share its weights, but each has its own BatchNorms, as in slimmable networks.
    """

    def __init__(self, config: Config, layers: nn.Sequential, widths: Sequence[int]) -> None:
        self._settings, self.device = config.train, own_device(config.engine)
        place(layers, self.device, config.model)
        self._row_major = config.model.is_own
        self._backs = nn.ModuleDict({str(width): with_own_norms(layers) for width in widths})
        self._optimizer = build_optimizer(in_training(self._backs).parameters(), config.train)

    def __call__(self, activations: Tensor, width: int) -> Tensor:
        activations = row_major(activations) if self._row_major else activations
        with at_precision(self.device, self._settings.precision):
            return cast(Tensor, self._backs[str(width)](activations)).float()

    def step(self, loss: Tensor, lr_factor: float) -> None:
        settings = self._settings
        lr = settings.lr if settings.server_lr == "auto" else settings.server_lr
        loss.backward()
        clip_gradients(self._backs.parameters(), settings)
        self._optimizer.step(lr * lr_factor)

    def tensors(self, width: int) -> Tensors:
        return tensors_of(self._backs[str(width)])

    def state(self) -> Tensors:
        """Return the live tensors that a checkpoint saves and restores."""
        momentum = self._optimizer.state()
        return tensors_of(self._backs) | {f"momentum.{key}": m for key, m in momentum.items()}


@dataclass(frozen=True)
class JoinedBatch:
    """One step's examples from all clients, those of narrower clients first."""

    activations: Tensor
    """As the back takes them, with zeros in the channels that a client lacks."""
    labels: Tensor
    offsets: Tensor
    """Of logit calibration, for each example and class."""
    rows: dict[int, slice]
    """The examples of the clients of each width. A width may have none."""


class SplitLearning(FederatedStrategy[SplitSettings]):
    """`weights` is the averaged front."""

    def __init__(self, config: Config, task: TaskSpec, model: nn.Module, roster: Roster) -> None:
        super().__init__(config, task, model, roster)
        self.objective = build_task(task)
        self._classes = max(task.outputs, output_width(model, task)) if task.has_classes else 0
        """Those that the model has an output for."""
        front, back = halves(model)
        self.weights = copy_of(tensors_of(front))
        *self._area, widest = output_shape(front, task)
        self._encoder = [n for n in PER_FILTER if self.settings.widths() and n in self.weights]
        """The tensors that have a row for each of the bottleneck's channels."""
        self._channels = len(back.get_parameter("decoder.weight")) if self._encoder else widest
        self.widths = self.settings.widths() or [widest]
        self.back = Back(config, back, self.widths)
        self.device = self.back.device
        self.group_of = Links(config).group_of
        self.width_of = [self.settings.width(group) or widest for group in self.group_of]
        codec = at_width(self.settings.activation_bits, self.settings.entropy)
        self.cut = CutFormat(self.objective, codec)
        front_codec = at_width(self.settings.front_width(), self.settings.entropy)
        self.fronts = Fronts(front_codec, trained_names(front))
        self.counts: dict[int, Tensor] = {}
        """The class counts of each client that has sent them."""
        self._steps = max(len(self._batch_sizes(client)) for client in range(len(self.group_of)))

    def run_round(self, round_: int, grid: Grid) -> Metrics:
        """Make one exchange a step: the last step's gradients down, this one's activations up."""
        payloads = self.downlink(round_, self.participants(round_))
        batch_sizes = {client: self._batch_sizes(client) for client in payloads}
        fronts: dict[int, Payload] = {}
        step, loss, examples = 0, 0.0, 0
        while payloads:
            batches = {}
            for client, reply in self.exchange(round_, grid, payloads):
                if "stale" in reply:  # it has restarted, and joins the next round
                    continue
                if step < len(batch_sizes[client]):
                    batches[client] = self._read(client, reply, batch_sizes[client][step])
                else:
                    fronts[client] = reply
            if not batches:
                break
            total, gradients = self._step(batches, round_, step)
            payloads = self._write(gradients, round_, step)
            loss, step = loss + total, step + 1
            examples += sum(len(batch.labels) for batch in batches.values())
        self.aggregate(round_, sorted(fronts.items()))
        return {"train_loss": loss / examples} if examples else {}

    def downlink(self, round_: int, clients: Sequence[int]) -> Mapping[int, Payload]:
        generator = Draw(self.config.seed, "downlink", round_).for_torch()
        fronts = {width: self.fronts.write(self._front(width), generator) for width in self.widths}
        ask = {"counts": encode_count(self._classes)} if self._classes else {}
        return {k: fronts[self.width_of[k]] | ({} if k in self.counts else ask) for k in clients}

    def aggregate(self, round_: int, replies: Replies) -> Metrics:
        """Average the fronts, each of the encoder's filters over the clients that hold it."""
        mean = WeightedMean()
        for client, payload in replies:
            with reading(client):
                front = self.fronts.read(payload, self._front(self.width_of[client]), add=True)
            mean.add(self._by_filter(front), sum(self._batch_sizes(client)))
        parts = self._by_filter(self.weights)  # views, so that assigning to them changes the front
        assign(parts, mean.result(parts))
        return {}

    def losses(self, batch: JoinedBatch) -> Tensor:
        """Return each example's loss: here the calibrated one, at its client's own width."""
        return torch.cat(
            [
                self.objective.example_losses(
                    calibrated(self.scores(batch.activations[rows], width), batch.offsets[rows]),
                    batch.labels[rows],
                )
                for width, rows in batch.rows.items()
                if rows.stop > rows.start
            ]
        )

    def scores(self, activations: Tensor, width: int) -> Tensor:
        return self.objective.scores(self.back(activations, width))

    def _step(
        self, batches: Mapping[int, SentBatch], round_: int, step: int
    ) -> tuple[float, dict[int, np.ndarray]]:
        """Step on the joined batch's mean loss. Return the sum, and each client's gradients."""
        order = sorted(batches, key=self.width_of.__getitem__)
        ends = accumulate((len(batches[client].labels) for client in order), initial=0)
        rows = dict(zip(order, starmap(slice, pairwise(ends)), strict=True))
        activations, joined = self._joined(batches, rows)
        with Draw(self.config.seed, "dropout", round_, step).as_default(self.device):
            losses = self.losses(joined)
        self.back.step(losses.mean(), self.config.train.lr_factor(round_, step, self._steps))
        # Only now does the host wait for the device.
        total, gradients = to_host([losses.detach().sum(), cast(Tensor, activations.grad)])
        if not math.isfinite(total):
            raise RunError(
                f"the server's loss on the joined batch of clients {', '.join(map(str, batches))} "
                "is NaN or infinite; try a smaller train.server_lr or train.lr"
            )
        values = gradients.numpy()
        return float(total), {
            client: batch.own_part(values[rows[client], ..., : self.width_of[client]])
            for client, batch in batches.items()
        }

    def _joined(
        self, batches: Mapping[int, SentBatch], rows: Mapping[int, slice]
    ) -> tuple[Tensor, JoinedBatch]:
        """Join the batches on the host, and return them with the tensor that gets the gradient."""
        sizes = {client: own.stop - own.start for client, own in rows.items()}
        activations = torch.zeros(sum(sizes.values()), *self._area, self.widths[-1])
        values, ends = activations.numpy(), dict.fromkeys(self.widths, 0)
        for client, own in rows.items():
            place = values[own, ..., : self.width_of[client]]
            place[:] = batches[client].spread(place[0].size).reshape(place.shape)
            ends[self.width_of[client]] = own.stop
        labels = np.concatenate([batches[client].labels for client in rows])
        labels = labels.astype(np.float32 if labels.dtype.kind == "f" else np.int64)
        counts = torch.stack([self.counts[client] for client in rows])
        counts = counts.repeat_interleave(torch.tensor([*sizes.values()]), 0)
        offsets = calibration_offsets(counts, self.settings.tau, self.settings.count_floor)
        activations, targets, offsets = to_device(
            [activations, torch.from_numpy(labels), offsets], self.device
        )
        bounds = pairwise(accumulate(ends.values(), max, initial=0))
        by_width = dict(zip(self.widths, starmap(slice, bounds), strict=True))
        inputs = as_input(activations.requires_grad_())
        return activations, JoinedBatch(inputs, targets, offsets, by_width)

    @coding()
    def _read(self, client: int, reply: Payload, count: int) -> SentBatch:
        classes, size = self._classes, math.prod(self._area) * self.width_of[client]
        with reading(client):
            if client not in self.counts:
                data = part(reply, "counts") if classes else b""
                self.counts[client] = decode_plain(data, [classes], "int32", TORCH).long()
            kept = self.settings.kept(self.group_of[client], size)
            return self.cut.read_batch(reply, count, size, kept)

    @coding()
    def _write(
        self, gradients: Mapping[int, np.ndarray], round_: int, step: int
    ) -> dict[int, Payload]:
        generator = self.cut.generator(Draw(self.config.seed, "gradients", round_, step))
        return {k: {"gradients": self.cut.write_values(g, generator)} for k, g in gradients.items()}

    def _batch_sizes(self, client: int) -> list[int]:
        count = self.settings.examples(self.group_of[client], self.roster.sizes[client])
        return self.config.train.batch_sizes(count)

    def _front(self, width: int) -> Tensors:
        return {n: t[:width] if n in self._encoder else t for n, t in self.weights.items()}

    def _by_filter(self, front: Tensors) -> Tensors:
        rows = {f"{n}[{i}]": row for n in self._encoder for i, row in enumerate(front[n].split(1))}
        return {n: tensor for n, tensor in front.items() if n not in self._encoder} | rows

    def models(self) -> dict[str, Tensors]:
        """Return the joined model at each width. A narrow one has zeros for its missing filters."""
        models = {}
        for width in self.widths:
            models[width] = copy_of(self.weights | self.back.tensors(width))
            for name in self._encoder:
                models[width][name][width:] = 0
        named = {f"_width_{width}": models[width] for width in self.settings.widths()}
        return {"": models[self.widths[-1]], **named}

    def summarise(self, traffic: Traffic) -> dict[str, Any]:
        added = ("encoder.", "encoder_norm.") if self._encoder else ()
        front = sum(t.numel() for name, t in self.weights.items() if not name.startswith(added))
        shape = (*self._area, self._channels)
        return reductions(self.config, self.task, self.roster, traffic, front, shape)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"back": self.back.state(), "counts": self.counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        assign(self.back.state(), state["back"])
        self.counts = dict(state["counts"])

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        raise TypeError("a split round has many exchanges: call run_round, not Strategy.start")


def reductions(
    config: Config,
    task: TaskSpec,
    roster: Roster,
    traffic: Traffic,
    front_values: int,
    shape: Sequence[int],
) -> dict[str, Any]:
    """Return how much less a run sent than plain `sfl` would have, for the same clients and rounds.

    `front_values` is the size of a front without a bottleneck, `shape` that of its output.
    """
    channels = shape[-1]
    example_bytes, target_bytes = 4 * math.prod(shape), label_bytes(build_task(task))

    def examples(clients: Collection[int]) -> int:
        each = {k: sum(config.train.batch_sizes(roster.sizes[k])) for k in clients}
        return sum(count * traffic.turns("uplink", k) for k, count in each.items())

    def overall(clients: Collection[int]) -> float | None:
        fronts = sum(traffic.turns("uplink", k) + traffic.turns("downlink", k) for k in clients)
        steps = examples(clients) * (2 * example_bytes + target_bytes)
        plain = 4 * front_values * fronts + steps + traffic.total(None, clients, "counts")
        return _ratio(plain, traffic.total(None, clients))

    def of_activations(clients: Collection[int]) -> float | None:
        sent = sum(traffic.total("uplink", clients, kind) for kind in ("activations", "positions"))
        return _ratio(examples(clients) * example_bytes, sent)

    groups = Links(config).groups
    slowest = next(group for group, clients in enumerate(groups) if clients)
    return {
        "saving": overall(range(config.data.clients)),
        "nominal_reduction": cast(SplitSettings, config.method).nominal_reduction(
            slowest, channels
        ),
        "measured_reduction": overall(groups[slowest]),
        "activation_reductions": [of_activations(clients) for clients in groups],
    }


def _ratio(plain: int, sent: int) -> float | None:
    return plain / sent if sent else None
