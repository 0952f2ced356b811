"""Clients on Flower's own runtimes: its simulation, or SuperNodes. The server tests by itself.

All above this sees the same node ids as under our engines, whatever becomes of the real ones.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator

from flwr.app import DEFAULT_TTL, Message
from flwr.serverapp import Grid

from fl_lightning.engines.base import Engine
from fl_lightning.engines.batching import Batching
from fl_lightning.engines.local import LocalEngine
from fl_lightning.engines.worker import Job, Worker
from fl_lightning.errors import RunError
from fl_lightning.flower.deployment.directory import MOST_SENDS, Directory, polling, push
from fl_lightning.flower.deployment.job_description import RESTARTED, JobDescription
from fl_lightning.models.build import build_model
from fl_lightning.models.inspection import model_fingerprint
from fl_lightning.wire.flower_private import FIRST_NODE_ID, ErrorCode
from fl_lightning.wire.messages import Roster

log = logging.getLogger(__name__)

_LEAST_GATHERING_SECONDS = 120
_THE_APPS_OWN_ERRORS = (ErrorCode.CLIENT_APP_RAISED_EXCEPTION, ErrorCode.LOAD_CLIENT_APP_EXCEPTION)


class FlowerEngine(LocalEngine):
    keeps_state = holds_data = False

    def __init__(self, job: Job, grid: Grid) -> None:
        Engine.__init__(self, job, workers=1, run=grid.run)
        task = job.federation.task
        job_description = JobDescription(task, model_fingerprint(build_model(job.config, task)))
        self._grid, self._directory = grid, Directory(grid, job_description)
        self._late: set[str] = set()
        """Replies that are no longer wanted, but that the SuperLink holds until they are pulled."""

    def _plan_batching(self, job: Job) -> Batching:
        return Batching()  # each node holds one client

    def _build_workers(self) -> None:
        self._worker = Worker(self.job, clients=[])

    def roster(self) -> Roster:
        clients = self.job.config.data.clients
        self._directory.gather(clients, max(self._limit, _LEAST_GATHERING_SECONDS))
        sizes = tuple(self._directory.sizes[client] for client in range(clients))
        return Roster(tuple(self.get_node_ids()), sizes)

    @property
    def _limit(self) -> float:
        return self.time_limit or DEFAULT_TTL

    def stream(self, messages: Iterable[Message]) -> Iterator[Message]:
        """Yield, in the clients' order, the replies that come in time."""
        requests = {m.metadata.dst_node_id - FIRST_NODE_ID: m for m in messages}
        replies = self._collect(requests) if requests else {}
        if silent := sorted(requests.keys() - replies.keys()):
            round_ = requests[silent[0]].metadata.group_id
            log.warning("round %s: no reply from client %s", round_, ", ".join(map(str, silent)))
        for client in sorted(replies):
            reply = replies.pop(client)
            if reply.has_error():
                yield Message(reply.error, reply_to=requests[client])
            else:
                yield Message(reply.content, reply_to=requests[client])

    def _collect(self, requests: dict[int, Message]) -> dict[int, Message]:
        """Wait for nodes that are online, and for others only while too few have replied."""
        directory, least = self._directory, self.job.config.train.min_replies
        enough = min(len(requests), 1 if least == "auto" else least)
        replies: dict[int, Message] = {}
        sends: Counter[int] = Counter()
        sent: set[int] = set()
        awaited: dict[str, tuple[int, int]] = {}

        def due() -> list[tuple[int, int]]:
            unanswered = (k for k in requests if k not in replies and sends[k] < MOST_SENDS)
            reachable = {(k, node) for k in unanswered if (node := directory.reachable(k))}
            return sorted(reachable - set(awaited.values()))

        for _ in polling(self._limit):
            directory.refresh()
            sending = due()
            sends.update(client for client, _ in sending)
            taken = self._push(requests, sending)
            self.resent += [requests[client] for client, _ in taken.values() if client in sent]
            sent.update(client for client, _ in taken.values())
            awaited |= taken
            replies |= self._pull(awaited)
            if not awaited and all(k in replies or sends[k] >= MOST_SENDS for k in requests):
                if not sent:
                    raise RunError(
                        f"Flower's runtime took no message in {MOST_SENDS} tries; the model may "
                        "be too large for it (see its log)"
                    )
                break
            is_working = any(directory.reachable(k) == node for k, node in awaited.values())
            may_come = is_working or due() or directory.expects_newcomers
            if len(replies) == len(requests) or (len(replies) >= enough and not may_come):
                break
        else:
            self.has_timed_out = True
        self._late |= awaited.keys()
        return replies

    def _pull(self, awaited: dict[str, tuple[int, int]]) -> Iterator[tuple[int, Message]]:
        """Yield the clients' own answers. Any reply, even of a failure, ends the wait for it."""
        wanted = [*awaited, *self._late]
        for reply in self._grid.pull_messages(wanted) if wanted else ():
            self._late.discard(key := reply.metadata.reply_to_message_id)
            client, node = awaited.pop(key, (-1, -1))
            if self._directory.node_of.get(client) != node:  # late, or from a node since replaced
                continue
            if reply.has_error() and reply.error.reason == RESTARTED:
                self._directory.brief_again(client)
            elif not reply.has_error() or reply.error.code in _THE_APPS_OWN_ERRORS:
                yield client, reply
            else:
                log.warning("client %d: %s", client, reply.error.reason)

    def _push(
        self, requests: dict[int, Message], due: list[tuple[int, int]]
    ) -> dict[str, tuple[int, int]]:
        """Send each due client's request. Return the client and node of those taken, by id."""
        messages = [
            Message(
                requests[client].content,
                node,
                requests[client].metadata.message_type,
                group_id=requests[client].metadata.group_id,
                ttl=max(DEFAULT_TTL, 2 * self._limit),
            )
            for client, node in due
        ]
        taken = {}
        for (client, node), key in zip(due, push(self._grid, messages), strict=True):
            if key:
                taken[key] = client, node
            else:
                log.warning("client %d: Flower's runtime did not take its message", client)
        return taken
