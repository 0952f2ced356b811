"""How the server reaches its sites, which come and go. Its letters to one are, in this order:

job      three times, as the sites agree on their data; then once for each new connection
train    a method's request
test     after a tested round
end      the final model, or `stop` with a cause
"""

import logging
import math
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from time import monotonic
from typing import Any

from fl_lightning.codecs.payload import Payload
from fl_lightning.codecs.trees import dump_tree, load_tree
from fl_lightning.errors import RunError
from fl_lightning.flower.sites.flower_private import SuperLink
from fl_lightning.link.meter import DIRECTIONS
from fl_lightning.training.progress import say

log = logging.getLogger(__name__)

Letter = dict[str, Any]
_PATIENT_SECONDS = 30
"""A site that is only working is named as awaited after so long."""
_PARTING_SECONDS = 10


class Contact:
    """The server's dealings with one site, which may come and go."""

    def __init__(self, link: SuperLink, site: int) -> None:
        self._link, self.site = link, site
        self.bytes = dict.fromkeys(DIRECTIONS, 0)
        """All that this process has exchanged with the site, with tests and what was sent again."""
        self._briefing: Letter = {}
        self._briefed: tuple[str, Letter] | None = None
        """The session that has had the briefing, and its answer."""
        self._joined: str | None = None
        self._stopped: str | None = None
        self._parts: Payload = {}
        """What the site has kept of its last test."""

    @property
    def session(self) -> str | None:
        session = self._link.session(self.site)
        return None if session == self._stopped else session

    def brief_with(self, briefing: Letter) -> None:
        self._briefing, self._briefed = {"kind": "job", **briefing}, None

    def ask(self, letter: Letter | None, stop: threading.Event) -> Letter | None:
        """Return the answer to a letter, or else to the briefing. Only `stop` ends the wait."""
        while not stop.is_set():
            if (session := self.session) is None:
                stop.wait(0.1)
            elif letter and letter["kind"] == "stop":
                self._exchange(session, letter, stop)
                self._stopped = session
                return {}
            elif not self._briefed or self._briefed[0] != session:
                if session != self._joined:
                    say(f"site {self.site} {'is back' if self._joined else 'has joined'}")
                self._joined, self._parts = session, {}
                answer = self._exchange(session, self._briefing, stop)
                self._briefed = (session, answer) if answer else None
            elif letter is None:
                return self._briefed[1]
            else:
                kept, parts = self._parts, letter["parts"]
                new = {
                    name: None if kept.get(name) == data else data for name, data in parts.items()
                }
                if letter["kind"] == "test":
                    self._parts = {}
                if answer := self._exchange(session, letter | {"parts": new}, stop):
                    self._parts = parts if letter["kind"] == "test" else {}
                    return answer
        return None

    def _exchange(self, session: str, letter: Letter, stop: threading.Event) -> Letter | None:
        self.bytes["downlink"] += len(request := dump_tree(letter))
        if (data := self._link.exchange(self.site, session, request, stop)) is None:
            return None
        self.bytes["uplink"] += len(data)
        answer: Letter = load_tree(data)
        if "error" not in answer:
            return answer
        self._stopped = session
        if answer["is_fatal"]:
            raise RunError(f"site {self.site} failed: {answer['error']}")
        log.warning("site %d has stopped: %s", self.site, answer["error"])
        return None


class Sites:
    """Asks many sites at once."""

    def __init__(self, link: SuperLink, count: int) -> None:
        self.contacts = [Contact(link, site) for site in range(count)]
        self._missed: set[int] = set()
        """Those that a round has gone on without. They are not waited for while they are away."""
        self._pool, self._cancel = ThreadPoolExecutor(count), threading.Event()
        self.under_way: dict[int, Future[Letter | None]] = {}

    def begin(self, site: int, letter: Letter | None) -> None:
        """Ask a site in the background. Each can have one letter `under_way`."""
        self.under_way[site] = self._pool.submit(self.contacts[site].ask, letter, self._cancel)

    def cancel(self) -> dict[int, Future[Letter | None]]:
        """Stop waiting for all that is under way, and return that."""
        self._cancel.set()
        wait(self.under_way.values())
        calls, self.under_way, self._cancel = self.under_way, {}, threading.Event()
        return calls

    def ask(
        self,
        letters: Mapping[int, Letter | None],
        limit: float = math.inf,
        enough: int = 1,
        grace: float = math.inf,
    ) -> dict[int, Letter]:
        """Return the answers that come within `limit` seconds, in the sites' order.

        Once `enough` have come, sites that are away are waited for only until `grace`.
        """
        self.cancel()
        for site in sorted(letters):
            self.begin(site, letters[site])
        try:
            self.wait_for(len(letters), limit, enough, grace)
        finally:
            calls = self.cancel()
        return {site: answer for site, call in calls.items() if (answer := call.result())}

    def wait_for(self, count: int, limit: float, enough: int, grace: float = math.inf) -> None:
        """Wait as `ask` does, until `count` of the letters that are under way have an answer."""
        began, told, calls = monotonic(), None, self.under_way
        while True:
            awaited, passed = (
                [k for k, call in calls.items() if not call.done()],
                monotonic() - began,
            )
            done = calls.keys() - awaited
            self._missed -= done
            if not awaited or len(done) >= count or any(calls[k].exception() for k in done):
                return
            away = [site for site in awaited if self.contacts[site].session is None]
            given_up = {*away} if passed > grace else {*away} & self._missed
            if passed >= limit or ({*awaited} <= given_up and len(done) >= enough):
                self._missed |= {*awaited}
                return
            shown = awaited if passed > _PATIENT_SECONDS else away
            if shown and shown != told:
                say(f"waiting for site {', '.join(map(str, shown))}")
                told = shown
            wait([calls[site] for site in awaited], 0.2, FIRST_COMPLETED)

    def brief(self, briefings: Sequence[Letter]) -> list[Letter]:
        """Wait for every site's answer, however long that takes."""
        for contact, briefing in zip(self.contacts, briefings, strict=True):
            contact.brief_with(briefing)
        everyone = dict.fromkeys(range(len(self.contacts)))
        return list(self.ask(everyone, enough=len(everyone)).values())

    def dismiss(self, causes: Mapping[int, str], *, is_misfit: bool) -> None:
        present = {site: cause for site, cause in causes.items() if self.contacts[site].session}
        letter = {"kind": "stop", "is_misfit": is_misfit}
        with suppress(RunError):
            self.ask(
                {k: letter | {"cause": cause} for k, cause in present.items()}, _PARTING_SECONDS
            )
