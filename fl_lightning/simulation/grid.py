"""A Grid for any ClientApp. A node stays on one Ray actor, so its `Context` never travels."""

import itertools
import traceback
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import ray
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from fl_lightning.engines.flower_private import FIRST_NODE_ID, Run, act_as_server, set_message_id
from fl_lightning.engines.grids import BaseGrid
from fl_lightning.errors import RunError
from fl_lightning.simulation.backend import Backend
from fl_lightning.simulation.project import Project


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
    def __init__(self, project: Project, run: Run, nodes: int, backend: Backend) -> None:
        super().__init__(run, range(FIRST_NODE_ID, FIRST_NODE_ID + nodes))
        there = ray.cluster_resources()
        self.workers = backend.workers(there.get("CPU", 0), there.get("GPU", 0), nodes)
        remote: Any = ray.remote(num_cpus=backend.cpus_each or 1, num_gpus=backend.gpus_each or 0)
        actor = remote(AppActor)
        self._actors = [actor.remote() for _ in range(self.workers)]
        self._starts = [actor.start.remote(project, run.run_id, nodes) for actor in self._actors]
        self._ids = map(str, itertools.count())
        self._calls: dict[str, tuple[Any, str, int]] = {}
        self.errors: defaultdict[str, dict[int, str | None]] = defaultdict(dict)
        """For each type of message, each node's last error, or None if it has since answered."""

    def await_start(self) -> None:
        self._results(self._starts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            node, kind = message.metadata.dst_node_id, message.metadata.message_type
            if not 0 <= node - FIRST_NODE_ID < len(self._node_ids):
                raise ValueError(f"there is no node {node}; see grid.get_node_ids()")
            ids.append(next(self._ids))
            set_message_id(message, ids[-1])
            actor = self._actors[(node - FIRST_NODE_ID) % self.workers]
            self._calls[ids[-1]] = actor.answer.remote(message), kind, node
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
        done = set(ray.wait(list(calls), num_returns=len(calls), timeout=timeout)[0])
        ready = [call for call in calls if call in done]
        replies = self._results(ready)
        for call, reply in zip(ready, replies, strict=True):
            _, kind, node = self._calls.pop(calls[call])
            self.errors[kind][node] = reply.error.reason if reply.has_error() else None
        return replies

    def _results(self, calls: list[Any]) -> list[Any]:
        try:
            return list(ray.get(calls))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise RunError(f"a worker died, and its nodes' state with it\n{error}") from None
