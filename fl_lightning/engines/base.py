"""An engine is a Flower Grid that can also test a model, and save and restore its clients."""

import heapq
import itertools
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from flwr.app import Message

from fl_lightning.codecs.payload import write_plain
from fl_lightning.codecs.trees import load_tree
from fl_lightning.engines.batching import Batching
from fl_lightning.engines.worker import Job
from fl_lightning.models.personal import LOCAL
from fl_lightning.models.tensors import Tensors
from fl_lightning.tasks.base import Outcomes
from fl_lightning.tasks.spec import TaskSpec
from fl_lightning.wire.flower_private import FIRST_NODE_ID, Run, act_as_server, set_message_id
from fl_lightning.wire.messages import BaseGrid, Roster

CALL_BYTES = 64_000_000
"""One call carries as many messages as this holds float32 models, and always one."""
CALL_MESSAGES = 32
"""And no more than this, so that the server reads replies while the workers make the next."""
CALLS_AHEAD = 2
"""The calls that a worker may have under way or unread, which bounds the replies in memory."""
TEST_BATCH_PIXELS = 128 * 32 * 32
TEST_BATCH_LOGITS = 2**25
_USUAL_TOKENS = 128

Pending = Callable[[], Any]
"""Waits for a call to a worker and returns its result."""
Snapshot = Iterable[tuple[int, str, bytes]]
"""Every slot of every client's state, as (client, slot, content)."""


def test_batch_size(task: TaskSpec) -> int:
    if task.vocabulary:
        tokens = task.label_shape[0] if task.label_shape else _USUAL_TOKENS
        return min(128, max(1, TEST_BATCH_LOGITS // (tokens * task.vocabulary)))
    return min(512, max(1, TEST_BATCH_PIXELS // (task.height * task.width or 32 * 32)))


def pin(sizes: Sequence[int], workers: int) -> list[int]:
    """Return each client's worker: the largest first, each to the worker with the least to do."""
    loads = [(0, worker) for worker in range(workers)]
    worker_of = [0] * len(sizes)
    for client in sorted(range(len(sizes)), key=lambda client: -sizes[client]):
        load, worker_of[client] = heapq.heappop(loads)
        heapq.heappush(loads, (load + sizes[client], worker_of[client]))
    return worker_of


class Engine(BaseGrid):
    """A subclass says where workers live; this class decides what they are asked, and when."""

    keeps_state = True
    """Whether the clients' state is here to be saved, so that a run can be resumed."""
    holds_data = True
    """Whether the job's federation has the clients' examples. Real nodes keep theirs."""

    def __init__(self, job: Job, workers: int, run: Run | None = None) -> None:
        super().__init__(run or act_as_server())
        self.workers = workers
        self.time_limit: float | None = None
        """The seconds to wait for a call to a worker in another process."""
        self.has_timed_out = False
        """Whether a round has gone on after waiting out `time_limit`. Its reader clears it."""
        self.resent: list[Message] = []
        """Messages that went out a second time, until the meter has counted them."""
        self._message_ids = itertools.count()
        self._unclaimed: dict[str, Message] = {}
        self.take(job)

    def take(self, job: Job) -> None:
        """Start a job afresh, in the processes that are already running unless one was lost."""
        self.job = job = replace(job, batching=self._plan_batching(job))
        sizes = job.federation.sizes
        teams = job.batching.teams or [(client,) for client in range(len(sizes))]
        workers = pin([sum(sizes[client] for client in team) for team in teams], self.workers)
        self._worker_of = [0] * len(sizes)
        for team, worker in zip(teams, workers, strict=True):
            for client in team:
                self._worker_of[client] = worker
        self._node_ids = [FIRST_NODE_ID + client for client in range(len(self._worker_of))]
        self._messages_a_call = min(CALL_MESSAGES, max(1, CALL_BYTES // job.model_bytes))
        self._build_workers()

    @abstractmethod
    def _plan_batching(self, job: Job) -> Batching: ...

    @abstractmethod
    def _build_workers(self) -> None: ...

    @abstractmethod
    def _call(self, worker: int, method: str, *arguments: Any) -> Pending: ...

    @abstractmethod
    def close(self) -> None:
        """Release every process and file."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def roster(self) -> Roster:
        return Roster.query(self)

    def clients_of(self, worker: int) -> list[int]:
        return [client for client, own in enumerate(self._worker_of) if own == worker]

    def stream(self, messages: Iterable[Message]) -> Iterator[Message]:
        """Deliver the messages, and yield each reply in their order as soon as it is there."""
        own: list[list[Message]] = [[] for _ in range(self.workers)]
        order = []
        for message in messages:
            set_message_id(message, str(next(self._message_ids)))
            order.append(self._worker_of[message.metadata.dst_node_id - FIRST_NODE_ID])
            own[order[-1]].append(message)
        queues = [deque(self._in_calls(each)) for each in own]
        calls: list[deque[Pending]] = [deque() for _ in queues]
        replies: list[deque[Message]] = [deque() for _ in queues]

        def call_ahead(worker: int) -> None:
            while queues[worker] and len(calls[worker]) < CALLS_AHEAD:
                calls[worker].append(self._call(worker, "handle", queues[worker].popleft()))

        for worker in range(self.workers):
            call_ahead(worker)
        for worker in order:
            if not replies[worker]:
                replies[worker].extend(calls[worker].popleft()())
                call_ahead(worker)
            yield replies[worker].popleft()

    def _in_calls(self, messages: Sequence[Message]) -> Iterator[list[Message]]:
        """Cut one worker's messages into those of each call."""
        lengths: Iterable[int] = itertools.repeat(self._messages_a_call)
        if self.job.batching.teams:
            lengths = self.job.batching.calls(
                [m.metadata.dst_node_id - FIRST_NODE_ID for m in messages]
            )
        waiting = iter(messages)
        return itertools.takewhile(len, (list(itertools.islice(waiting, n)) for n in lengths))

    def evaluate(
        self,
        weights: Tensors,
        split: str = "test",
        metrics: Collection[str] = (),
        rows: np.ndarray | None = None,
    ) -> tuple[float, Outcomes]:
        """Return a model's total loss and its outcomes, neither of which depends on the workers."""
        task, count = self.job.federation.task, len(self.job.federation.held_out[split])
        size, config = test_batch_size(task), self.job.config
        if config.model.is_external:  # only what fits in training is known to fit
            size = min(size, config.train.batch_size)
        batches: list[Any] = [slice(start, start + size) for start in range(0, count, size)]
        if rows is not None:
            batches = [rows[batch] for batch in batches if batch.start < len(rows)]
        each, payload = -(-len(batches) // self.workers), write_plain(weights)
        calls = [
            self._call(worker, "evaluate", payload, split, batches[start : start + each], metrics)
            for worker, start in enumerate(range(0, len(batches), each))
        ]
        totals, parts = zip(*(call() for call in calls), strict=True)
        outcomes = {k: torch.from_numpy(np.concatenate([p[k] for p in parts])) for k in parts[0]}
        return sum(itertools.chain(*totals)), outcomes

    def own_test(
        self, weights: Tensors, split: str, subsets: Sequence[Any]
    ) -> list[dict[str, float]]:
        """One worker does it all, since a module may gather what it logs over the whole pass."""
        size = self.job.config.train.batch_size
        return list(self._call(0, "own_test", write_plain(weights), split, subsets, size)())

    def devices(self) -> list[str]:
        """Name the kinds of device that the workers compute on."""
        return sorted(set(self._call_all("device_name")))

    def _call_all(self, method: str) -> list[Any]:
        calls = [self._call(worker, method) for worker in range(self.workers)]
        return [call() for call in calls]

    def snapshot(self) -> Snapshot:
        """Yield the clients' state one slot at a time, since all of it may not fit in memory."""
        for client, slot in sorted(itertools.chain(*self._call_all("slots"))):
            yield client, slot, self._call(self._worker_of[client], "dump", client, slot)()

    def local_tensors(self) -> dict[int, Tensors]:
        """Return those of each client that has trained. No message carries them."""
        slots = itertools.chain(*self._call_all("slots"))
        return {
            client: load_tree(self._call(self._worker_of[client], "dump", client, slot)())
            for client, slot in slots
            if slot == LOCAL
        }

    def restore(self, snapshot: Snapshot) -> None:
        """Replace the clients' state. The snapshot may come from any engine."""
        self._call_all("forget")
        for client, slot, data in snapshot:
            self._call(self._worker_of[client], "load", client, slot, data)()

    # Flower's Grid.

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        replies = {reply.metadata.reply_to_message_id: reply for reply in self.stream(messages)}
        self._unclaimed |= replies
        return list(replies)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._unclaimed.pop(key) for key in message_ids if key in self._unclaimed]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return list(self.stream(messages))
