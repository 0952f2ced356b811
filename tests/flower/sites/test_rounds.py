"""Whole runs of a server and its sites, with all but the network."""

import errno
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import fl_lightning
from fl_lightning.flower.sites import site as site_module
from fl_lightning.flower.sites.jobs import pack_job
from fl_lightning.models.personal import model_of
from fl_lightning.settings.methods import METHODS
from tests.flower.sites.hospitals import (
    JOB,
    Federation,
    patients,
    simulated,
    watchful_job,
    write_tables,
)
from tests.jobs import SMALL, outcome, small_run

QUICK = ("thrift", "fedbif", "sparseloco", "heterosfl")
"""One method of each kind of state."""
COSTS = ("train_loss", "uplink_bytes", "downlink_bytes")


def model(folder):
    return Path(folder, "model.safetensors").read_bytes()


def assert_same(result, expected, columns=COSTS):
    assert model(result.folder) == model(expected.folder)
    for row, wanted in zip(result.metrics, expected.metrics, strict=True):
        assert [row[key] for key in columns] == pytest.approx([wanted[key] for key in columns])
    assert result.score == pytest.approx(expected.score)


def once(site, kind, round_, act):
    left = [act]

    def mishap(federation, own, letter, stop):
        is_due = (own, letter["kind"], letter.get("round")) == (site, kind, round_)
        return is_due and left and left.pop()(federation, own)

    return mishap


def restart(federation, site):
    federation.start(site)
    return True


def kill_the_server(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "method",
    [m if m in QUICK else pytest.param(m, marks=pytest.mark.slow) for m in METHODS],
)
def test_every_method_gives_the_simulations_result_though_all_restart_in_a_round(method):
    job = {"method.name": method, "model.widths": [16, 8], "train.keep_optimizer": True}
    job |= {"train.optimizer": "adamw", "train.lr": 0.01}
    with pytest.raises(KeyboardInterrupt):
        Federation(SMALL | job, (), once(2, "test", 2, kill_the_server)).serve()
    result = Federation(SMALL | job, (), once(1, "train", 3, restart)).serve()
    assert_same(result, small_run(job))
    assert model("state-0") == model("run")


@pytest.mark.parametrize(
    "job",
    [
        {"task.metrics": ["accuracy", "f1"], "data.validation": 0.2, "data.train_size": 250},
        {"data.target": "dose", "task.metrics": ["rmse", "mae", "r2"], "data.ignore": "outcome"},
    ],
)
def test_sites_with_their_own_tables_give_every_figure_of_a_simulation_on_all_rows(job):
    write_tables()
    job = job | {"method.name": "fedavg"}
    result, expected = Federation(JOB | job).serve(), simulated(job)
    assert result.summary["task"] == expected.summary["task"]
    assert result.metrics[0].keys() == expected.metrics[0].keys()
    assert_same(result, expected, result.metrics[0].keys() - {"wall_seconds"})


def test_testing_sends_no_model_but_the_last():
    write_tables()
    federation = Federation(JOB | {"method.name": "thrift", "model.widths": [64, 64]})
    result = federation.serve()
    parts = [data for _, letter in federation.sent for data in letter.get("parts", {}).values()]
    last_model = 3 * 4 * result.summary["parameters"]
    assert sum(len(data) for data in parts if data) == result.downlink_bytes + last_model


def test_each_site_ends_with_its_own_personal_layers():
    write_tables()
    job = {"method.name": "thrift"}
    names = list(safetensors.torch.load(model(simulated({"train.rounds": 1}).folder)))
    job["model.local"] = max(names).rpartition(".")[0]
    result, expected = (
        Federation(JOB | job, mishap=once(0, "train", 2, restart)).serve(),
        simulated(job),
    )
    everyones = safetensors.torch.load(model(expected.folder))
    for site in range(3):
        own = safetensors.torch.load(model(f"state-{site}"))
        torch.testing.assert_close(own, model_of(site, everyones), rtol=0, atol=0)
    assert len(safetensors.torch.load(model("run"))) == len(names) - 2
    assert result.score == pytest.approx(expected.score)


def test_a_buffer_goes_on_without_a_slow_site_and_takes_its_reply_after_a_restart():
    write_tables()
    job = JOB | {"method.name": "thrift", "train.buffer": 2, "train.rounds": 6}
    folded = threading.Event()

    def stuck(federation, site, letter, stop):
        if (site, letter["kind"]) == (2, "train"):
            return stop.wait()
        return letter.get("round") == 3 and kill_the_server()

    def first_in(federation, site, letter, stop):
        if letter["kind"] == "train" and site == 2:
            folded.set()
        return letter["kind"] == "train" and not folded.wait()

    with pytest.raises(KeyboardInterrupt):
        Federation(job, mishap=stuck).serve()
    assert json.loads(Path("run/summary.json").read_text())["replies"] == [2, 2, 0]
    federation = Federation(job, mishap=first_in)
    replies = federation.serve().summary["replies"]
    assert sum(replies) == 12
    assert replies[2] > 0
    assert next(it["round"] for k, it in federation.sent if k == 2 and "round" in it) == 1


def test_a_round_goes_on_without_a_site_that_stays_away_and_does_not_wait_twice(caplog):
    def leave(federation, site):
        federation.sessions[site] = None
        return True

    job = SMALL | {"method.name": "thrift"}
    with pytest.raises(KeyboardInterrupt):
        Federation(job, (), once(0, "train", 2, kill_the_server)).serve()
    job["train.round_timeout"] = 1
    result = Federation(job, (), once(1, "train", 2, leave)).serve()
    assert result.summary["replies"] == [3, 1, 3]
    assert "round 3: no reply from site 1" in caplog.text
    assert "site 1 has not got the final model" in caplog.text
    Federation(job, ()).serve()
    assert model("state-1") == model("run")


def test_a_site_that_has_lost_its_state_goes_on(caplog):
    def wipe(federation, site):
        shutil.rmtree(f"state-{site}")
        return restart(federation, site)

    job = {"method.name": "signsgd"}
    result = Federation(SMALL | job, (), once(1, "train", 2, wipe)).serve()
    assert "has lost this site's memory" in caplog.text
    assert outcome(result.folder)[1] == outcome(small_run(job).folder)[1]


def test_a_site_with_a_full_disk_is_waited_for(monkeypatch, caplog):
    def fill(*_):
        def refuse(*_):
            raise OSError(errno.ENOSPC, "No space left on device", "PLANTED")

        monkeypatch.setattr(site_module.StateFolder, "save", refuse)

    def mishap(federation, site, letter, stop):
        if site in federation.errors:
            monkeypatch.setattr(site_module.StateFolder, "save", save)
            threading.Timer(0.05, federation.start, [site]).start()
            assert "the same command goes on" in str(federation.errors.pop(site))
        return filling(federation, site, letter, stop)

    save, filling = site_module.StateFolder.save, once(0, "test", 1, fill)
    job = {"method.name": "thrift"}
    assert_same(Federation(SMALL | job, (), mishap).serve(), small_run(job))
    assert "has stopped: its disk is full" in caplog.text


def test_a_site_that_comes_back_with_other_data_is_turned_away(caplog):
    def swap(federation, site):
        patients(1).assign(dose=1.5).to_csv("1.csv", index=False)
        return restart(federation, site)

    write_tables()
    with pytest.raises(KeyboardInterrupt):
        Federation(mishap=once(0, "train", 2, kill_the_server)).serve()
    job = JOB | {"train.round_timeout": 1}
    assert Federation(job, mishap=once(1, "train", 2, swap)).serve().summary["replies"] == [3, 1, 3]
    assert "site 1 has stopped: this invitation began the run with other data" in caplog.text


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda table: table.drop(columns=["age", "ward"]), "no column age; it has no column ward"),
        (lambda table: table.assign(ward=1), "column ward holds numbers, and the other sites' cat"),
        (lambda table: table.assign(outcome=table.dose), 'its task is "regression"'),
        (lambda table: table.assign(outcome=table.outcome.str.title()), "Ill for ill, Well for"),
        (lambda table: table.assign(outcome=table.index % 2), "are 0, 1, and the other sites' fr"),
    ],
)
def test_a_site_that_does_not_fit_is_told_why_before_the_first_round(spoil, cause):
    def mend(federation, site, letter, stop):
        if letter["kind"] == "stop":
            write_tables()
            threading.Timer(0.05, federation.start, [site]).start()

    write_tables([spoil(patients(0)), patients(1), patients(2)])
    federation = Federation(JOB | {"train.rounds": 1}, mishap=mend)
    assert federation.serve().summary["replies"] == [1, 1, 1]
    assert list(federation.errors) == [0]
    assert cause in str(federation.errors[0])


def test_a_column_to_ignore_must_be_at_some_site_and_unshared_categories_are_named(caplog):
    write_tables([patients(0).assign(ward="a"), *(patients(k).assign(note="x") for k in (1, 2))])
    with pytest.raises(fl_lightning.InputError, match="no site has a column nose"):
        Federation(JOB | {"data.ignore": "nose"}).serve()
    summary = Federation(JOB | {"data.ignore": "note", "train.rounds": 1}).serve().summary
    assert [each["name"] for each in summary["task"]["columns"]] == ["age", "dose", "ward"]
    assert "site 0 shares no category of the column ward: it has a" in caplog.text
    assert "site 1 shares no" not in caplog.text


def test_data_that_is_mended_during_the_first_round_is_trained_on():
    write_tables(
        [patients(0).assign(outcome=lambda t: t.outcome[::-1].values), *map(patients, (1, 2))]
    )
    with pytest.raises(KeyboardInterrupt):
        Federation(JOB | {"train.rounds": 1}, mishap=once(0, "train", 1, kill_the_server)).serve()
    write_tables()
    assert_same(Federation(JOB | {"train.rounds": 1}).serve(), simulated({"train.rounds": 1}))


def test_a_site_runs_no_mended_code_in_the_process_that_ran_the_old():
    write_tables()
    federation = Federation(watchful_job())
    (site, _), job = federation.sites[0], pack_job(federation.config)
    site.job({"job": job})
    with pytest.raises(fl_lightning.InputError, match="code has changed; start `join` again"):
        site.job({"job": job | {"files": job["files"] | {"0/more.py": b""}}})


def test_a_validation_step_runs_on_the_sites_own_rows_as_in_a_simulation():
    write_tables()
    pooled = watchful_job() | {"data.root": "all.csv", "data.client_column": "site"}
    assert_same(Federation(watchful_job()).serve(), fl_lightning.run("digits", pooled))


def test_no_cell_file_name_rare_category_or_traceback_reaches_the_server(caplog):
    tables = [patients(site).assign(name=lambda t: "PLANTED" + t.patient_id) for site in range(3)]
    for table in tables:  # of people with many rows each
        table["visit_id"] = table["Patient Name"] = "PLANTED" + (table.index // 20).astype(str)
    tables[0].loc[:3, ["ward", "outcome"]] = "PLANTED-RARE"
    tables[1]["only_here"], tables[2]["sparse"] = "PLANTED", np.nan
    tables[0]["sparse"] = tables[1]["sparse"] = np.nan
    tables[2].loc[:2, "sparse"] = 987654321
    write_tables(tables)
    tables[1].astype(object).assign(dose=[*tables[1].dose[1:], "PLANTED"]).to_csv("PLANTED.csv")
    Path("own.py").write_text(
        "from pathlib import Path\nfrom torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def __init__(self): super().__init__(6, 3)\n"
        "    def forward(self, x):\n"
        "        if Path('run/checkpoint').exists():\n"
        "            raise type('plant'.upper() + 'ED', (KeyError,), {})(x)\n"
        "        return super().forward(x)\n"
    )

    def mend(federation, site, letter, stop):
        if letter["kind"] == "job" and site in federation.errors and federation.roots[1] != "1.csv":
            federation.roots[site] = f"{site}.csv"
            threading.Timer(0.05, federation.start, [site]).start()

    job = {key: value for key, value in JOB.items() if key != "model.widths"}
    federation = Federation(
        job | {"model.name": "own.py:Net"}, ["0.csv", "PLANTED.csv", "2.csv"], mend
    )
    with pytest.raises(fl_lightning.RunError, match=r"round 2: site \d failed: KeyError; its own"):
        federation.serve()
    logs = "".join(path.read_text() for path in Path().glob("state-*/site.log"))
    assert all(text in logs for text in ("PLANTED.csv", "has 'PLANTED'", "PLANTED: tensor"))
    files = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    for mark in (b"PLANTED", b"987654321", b"Traceback", b"P0-"):
        assert not any(mark in data for data in [*federation.received, *files])
    assert "so they are left out: PLANTED-RARE" in caplog.text  # in the site's own log
    assert "the column name is left out" in caplog.text


@pytest.mark.parametrize("source", ["npz", "own.py:data"])
def test_sites_agree_on_the_classes_and_pixels_of_images(source):
    shades = {0: [0], 1: [1, 2], 2: [0, 2]}
    for site, classes in shades.items():
        labels = np.resize(classes, 20)
        pixels = np.broadcast_to(100 * labels[:, None, None], (20, 4, 4)).astype("u1")
        tests = {"x_test": pixels[:6], "y_test": labels[:6]} if site else {}
        np.savez(str(site), x_train=pixels, y_train=labels, **tests)
    Path("own.py").write_text(
        "import numpy as np, torch\n"
        "def data(root):\n"
        "    arrays = np.load(root)\n"
        "    x, y = (torch.tensor(arrays[name]) for name in ('x_train', 'y_train'))\n"
        "    return torch.utils.data.TensorDataset(x / 100 - 1, y)\n"
    )
    job = {key: value for key, value in JOB.items() if key != "data.target"}
    job |= {"data.name": source, "method.name": "fedavg", "train.rounds": 12, "train.lr": 0.3}
    job |= {"train.evaluate_every": 12, "train.local_steps": 3}
    summary = Federation(job, ["0.npz", "1.npz", "2.npz"]).serve().summary
    assert summary["task"]["classes"] == ["0", "1", "2"]
    assert summary["worst_accuracy"] == 1
    if source == "npz":  # 16 black images at the first site, which holds 4 out
        assert summary["task"]["mean"] == [pytest.approx((10 * 100 + 20 * 200) / 56 / 255)]


def test_patience_ends_with_a_test_of_the_model_itself_and_a_run_can_be_extended():
    write_tables()
    job = {"method.name": "thrift", "data.validation": 0.2, "train.lr": 1e-3}
    stopped = Federation(JOB | job | {"train.patience": 1, "train.rounds": 9}).serve()
    rounds = stopped.summary["rounds"]
    assert rounds < 9
    assert stopped.metrics[-1]["loss"] == pytest.approx(
        simulated(job | {"train.rounds": rounds}).metrics[-1]["loss"], rel=1e-6
    )
    job["train.rounds"] = rounds + 1
    assert_same(Federation(JOB | job).serve(), simulated(job))
    assert model("state-0") == model("run")


def test_labels_in_lists_are_pooled_over_sites_that_each_have_only_some():
    tables = [patients(site) for site in range(3)]
    write_tables([t.assign(outcome=t.outcome + "|" + t.ward).drop(columns="ward") for t in tables])
    job = {"task.name": "multilabel", "task.metrics": ["f1", "accuracy"], "method.name": "fedavg"}
    assert_same(Federation(JOB | job).serve(), simulated(job), ["f1", "accuracy", "loss"])


def test_a_lightning_module_and_its_datamodule_test_themselves_at_each_site():
    Path("own.py").write_text(
        "import lightning as L, torch\n"
        "from torch.utils.data import DataLoader, TensorDataset\n"
        "class Data(L.LightningDataModule):\n"
        "    def __init__(self, root):\n"
        "        super().__init__()\n"
        "        x = torch.linspace(-1, 1, 10 * int(root.name))[:, None]\n"
        "        self.rows = TensorDataset(x, (x[:, 0] > 0).float())\n"
        "    def train_dataloader(self): return DataLoader(self.rows, 7)\n"
        "    test_dataloader = train_dataloader\n"
        "class Net(L.LightningModule):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.layer = torch.nn.Linear(1, 1)\n"
        "    def forward(self, x): return self.layer(x)\n"
        "    def training_step(self, batch):\n"
        "        loss = torch.nn.functional.binary_cross_entropy_with_logits\n"
        "        return loss(self(batch[0])[:, 0], batch[1])\n"
        "    def test_step(self, batch): self.log('gap', 2.0)\n"
        "    def configure_optimizers(self): return torch.optim.Adam(self.parameters(), 0.3)\n"
    )
    job = {"data.name": "own.py:Data", "model.name": "own.py:Net", "data.clients": 2}
    job |= {"method.name": "fedavg", "train.rounds": 4, "engine.device": "cpu"}
    result = Federation(job, ["2", "3"]).serve()
    assert result.summary["config"]["train"]["batch_size"] == 7
    assert result.summary["gap"] == 2
    assert result.accuracy > 0.8
