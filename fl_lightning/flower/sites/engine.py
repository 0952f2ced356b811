"""Rounds on real sites: the engine, the buffer of late replies, and testing without data."""

import hashlib
import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any, cast

from flwr.app import Message

from fl_lightning.codecs.payload import Payload, write_plain
from fl_lightning.codecs.trees import dump_tree
from fl_lightning.engines.base import Engine, Pending, Snapshot
from fl_lightning.engines.batching import Batching
from fl_lightning.engines.worker import Job
from fl_lightning.errors import RunError
from fl_lightning.flower.sites.contacts import Letter, Sites
from fl_lightning.flower.sites.jobs import pack_job
from fl_lightning.flower.sites.scores import Report, pooled
from fl_lightning.link.store import Stored
from fl_lightning.models.scoring import Scoring
from fl_lightning.models.tensors import Tensors
from fl_lightning.runs.result import Row
from fl_lightning.training.loop import Training
from fl_lightning.training.meter import Reply, Transit
from fl_lightning.training.tester import Figures, Tester
from fl_lightning.wire.flower_private import FIRST_NODE_ID
from fl_lightning.wire.links import Links
from fl_lightning.wire.messages import Roster, from_record, reply, round_of

log = logging.getLogger(__name__)

Reports = dict[int, Mapping[str, Report]]
"""By site, and then by split."""


class SitesEngine(Engine):
    """A client's state stays at its site. A checkpoint has its name (see `site.StateFolder`)."""

    holds_data = False

    def __init__(self, job: Job, sites: Sites, scoring: Scoring) -> None:
        super().__init__(job, workers=1)
        self.sites, self.scoring = sites, scoring
        self._after = [""] * len(sites.contacts)
        self._checkpointed: deque[list[str]] = deque(maxlen=2)
        # A site must not answer from a file that it wrote for other settings, code or data.
        name = dump_tree([pack_job(job.config), job.federation.fingerprint()])
        self._job_name = hashlib.sha256(name).digest()

    def _plan_batching(self, job: Job) -> Batching:
        return Batching()

    def _build_workers(self) -> None:
        """The sites have built their own."""

    def _call(self, worker: int, method: str, *arguments: Any) -> Pending:
        raise TypeError(f"a site is sent letters, and has no {method}")

    def close(self) -> None:
        self.sites.cancel()

    def roster(self) -> Roster:
        return Roster(tuple(self.get_node_ids()), tuple(self.job.federation.sizes))

    def devices(self) -> list[str]:
        return ["the sites' own"]

    def snapshot(self) -> Snapshot:
        self._checkpointed.append(list(self._after))
        return [(site, "after", name.encode()) for site, name in enumerate(self._after)]

    def restore(self, snapshot: Snapshot) -> None:
        self._after = [name.decode() for _, _, name in snapshot]
        self._checkpointed.append(list(self._after))

    def ask(
        self, letters: Mapping[int, Letter], enough: int = 1, grace: float = math.inf
    ) -> dict[int, Letter]:
        """Send each site a letter that is about its present state."""
        limit, began = self.time_limit or math.inf, monotonic()
        letters = {k: letter | {"after": self._after[k]} for k, letter in letters.items()}
        answers = self.sites.ask(letters, limit, enough, grace)
        self.has_timed_out |= monotonic() - began >= limit
        return answers

    def stream(self, messages: Iterable[Message]) -> Iterator[Message]:
        requests = {m.metadata.dst_node_id - FIRST_NODE_ID: m for m in messages}
        letters = {
            site: self.letter(site, round_of(request), from_record(request.content))
            for site, request in requests.items()
        }
        least = self.job.config.train.min_replies
        answers = self.ask(letters, min(len(letters), 1 if least == "auto" else least))
        for site in sorted(requests):
            if answer := answers.pop(site, None):
                self.acknowledge(site, answer)
                yield reply(answer["parts"], requests[site], answer["coding_seconds"])
            else:
                log.warning("round %d: no reply from site %d", letters[site]["round"], site)

    def letter(self, site: int, round_: int, parts: Payload) -> Letter:
        """Return a request to train. Its id is the same whenever the run comes by here."""
        letter = {"kind": "train", "round": round_, "parts": parts, "after": self._after[site]}
        name = hashlib.sha256(self._job_name + dump_tree(letter)).hexdigest()[:32]
        return letter | {"id": name, "checkpointed": [each[site] for each in self._checkpointed]}

    def acknowledge(self, site: int, answer: Letter) -> None:
        self._after[site] = answer["id"]


class _SitesTransit(Transit):
    """Under `train.buffer`, requests stay open for as long as their sites really take."""

    _engine: SitesEngine

    def __init__(self, engine: SitesEngine, roster: Roster, links: Links) -> None:
        super().__init__(engine, roster, links)
        self._requests: dict[int, tuple[int, Stored]] = {}
        self.reports: Reports = {}
        """Each site's latest, on the model that it was sent."""

    @property
    def awaited(self) -> set[int]:
        return set(self._requests)

    def send(self, messages: Sequence[Message], seconds: Mapping[int, float]) -> None:
        for message in messages:
            parts = Stored.of(from_record(message.content).items(), self._scratch)
            self._requests[message.metadata.dst_node_id - FIRST_NODE_ID] = round_of(message), parts
        # A restart, or a test of the whole model, has ended the wait for earlier ones.
        for site in self._requests.keys() - self._engine.sites.under_way.keys():
            round_, parts = self._requests[site]
            self._engine.sites.begin(site, self._engine.letter(site, round_, dict(parts)))

    def wait(self) -> list[Reply]:
        engine, began, replies = self._engine, monotonic(), []
        engine.sites.wait_for(1, limit := engine.time_limit or math.inf, enough=0)
        self.now += (passed := monotonic() - began)
        engine.has_timed_out |= passed >= limit
        for site, call in list(engine.sites.under_way.items()):
            if call.done() and (answer := call.result()):
                del engine.sites.under_way[site], self._requests[site]
                engine.acknowledge(site, answer)
                self.reports |= {site: answer["reports"]} if answer["reports"] else {}
                parts = Stored.of(answer["parts"].items(), self._scratch)
                replies.append(Reply(site, self.now, parts, answer["coding_seconds"]))
        return replies

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"requests": self._requests, "reports": self.reports}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._requests, self.reports = dict(state["requests"]), dict(state["reports"])


class _SitesTester(Tester):
    def __init__(
        self, engine: SitesEngine, suffixes: Sequence[str], ask: Callable[[Tensors], Reports]
    ) -> None:
        self._federation, self._ask = engine.job.federation, ask
        self.scoring, self.score = engine.scoring, engine.scoring.score
        self._sites, self._rows_of = range(len(engine.sites.contacts)), {}
        self._personal = range(0)  # each site adds its own local tensors
        self._name_columns(suffixes, self._sites)
        self._reports: dict[int, Reports] = {}

    def test(self, models: Mapping[str, Tensors]) -> Figures:
        """Ask once for each model. A site then reports on all its splits."""
        distinct = {id(weights): weights for weights in models.values()}
        self._reports = {key: self._ask(weights) for key, weights in distinct.items()}
        return super().test(models)

    def _figures(self, weights: Tensors, split: str, rows_of: Any) -> list[Figures]:
        own = {k: each[split] for k, each in self._reports[id(weights)].items() if split in each}
        whole = pooled(self._federation.task, self.scoring, list(own.values())) if own else {}
        return [whole, *(own[site]["figures"] if site in own else {} for site in self._sites)]


class SitesTraining(Training):
    """A round's test costs no bytes where the method can `preview` the next round's requests.

    Each site then tests the copy that it will train from. Under `train.buffer` no round waits for a
    test, and has each site's latest. The last round's test is always of the model itself.
    """

    engine: SitesEngine
    transit: _SitesTransit

    def __init__(self, engine: SitesEngine, *, is_new: bool = True) -> None:
        super().__init__(engine, is_new=is_new)
        self.transit = _SitesTransit(engine, self.roster, self.links)
        self._is_in_round = self._has_tested_copies = False

    def _open_tester(self, suffixes: Sequence[str]) -> Tester:
        return _SitesTester(self.engine, suffixes, self._reports)

    def models(self) -> dict[str, Tensors]:
        return self.strategy.models()  # local tensors never leave a site

    def run_round(self) -> Row:
        self._is_in_round, self._has_tested_copies = True, False
        row = cast(dict[str, Any], super().run_round())
        self._is_in_round = False
        if self.finished and self._has_tested_copies:  # by train.patience
            row |= self.tester.row(self.models())
        return row

    def _reports(self, weights: Tensors) -> Reports:
        round_ = len(self.rows) + self._is_in_round

        def ask(payloads: Mapping[int, Payload], *, is_preview: bool) -> Reports:
            letter = {"kind": "test", "round": round_, "is_preview": is_preview}
            answers = self.engine.ask({k: letter | {"parts": p} for k, p in payloads.items()})
            return {site: each["reports"] for site, each in answers.items() if each["reports"]}

        if self._is_in_round and round_ < self.config.train.rounds:
            if self.config.train.buffer:
                reports = dict(sorted(self.transit.reports.items()))
            else:
                reports = ask(self.strategy.preview(round_ + 1), is_preview=True)
            if reports:
                self._has_tested_copies = True
                return reports
        everyone = range(self.config.data.clients)
        if reports := ask(dict.fromkeys(everyone, write_plain(weights)), is_preview=False):
            return reports
        raise RunError("no site has tested the model within train.round_timeout")
