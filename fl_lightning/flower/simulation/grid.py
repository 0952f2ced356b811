"""A Grid for any ClientApp. A node stays on one Ray actor, so its `Context` never travels."""

import itertools
import traceback
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import ray
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fl_lightning.engines.placement import Placement
from fl_lightning.engines.ray_pool import ActorPool
from fl_lightning.flower.simulation.backend import BackendConfig
from fl_lightning.flower.simulation.project import Project
from fl_lightning.wire.flower_private import (
    FIRST_NODE_ID,
    ErrorCode,
    Run,
    act_as_server,
    set_message_id,
)
from fl_lightning.wire.messages import BaseGrid


class AppActor:
    def start(self, project: Project, run_id: int, nodes: int) -> None:
        act_as_server(run_id)  # without an identity, even a mod could make no message
        self._app: ClientApp = project.load("clientapp", ClientApp)
        self._run_config, self._run_id, self._nodes = project.run_config, run_id, nodes
        self._contexts: dict[int, Context] = {}

    def answer(self, message: Message) -> Message:
        node = message.metadata.dst_node_id
        if node not in self._contexts:
            own = {"partition-id": node - FIRST_NODE_ID, "num-partitions": self._nodes}
            run_config = dict(self._run_config)
            self._contexts[node] = Context(self._run_id, node, {**own}, RecordDict(), run_config)
        try:
            reply = self._app(message, self._contexts[node])
            if not isinstance(reply, Message):
                raise TypeError(f"the ClientApp returned {type(reply).__name__}, not a Message")
            return reply
        except Exception as error:
            reason = f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
            return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


class AppGrid(BaseGrid):
    def __init__(self, project: Project, run: Run, nodes: int, backend: BackendConfig) -> None:
        super().__init__(run, range(FIRST_NODE_ID, FIRST_NODE_ID + nodes))
        there = ray.cluster_resources()
        self.workers = backend.workers(there.get("CPU", 0), there.get("GPU", 0), nodes)
        placement = Placement(("",) * self.workers, backend.cpus_each or 1, backend.gpus_each or 0)
        self._pool = ActorPool(AppActor, placement)
        self._starts = self._pool.call_all("start", project, run.run_id, nodes)
        self._ids = map(str, itertools.count())
        self._calls: dict[str, tuple[Any, str, int]] = {}
        self.errors: defaultdict[str, dict[int, str | None]] = defaultdict(dict)
        """For each type of message, each node's last error, or None if it has since answered."""

    def await_start(self) -> None:
        for worker, call in enumerate(self._starts):
            self._pool.result(worker, call)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            node, kind = message.metadata.dst_node_id, message.metadata.message_type
            if not 0 <= node - FIRST_NODE_ID < len(self._node_ids):
                raise ValueError(f"there is no node {node}; see grid.get_node_ids()")
            ids.append(next(self._ids))
            set_message_id(message, ids[-1])
            self._calls[ids[-1]] = (
                self._pool.call(self._worker(node), "answer", message),
                kind,
                node,
            )
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return self._pull(message_ids, timeout=0)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        ids = self.push_messages(messages)
        replies = self._pull(ids, timeout)
        for late in self._calls.keys() & ids:
            _, kind, node = self._calls.pop(late)
            self.errors[kind][node] = f"no reply in {timeout} s"
        return replies

    def _pull(self, message_ids: Iterable[str], timeout: float | None) -> list[Message]:
        calls = {self._calls[key][0]: key for key in message_ids if key in self._calls}
        if not calls:
            return []
        done, replies = self._pool.finished(list(calls), timeout), []
        for key in [key for call, key in calls.items() if call in done]:
            call, kind, node = self._calls.pop(key)
            replies.append(reply := self._pool.result(self._worker(node), call))
            self.errors[kind][node] = reply.error.reason if reply.has_error() else None
        return replies

    def _worker(self, node: int) -> int:
        return (node - FIRST_NODE_ID) % self.workers
