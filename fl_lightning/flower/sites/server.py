"""The server of real sites, from their first meeting to their parting. It has no data."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from fl_lightning.codecs.payload import Payload, write_plain
from fl_lightning.data.agreement import agreed_plan, agreed_task
from fl_lightning.data.examples import Examples
from fl_lightning.data.federation import Federation
from fl_lightning.engines.worker import Job
from fl_lightning.errors import InputError, RunError
from fl_lightning.flower.sites.contacts import Letter, Sites
from fl_lightning.flower.sites.engine import SitesEngine, SitesTraining
from fl_lightning.flower.sites.flower_private import OFFLINE_SECONDS
from fl_lightning.flower.sites.jobs import pack_job
from fl_lightning.models.build import build_model
from fl_lightning.models.devices import SHORTAGES
from fl_lightning.models.inspection import model_fingerprint
from fl_lightning.models.scoring import Scoring
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.layout import AGREEMENT
from fl_lightning.runs.result import Result, Row
from fl_lightning.settings.config import Config
from fl_lightning.settings.tasks import Score
from fl_lightning.tasks.spec import TaskSpec
from fl_lightning.training.checkpoints import Checkpoints
from fl_lightning.training.loop import require_startable
from fl_lightning.training.progress import Lines, Loggers, say
from fl_lightning.training.runner import Run
from fl_lightning.units import format_bytes

log = logging.getLogger(__name__)

_ALIKE = ("task", "scoring", "batch_size")


def agree(sites: Sites, config: Config) -> Letter:
    """Return how all sites read their data, and what each has made of the job with it."""
    job, count = {"job": pack_job(config)}, len(sites.contacts)
    while True:  # again, if a site comes back with other data
        outlines = [answer["outline"] for answer in sites.brief([job] * count)]
        plan, misfits = agreed_plan(outlines, config)
        if not misfits:
            briefings = [job | {"outline": outline, "plan": plan} for outline in outlines]
            answers = sites.brief(briefings)
            if not all("statistics" in answer for answer in answers):
                continue
            task = agreed_task(plan, [answer["statistics"] for answer in answers], config)
            answers = sites.brief([briefing | {"task": task} for briefing in briefings])
            if not all("setup" in answer for answer in answers):
                continue
            setups = [answer["setup"] for answer in answers]
            model = model_fingerprint(build_model(config, TaskSpec.from_dict(setups[0]["task"])))
            misfits = {
                site: f"its {what} is not the same as {whose}"
                for site, setup in enumerate(setups)
                for what, whose, is_same in [
                    *((key, "site 0's", setup[key] == setups[0][key]) for key in _ALIKE),
                    (
                        "model",
                        "the server's, in shape or in frozen values",
                        setup["model"] == model,
                    ),
                ]
                if not is_same
            }
            if not misfits:
                return {"outlines": outlines, "plan": plan, "task": task, "setups": setups}
        for site, cause in misfits.items():
            log.warning("site %d does not fit: %s", site, cause)
        sites.dismiss(
            {k: f"this site does not fit: {c}" for k, c in misfits.items()}, is_misfit=True
        )


@dataclass(frozen=True)
class _Agreed(Federation):
    """What the server knows of the sites' data. Its examples are empty."""

    digest: str = ""

    @classmethod
    def of(cls, setups: Sequence[Letter]) -> "_Agreed":
        nothing, bounds = Examples(torch.empty(0), torch.empty(0)), [0]
        for setup in setups:
            bounds.append(bounds[-1] + setup["examples"])
        splits = ["test", "validation"] if any(s["validates"] for s in setups) else ["test"]
        digest = hashlib.sha256("".join(s["fingerprint"] for s in setups).encode()).hexdigest()
        task, held_out = TaskSpec.from_dict(setups[0]["task"]), dict.fromkeys(splits, nothing)
        # The sites do not say whether they have test files, or hold rows out by the seed.
        return cls(task, nothing, tuple(bounds), held_out, test_is_drawn=True, digest=digest)

    def fingerprint(self) -> str:
        return self.digest


class _EveryRound(Checkpoints):
    def due(self) -> bool:
        return True


class _SitesLines(Lines):
    def __init__(self, sites: Sites) -> None:
        super().__init__(runtime="real sites")
        self._contacts = sites.contacts

    def progressed(self, rows: Sequence[Row]) -> None:
        super().progressed(rows)
        for each in self._contacts:
            figure = self._score.text(rows[-1][f"{self._score.name}_client_{each.site}"])
            up, down = (format_bytes(each.bytes[way]) for way in ("uplink", "downlink"))
            say(f"  site {each.site}  {self._score.name} {figure:>5}  up {up:>7}  down {down:>7}")


def read_agreement(run: Path) -> Letter:
    try:
        return dict(json.loads((run / AGREEMENT).read_bytes()))
    except (OSError, ValueError) as error:
        raise InputError(f"the run cannot go on without {run / AGREEMENT}: {error}") from None


def with_agreed_batch_size(config: Config, agreement: Letter) -> Config:
    """It may be that of the loader of a LightningDataModule, which only the sites have seen."""
    if "train.batch_size" in config.chosen:
        return config
    train = config.train.model_copy(update={"batch_size": agreement["setups"][0]["batch_size"]})
    return config.model_copy(update={"train": train})


def run_server(config: Config, folder: RunFolder, sites: Sites) -> Result:
    """Train with the sites, from the start or from the folder's last checkpoint, and part."""
    engine = None
    try:
        agreement = agree(sites, config) if folder.is_new else read_agreement(folder.path)
        folder.write(AGREEMENT, json.dumps(agreement).encode())
        config, setups = with_agreed_batch_size(config, agreement), agreement["setups"]
        common = {"job": pack_job(config), "plan": agreement["plan"], "task": agreement["task"]}
        for contact, outline, setup in zip(
            sites.contacts, agreement["outlines"], setups, strict=True
        ):
            own = {"outline": outline, "fingerprint": setup["fingerprint"], "model": setup["model"]}
            contact.brief_with(common | own)
        federation, scoring = _Agreed.of(setups), setups[0]["scoring"]
        if folder.is_new:
            require_startable(config, federation)
        scoring = Scoring(Score(**scoring["score"]), tuple(scoring["metrics"]), scoring["logged"])
        engine = SitesEngine(Job(config, federation, scratch=folder.scratch), sites, scoring)
        checkpoints, observer = _EveryRound(folder, 0), _SitesLines(sites)
        run = Run(engine, folder, checkpoints, observer, Loggers(), SitesTraining)
        with engine:
            result = run.finish()
    except (InputError, RunError) as error:
        # After a shortage or a timeout they had better wait, since the same command goes on.
        if not (isinstance(error.__cause__, SHORTAGES) or (engine and engine.has_timed_out)):
            cause = "the server has stopped the job; its operator has been told why"
            sites.dismiss(dict.fromkeys(range(len(sites.contacts)), cause), is_misfit=False)
        raise
    _part(engine, folder, write_plain(run.training.models()[""]), len(run.training.rows))
    return result


def _part(engine: SitesEngine, folder: RunFolder, model: Payload, rounds: int) -> None:
    """Give each site the final model. One that is away can fetch it from the same command later."""
    agreement = read_agreement(folder.path)
    ended = agreement["ended"] if agreement.get("rounds") == rounds else []
    left = [site for site in range(len(engine.sites.contacts)) if site not in ended]
    letters = {site: {"kind": "end", "parts": model} for site in left}
    ended += list(engine.ask(letters, enough=0, grace=2 * OFFLINE_SECONDS))
    folder.write(AGREEMENT, json.dumps(agreement | {"ended": ended, "rounds": rounds}).encode())
    for site in sorted({*left} - {*ended}):
        log.warning("site %d has not got the final model; the same command offers it again", site)
