"""Three sites' tables, and a federation within this process."""

import threading
import time
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd

import fl_lightning
from fl_lightning.codecs.trees import dump_tree, load_tree
from fl_lightning.flower.sites.contacts import Sites
from fl_lightning.flower.sites.invitations import Invitation
from fl_lightning.flower.sites.server import run_server
from fl_lightning.flower.sites.site import Site, StateFolder, answer_to
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.layout import checkpoint_paths
from fl_lightning.settings.reader import read_config
from fl_lightning.training.runner import computing

JOB = {"data.name": "csv", "data.clients": 3, "data.target": "outcome", "model.name": "mlp"}
JOB |= {"model.widths": [16, 8], "train.rounds": 3, "engine.name": "local", "engine.device": "cpu"}


def patients(site, rows=None):
    """Only the last site has a ward C, or a third outcome, and only the first has gaps."""
    rng, rows = np.random.default_rng(site), rows or 90 + 30 * site
    age, dose = rng.normal(50 + 10 * site, 9, rows).round(), rng.normal(2, 1, rows).round(2)
    outcome = np.where(dose + rng.normal(0, 0.3, rows) > 2, "well", "ill")
    wards = [0.75, 0.25, 0] if site < 2 else [0.5, 0.25, 0.25]
    return pd.DataFrame(
        {
            "patient_id": [f"P{site}-{row}" for row in range(rows)],
            "age": np.where((site == 0) & (rng.random(rows) < 0.1), np.nan, age),
            "dose": dose,
            "ward": rng.choice(["B", "A", "C"], rows, p=wards),
            "outcome": np.where((site == 2) & (age > 78), "frail", outcome),
        }
    )


def write_tables(tables=None):
    tables = tables or [patients(site) for site in range(3)]
    for site, table in enumerate(tables):
        table.to_csv(f"{site}.csv", index=False)
    pooled = pd.concat([table.assign(site=site) for site, table in enumerate(tables)])
    pooled.to_csv("all.csv", index=False)


WATCHFUL = """
import lightning as L, torch
class Net(L.LightningModule):
    '''Its rate follows the validation loss, so its model shows which rows that was on.'''
    def __init__(self, input_shape, num_classes):
        super().__init__()
        self.layer = torch.nn.Linear(input_shape[0], num_classes)
    def forward(self, x): return self.layer(x)
    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])
    def validation_step(self, batch): self.log("val_loss", self.training_step(batch))
    def on_train_epoch_end(self):
        loss = float(self.trainer.callback_metrics["val_loss"])
        self.optimizers().param_groups[0]["lr"] = loss / 9
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
"""


def watchful_job():
    Path("own.py").write_text(WATCHFUL)
    job = {"model.name": "own.py:Net", "method.name": "fedavg", "data.validation": 0.2}
    job |= {"train.rounds": 1, "train.local_epochs": 2}
    return {key: value for key, value in JOB.items() if key != "model.widths"} | job


def simulated(job=None):
    pooled = {"data.root": "all.csv", "data.client_column": "site"}
    return fl_lightning.run("digits", JOB | (job or {}) | pooled)


class Federation:
    """Stands in for the SuperLink. `mishap(federation, site, letter, stop)` follows each answer,
    which is lost if it returns true."""

    def __init__(self, job=JOB, roots=("0.csv", "1.csv", "2.csv"), mishap=lambda *_: False):
        self.config, self.roots = read_config("digits", job, is_new=True), list(roots)
        self.mishap, self.received, self.sent, self.errors = mishap, [], [], {}
        self._turn, self._numbers = threading.Lock(), count()
        self.sites, self.sessions = {}, {}
        for site in range(self.config.data.clients):
            self.start(site)

    def start(self, site):
        (folder := Path(f"state-{site}")).mkdir(exist_ok=True)
        invitation = Invitation(site, "", "", f"key {site}")
        overrides = {"data.root": self.roots[site]} if self.roots else {}
        state = StateFolder(folder, invitation)
        self.sites[site] = Site(invitation, state, overrides, lambda *_: None), state
        self.sessions[site] = str(next(self._numbers))

    def session(self, site):
        if self.sessions[site] is None and time.monotonic() > self._last_letter + 10:
            raise AssertionError(f"nothing brings site {site} back: {self.errors}")
        return self.sessions[site]

    def exchange(self, site, session, data, stop):
        with self._turn:  # torch's generators belong to the whole process
            letter = load_tree(data)
            answer, error = answer_to(letter, *self.sites[site])
        self._last_letter = time.monotonic()
        self.sent.append((site, letter))
        self.received.append(reply := dump_tree(answer))
        if error:
            self.errors[site], self.sessions[site] = error, None
        return None if self.mishap(self, site, letter, stop) else reply

    def serve(self):
        Path("run/sites").mkdir(parents=True, exist_ok=True)
        folder = RunFolder(Path("run"), is_new=not checkpoint_paths(Path("run")))
        with computing(self.config):
            return run_server(self.config, folder, Sites(self, len(self.sites)))
