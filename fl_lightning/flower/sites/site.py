"""A site: one resident client, which answers the server's letters until the job ends.

A letter is a tree, and its `kind` names the method of `Site` that answers it. `contacts` has the
order in which they come.
"""

import hashlib
import hmac
import json
import logging
import re
import time
import traceback
import zipfile
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fl_lightning.codecs.payload import Payload, read_plain, size_of
from fl_lightning.codecs.trees import dump_tree, load_tree
from fl_lightning.data.agreement import SiteData
from fl_lightning.engines.batching import Batching
from fl_lightning.engines.local import LocalEngine
from fl_lightning.engines.node import short_cause
from fl_lightning.engines.worker import Job, Worker
from fl_lightning.errors import InputError, RunError, ShareableError
from fl_lightning.flower.deployment.directory import polling
from fl_lightning.flower.sites.contacts import Letter
from fl_lightning.flower.sites.flower_private import OFFLINE_SECONDS, InUseError, SuperNode
from fl_lightning.flower.sites.invitations import Invitation
from fl_lightning.flower.sites.jobs import Consent, unpack_job
from fl_lightning.flower.sites.ledger import Ledger
from fl_lightning.flower.sites.scores import score
from fl_lightning.link.meter import coding_time
from fl_lightning.link.store import Store
from fl_lightning.models.devices import SHORTAGES, check_gpus
from fl_lightning.models.inspection import inspect_model, model_fingerprint
from fl_lightning.models.personal import LOCAL, shared_and_local
from fl_lightning.models.probing import federation_for
from fl_lightning.models.scoring import plan_scoring
from fl_lightning.models.tensors import Tensors, copy_of
from fl_lightning.plugins.loading import describe
from fl_lightning.privacy.aggregation import is_step
from fl_lightning.runs.layout import MODEL, replacing
from fl_lightning.runs.model_file import encode_models
from fl_lightning.training.progress import say
from fl_lightning.units import format_bytes

log = logging.getLogger(__name__)

LOG = "site.log"
_OTHER_DATA = "this invitation began the run with other data"
_SETTING = re.compile(r"\b(give|in) (data|task|train)\.\w")
"""Finds advice to change a setting that a site cannot."""


class StateFolder:
    """A site's `--state`. Each answered request has a file, with the reply and the client's store.

    A request names the one that it follows. So the whole store goes back when the server does, or
    when a reply is lost, and a repeated request is answered from its file.
    """

    def __init__(self, path: Path, invitation: Invitation) -> None:
        self.path, self._notes = path, path / "site.json"
        own = hashlib.sha256(invitation.key.encode()).hexdigest()
        self.notes = json.loads(self._notes.read_bytes()) if self._notes.exists() else {}
        if self.notes.get("invitation", own) != own:
            raise InputError(f"{path} belongs to another invitation; give another --state")
        if not self.notes and (path / MODEL).exists():
            raise InputError(f"{path / MODEL} would be overwritten; give another --state")
        self.notes["invitation"] = own
        self._held: tuple[str, Store] | None = None

    def note(self, **notes: Any) -> None:
        if self.notes | notes != self.notes:
            self.notes |= notes
            with replacing(self._notes) as file:
                file.write(json.dumps(self.notes).encode())

    def _file(self, request: str) -> Path:
        return self.path / f"after-{bytes.fromhex(request).hex()}.zip"

    def _read(self, request: str, prefix: str) -> dict[str, bytes] | None:
        path = self._file(request)
        with suppress(FileNotFoundError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            names = (name for name in archive.namelist() if name.startswith(prefix))
            return {name.removeprefix(prefix): archive.read(name) for name in names}
        return None

    def reply_to(self, request: str) -> Letter | None:
        found = self._read(request, "reply")
        return load_tree(found[""]) if found else None

    def store(self, request: str, *, to_change: bool = False) -> Store:
        """Return the client's store as it was after a request, or before all if that is empty."""
        if not self._held or self._held[0] != request:
            if (slots := self._read(request, "slots/") if request else {}) is None:
                log.warning("%s has lost this site's memory, which starts afresh", self.path)
            self._held = request, Store.loaded(slots or {})
        store = self._held[1]
        self._held = None if to_change else self._held
        return store

    def save(self, request: str, store: Store, reply: Letter, kept: list[str]) -> None:
        """Write a request's file, and remove all others but those of the `kept` requests."""
        for old in {*self.path.glob("after-*.zip"), *self.path.glob(".after-*.partial")}:
            if old not in map(self._file, kept):
                old.unlink()
        with replacing(self._file(request)) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr("reply", dump_tree(reply))
            for slot in store.slots:
                archive.writestr(f"slots/{slot}", store.dump(slot))
        self._held = request, store


class _SitesEngine(LocalEngine):
    def __init__(self, job: Job, site: int) -> None:
        self._site = site
        super().__init__(job)

    def _plan_batching(self, job: Job) -> Batching:
        return Batching()

    def _build_workers(self) -> None:
        self._worker = worker = Worker(self.job, [self._site])
        self.node = worker.node(self._site)


class Site:
    def __init__(
        self,
        invitation: Invitation,
        state: StateFolder,
        overrides: Mapping[str, Any],
        consent: Consent,
    ) -> None:
        self._invitation, self._state = invitation, state
        self._overrides, self._consent = overrides, consent
        self._job: Letter | None = None
        self._agreed: Any = None
        self._parts: Payload = {}
        """Those of the last test, which the next letter need not bring again."""

    def answer(self, letter: Letter) -> Letter:
        if letter["kind"] == "job":
            return self.job(letter)
        if self._agreed is None:  # it was meant for a process before this one
            return {}
        return {"train": self.train, "test": self.test, "end": self.end}[letter["kind"]](letter)

    def job(self, letter: Letter) -> Letter:
        """Go as far in setting up as the sites have agreed. All that was done before is kept."""
        self._state.note(finished=False)
        if letter["job"] != self._job:
            if self._job and self._job["files"] not in ({}, letter["job"]["files"]):
                # Python would keep what the old files imported.
                raise ShareableError("the job's code has changed; start `join` again")
            config = unpack_job(letter["job"], self._state.path, self._overrides, self._consent)
            if config.data.is_users_files and "data.root" not in self._overrides:
                raise InputError(f"the job reads {config.data.name}; give this site's as --data")
            check_gpus(config.engine)
            self._config, self._data = config, SiteData(config, self._invitation.site)
            self._job, self._agreed = letter["job"], None
        answer: Letter = {"outline": self._data.outline}
        if letter.get("outline") != answer["outline"]:
            if "fingerprint" in letter:
                raise ShareableError(_OTHER_DATA)
            return answer
        if "task" not in letter:
            return answer | {"statistics": self._data.statistics(letter["plan"])}
        if self._agreed != (agreed := [letter["plan"], letter["task"]]):
            self._setup, self._agreed = self._set_up(*agreed), agreed
        if letter.get("fingerprint", self._setup["fingerprint"]) != self._setup["fingerprint"]:
            raise ShareableError(_OTHER_DATA)
        if letter.get("model", self._setup["model"]) != self._setup["model"]:
            raise ShareableError(
                "its model differs from the server's, in shape or in frozen values"
            )
        return answer | {"setup": self._setup}

    def _set_up(self, plan: Letter, task: Letter | None) -> Letter:
        federation = federation_for(self._config, load=self._data.loader(plan, task))
        config = inspect_model(self._config, federation)
        self._scoring = plan_scoring(config, federation)
        self._engine = _SitesEngine(Job(config, federation), self._invitation.site)
        model, examples = self._engine.node.client.model, len(self._engine.node.shard)
        self._shared, local = shared_and_local(model, config.model)
        self._first_local = copy_of(local)
        tested = len(federation.held_out["test"])
        say(f"site {self._invitation.site}: {examples:,} training and {tested:,} test examples")
        self._ledger = Ledger(self._state.path, self._engine.node.shard)
        if terms := config.privacy.summary:
            say(f"site {self._invitation.site}: {terms}")
        secret, data = (
            self._ledger.secret or self._invitation.key.encode(),
            federation.fingerprint().encode(),
        )
        return {
            "task": federation.task.to_dict(),
            "scoring": asdict(self._scoring) | {"problem": ""},
            "batch_size": config.train.batch_size,
            "model": model_fingerprint(model),
            "examples": examples,
            "validates": "validation" in federation.held_out,
            # Keyed, so that no guess at the data can be checked against it.
            "fingerprint": hmac.new(secret, data, "sha256").hexdigest(),
        }

    def _whole(self, parts: Mapping[str, bytes | None]) -> Payload:
        return {name: self._parts[name] if data is None else data for name, data in parts.items()}

    def train(self, letter: Letter) -> Letter:
        # A reply with keys is made anew, since their secrets are never saved.
        if (reply := self._state.reply_to(letter["id"])) and "cohort" not in letter["parts"]:
            return reply
        node, payload, began = self._engine.node, self._whole(letter["parts"]), time.monotonic()
        store = self._state.store(letter["after"], to_change=True)
        reports = None
        if self._config.train.buffer:
            reports = self._reports(self._preview(payload, letter["round"], store), store)
        with coding_time() as stopwatch:
            parts = self._ledger.serve(node, letter["id"], payload, letter["round"], store)
        reply = {"id": letter["id"], "parts": parts, "reports": reports}
        reply["coding_seconds"] = stopwatch.seconds
        self._state.save(letter["id"], store, reply, [letter["after"], *letter["checkpointed"]])
        if "masked" in parts and "plan" in payload:
            size = format_bytes(size_of(parts))
            say(f"{self._round(letter)}  sent its change under masks, in {size}")
        elif not (self._config.method.splits_model or is_step(payload)):  # those have many letters
            say(
                f"{self._round(letter)}  trained in {time.monotonic() - began:.1f} s  "
                f"up {format_bytes(size_of(parts))}  down {format_bytes(size_of(payload))}"
            )
        return reply

    def _round(self, letter: Letter) -> str:
        rounds = self._config.train.rounds
        return f"round {letter['round']:{len(str(rounds))}}/{rounds}"

    def test(self, letter: Letter) -> Letter:
        """Test a whole model, or else the one that the next round's request will lead to."""
        store, self._parts = self._state.store(letter["after"]), self._whole(letter["parts"])
        if letter["is_preview"]:
            reports = self._reports(self._preview(self._parts, letter["round"] + 1, store), store)
        else:
            reports = self._reports(read_plain(self._parts, self._shared), store)
        if reports:
            main = self._scoring.score
            figure = main.text(reports["test"]["figures"].get(main.name))
            say(f"{self._round(letter)}  {main.name} {figure} on this site's test set")
        return {"reports": reports}

    def _preview(self, payload: Payload, round_: int, store: Store) -> Mapping[str, Any] | None:
        node = self._engine.node
        return node.client.preview(payload, round_, node.shard, store.fork())

    def _reports(self, weights: Mapping[str, Any] | None, store: Store) -> Letter | None:
        if weights is None:
            return None
        model, splits = self._with_local(weights, store), self._engine.job.federation.held_out
        return {split: score(self._engine, self._scoring, model, split) for split in splits}

    def _with_local(self, weights: Mapping[str, Any], store: Store) -> Tensors:
        shared = {name: weights[name] for name in self._shared}
        return shared | (store.get(LOCAL) or self._first_local)

    def end(self, letter: Letter) -> Letter:
        shared = read_plain(self._whole(letter["parts"]), self._shared)
        files = {MODEL: self._with_local(shared, self._state.store(letter["after"]))}
        whole = self._config.model.model_copy(update={"local": ()})
        config, task = (
            self._config.model_copy(update={"model": whole}),
            self._engine.node.shard.task,
        )
        for name, content in encode_models(config, task, files):
            with replacing(self._state.path / name) as file:
                file.write(content)
        self._state.note(finished=True)
        return {"ended": True}


def run_site(invitation: Invitation, site: Site, state: StateFolder) -> None:
    """Answer letters until the job ends, and wait for a server that is away."""
    node = SuperNode(invitation.address, invitation.certificate, invitation.key)
    with closing(node):
        while _connect(node, invitation, state):
            try:
                return _answer_letters(node, site, state)
            except ConnectionError as error:
                log.warning("lost the server: %s", error)
    return None


def _connect(node: SuperNode, invitation: Invitation, state: StateFolder) -> bool:
    """Return False if the job has ended and its server is gone."""
    # The server may hold a session of which this site never learned, until that times out.
    patience, refused_since, has_waited = OFFLINE_SECONDS + 5, None, False
    may_be_ours = "node" in state.notes
    state.note(node=state.notes.get("node", 0))
    while True:
        try:
            state.note(node=node.connect(state.notes["node"]))
            say(f"site {invitation.site}: connected to {invitation.address}")
            return True
        except InUseError:
            refused_since = refused_since or time.monotonic()
            if not (may_be_ours or has_waited) or time.monotonic() - refused_since > patience:
                raise
        except ConnectionError as error:
            if state.notes.get("finished"):
                return False
            if not has_waited:
                say(f"waiting for the server at {invitation.address} ({error})")
            has_waited = True
        time.sleep(1)


def _answer_letters(node: SuperNode, site: Site, state: StateFolder) -> None:
    while True:
        data = next(filter(None, (node.receive() for _ in polling(float("inf")))))
        answer, error = answer_to(load_tree(data), site, state)
        if error:
            with suppress(ConnectionError):
                node.reply(dump_tree(answer))
            raise error
        node.reply(dump_tree(answer))
        if answer.get("ended"):
            return


def answer_to(letter: Letter, site: Site, state: StateFolder) -> tuple[Letter, Exception | None]:
    """Return all that the server is to learn, and any error that then ends the command."""
    if letter["kind"] == "stop":
        return {}, (InputError if letter["is_misfit"] else RunError)(letter["cause"])
    try:
        return site.answer(letter), None
    except Exception as error:
        path = state.path / LOG
        with suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{time.strftime('%F %T')}\n{traceback.format_exc()}\n")
        # A site that is short of something is waited for. So is one that has not yet begun.
        is_early, is_short = letter["kind"] == "job", isinstance(error, SHORTAGES)
        answer = {"error": short_cause(error), "is_fatal": not (is_early or is_short)}
        if is_early and isinstance(error, InputError):
            advice = "; such settings are given to `serve`" if _SETTING.search(str(error)) else ""
            return answer, InputError(f"{error}{advice}")
        advice = "once that is mended, the same command goes on" if is_short else f"see {path}"
        return answer, RunError(f"{describe(error)}; {advice}")
