"""A few clients in one process, with their data, their state and one model between them."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import Context, Message, MessageType, RecordDict
from torch import nn

from fl_lightning.codecs.payload import Payload, borrow_plain
from fl_lightning.data.batches import InOrder, Normalise, Shard, as_batch
from fl_lightning.data.federation import Federation
from fl_lightning.data.items import predict
from fl_lightning.data.lazy import datamodule_in
from fl_lightning.engines.batching import BATCHED_CLIENTS, Batching
from fl_lightning.engines.node import Node, client_app
from fl_lightning.link.store import Scratch, Store
from fl_lightning.machine import keep_freed_memory
from fl_lightning.models.build import build_model, meta_model, model_bytes, place
from fl_lightning.models.devices import CPU, clients_device, device_name, own_device, use_threads
from fl_lightning.models.lightning_module import logged_in_test, testing
from fl_lightning.models.tensors import assign, copy_on_host, named_tensors, tensors_of
from fl_lightning.plugins.loading import import_object
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.tasks.base import build_task
from fl_lightning.wire.flower_private import FIRST_NODE_ID, RUN_ID
from fl_lightning.wire.messages import from_record


@dataclass(frozen=True)
class Job:
    """What a worker is built from."""

    config: Config
    federation: Federation
    spills_to_disk: bool = False
    """Whether the clients' state is too large for memory."""
    scratch: Path | None = None
    """Where it then goes. By default, the temporary folder of each worker's machine."""
    batching: Batching = field(default_factory=Batching)
    """The engine works it out, since it knows whether its workers have GPUs."""

    @cached_property
    def model_bytes(self) -> int:
        return model_bytes(meta_model(self.config, self.federation.task))

    def __getstate__(self) -> dict[str, Any]:
        """Send a model that lies on a GPU from the host: a worker may have another GPU, or none."""
        config, model = self.config, self.config.objects.get("model")
        if isinstance(model, nn.Module) and not all(
            t.is_cpu for t in named_tensors(model).values()
        ):
            config = config.holding(config.objects | {"model": copy_on_host(model)}, config.row)
        return vars(self) | {"config": config}


class Worker:
    def __init__(self, job: Job, clients: Sequence[int]) -> None:
        config, task = job.config, job.federation.task
        use_threads(config.engine.threads)
        keep_freed_memory()
        # A worker without clients only tests, as on a Flower server, and needs no GPU for that.
        self._job, self._device = job, (clients_device if clients else own_device)(config.engine)
        self._model = build_model(config, task)
        place(self._model, self._device, config.model)
        self._normalise = Normalise(task, self._device, row_major=config.model.is_own)
        self._held_out = {name: e.to(self._device) for name, e in job.federation.held_out.items()}
        self._datamodule = datamodule_in(job.federation.train.inputs)

        teams = job.batching.teams
        client_class = import_object(
            BATCHED_CLIENTS[config.row.client] if teams else config.row.client
        )
        self._method = method = client_class(config, self._model, self._device)
        self._nodes: dict[int, Node] = {}
        self._contexts: dict[int, Context] = {}
        for client in clients:
            share = job.federation.share(client).to(CPU if teams else self._device)
            validation = job.federation.validation_share(client)
            validation = validation and validation.to(self._device)
            shard = Shard(config, task, client, share, self._normalise, validation)
            self._nodes[client] = Node(method, shard, Store())
            node_id = FIRST_NODE_ID + client
            self._contexts[node_id] = Context(RUN_ID, node_id, {}, RecordDict(), {})
        if teams:
            own = (team for team in teams if team[0] in self._nodes)
            method.form_teams([[self._nodes[client].shard for client in team] for team in own])
        self.forget()
        self._app = client_app(
            lambda _, context: nullcontext(self._nodes[context.node_id - FIRST_NODE_ID])
        )

    def node(self, client: int) -> Node:
        return self._nodes[client]

    def handle(self, messages: Sequence[Message]) -> list[Message]:
        if self._job.batching.teams and messages[0].metadata.message_type == MessageType.TRAIN:
            nodes = (self._nodes[m.metadata.dst_node_id - FIRST_NODE_ID] for m in messages)
            self._method.expect(
                (from_record(message.content), node.shard, node.state)
                for message, node in zip(messages, nodes, strict=True)
            )
        return [self._answer(message) for message in messages]

    def _answer(self, message: Message) -> Message:
        return self._app(message, self._contexts[message.metadata.dst_node_id])

    @torch.no_grad()
    def evaluate(
        self, weights: Payload, split: str, batches: Sequence[Any], metrics: Collection[str]
    ) -> tuple[list[float], dict[str, np.ndarray]]:
        """Return each batch's total loss and each example's outcomes, given the batches' rows."""
        task, totals, outcomes = build_task(self._job.federation.task), [], []
        self._load(weights)
        with testing(self._model, self._job.config, self._device, self._datamodule) as prepare:
            for rows in batches:
                first = rows.start if isinstance(rows, slice) else int(rows[0])
                draw = Draw(self._job.config.seed, split, step=first)
                with draw.as_default(self._device):  # a user's model may draw even now
                    batch = as_batch(self._held_out[split][rows], self._normalise, draw)
                    scores, targets = predict(self._model, prepare(batch), task)
                sums, terms = task.summed_losses(scores, targets)
                totals.append(sums.sum())
                # Under CUDA graphs, a compiled model writes its next output over this one.
                own = {k: v.clone() for k, v in task.outcomes(scores, targets, metrics).items()}
                outcomes.append({"loss": sums, "terms": terms, **own})
        joined = {key: torch.cat([own[key] for own in outcomes]) for key in outcomes[0]}
        return torch.stack(totals).tolist(), {
            key: (values.float() if values.is_floating_point() else values).cpu().numpy()
            for key, values in joined.items()
        }

    def own_test(
        self, weights: Payload, split: str, subsets: Sequence[Any], size: int
    ) -> list[dict[str, float]]:
        """Return what a LightningModule logs as it tests itself on each subset of the rows."""
        logged, draw = [], Draw(self._job.config.seed, split)
        for rows in subsets:
            self._load(weights)
            with draw.as_every_default(self._device):
                batches = InOrder(self._held_out[split][rows], self._normalise, size, draw)
                logged.append(
                    logged_in_test(
                        self._model, self._job.config, self._device, batches, self._datamodule
                    )
                )
        return logged

    def _load(self, weights: Payload) -> None:
        tensors = tensors_of(self._model)
        assign(tensors, borrow_plain(weights, tensors))

    def device_name(self) -> str:
        return device_name(self._device)

    def slots(self) -> list[tuple[int, str]]:
        return [(client, slot) for client, node in self._nodes.items() for slot in node.state.slots]

    def dump(self, client: int, slot: str) -> bytes:
        return self._nodes[client].state.dump(slot)

    def load(self, client: int, slot: str, data: bytes) -> None:
        self._nodes[client].state.load(slot, data)

    def forget(self) -> None:
        """Return every client to the state it started in."""
        scratch = Scratch(self._job.scratch) if self._job.spills_to_disk else None
        for node in self._nodes.values():
            node.state = Store(scratch)
