"""What a new run or sweep is told: that Ray is missing, or that a setting has no effect."""

import sys
from pathlib import Path

import pytest

import fl_lightning
from fl_lightning import InputError
from fl_lightning.data.federation import load_federation
from fl_lightning.flower.simulation.backend import BackendConfig
from fl_lightning.flower.simulation.project import Project
from fl_lightning.flower.simulation.runner import run_app, run_ours
from fl_lightning.models.inspection import inspect_model
from fl_lightning.settings.files import shipped_configs
from fl_lightning.settings.reader import (
    parse_overrides,
    read_config,
    read_new_config,
    review_new_runs,
)
from fl_lightning.sweeps.checks import check
from fl_lightning.sweeps.file import read_sweep
from fl_lightning.sweeps.plan import plan
from tests.jobs import SMALL, small_run, words

OWN_OPTIMIZER = """
import lightning, torch
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 10)
    def forward(self, images): return self.layer(images.flatten(1))
    def training_step(self, batch): return self(batch[0]).sum()
    def configure_optimizers(self): return torch.optim.Adam(self.parameters())
"""


@pytest.fixture
def no_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)


def warned(caplog):
    return [message.partition(" has no effect: ")[0] for message in caplog.messages]


def sweep(text, overrides=None):
    Path("sweep.toml").write_text(f'base = "digits"\n{text}')
    return plan(read_sweep("sweep.toml"), overrides or {})


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ("train.server_lr=0.1", "method.name=sfl"),
        ("model.cut=1", "method.name=sfl"),
        ("model.widths=8 model.name=vgg11", "model.name=cnn"),
        ("model.init=0.01 model.name=mlp", "model.name=cnn"),
        ("data.alpha=0.5", "data.partition=dirichlet"),
        ("data.image_size=8", "data.name=folder"),
        ("data.root=images", "data.name=mnist"),
        ("engine.workers=2 engine.name=local", "engine.name=ray"),
        ("train.round_timeout=9 engine.name=local", "engine.name=ray"),
        ("method.entropy=true method.name=sfl", "method.front_bits=8"),
        ("method.count_floor=2 method.name=sfl method.tau=0", "method.tau=1"),
        ("method.w2n=false method.name=heterosfl method.channels=4,4", "method.channels=2,4"),
        ("method.theta=0.2 method.name=heterosfl method.alpha=0", "method.alpha=1"),
        ("method.psi=0.5 method.name=dadaquant method.min_bits=4", "method.max_bits=5"),
    ],
)
def test_a_warning_names_the_setting_that_would_give_one_an_effect(given, remedy, caplog):
    read_new_config("digits", parse_overrides(given.split()))
    assert warned(caplog) == [given.partition("=")[0]]
    assert remedy.partition("=")[0] in caplog.text
    caplog.clear()
    read_new_config("digits", parse_overrides([*given.split(), remedy]))
    assert not caplog.messages


def test_only_what_the_user_chose_is_warned_of(caplog):
    for name in shipped_configs():
        read_new_config(name, {"method.name": "fedavg", "data.partition": "iid"})
    Path("resolved.toml").write_text(read_config("digits").to_toml())
    read_new_config("resolved.toml", {"engine.name": "local"})
    assert not caplog.messages
    Path("resolved.toml").write_text(read_config("digits", {"data.alpha": 0.1}).to_toml())
    Path("own.toml").write_text("data.alpha = 0.5")
    read_new_config("resolved.toml", {})
    read_new_config("own.toml", {})
    assert warned(caplog) == ["data.alpha", "data.alpha"]


def test_a_sweep_warns_once_of_what_no_run_uses(caplog):
    runs = sweep("set = {data.alpha = 1, train.server_lr = 1}\ngrid.method.name = ['sfl', 'topk']")
    review_new_runs([run.config for run in runs])
    assert warned(caplog) == ["data.alpha"]


def test_a_model_with_its_own_optimizer_ignores_the_learning_rate(caplog):
    Path("net.py").write_text(OWN_OPTIMIZER)
    job = SMALL | {"model.name": "net.py:Net", "train.lr": 0.5}
    for is_new in (False, True):
        config = read_config("digits", job, is_new=is_new)
        inspect_model(config, load_federation(config))
    assert warned(caplog) == ["train.lr"]
    caplog.clear()
    list(check(sweep("grid.seed = [0, 1]", job), Path("out"), 1))
    del job["model.name"]
    list(check(sweep("grid.model.name = ['net.py:Net', 'cnn']", job), Path("out"), 1))
    assert warned(caplog) == ["train.lr"]


def test_without_ray_the_default_engine_is_local_and_one_line_says_so(no_ray, caplog):
    configs = [run.config for run in sweep("grid.seed = [0, 1]")]
    assert [config.engine.name for config in configs] == ["local", "local"]
    read_new_config("digits", {"engine.name": "local"})
    assert not caplog.messages  # reports plan sweeps too
    review_new_runs(configs)
    assert len(caplog.messages) == 1
    assert "Ray is not installed" in caplog.text


@pytest.mark.parametrize("asked", [{"engine.name": "ray"}, {"engine.address": "auto"}])
def test_without_ray_asking_for_it_is_refused(no_ray, asked):
    with pytest.raises(InputError, match=r"Ray is not installed.*engine\.name=local"):
        read_new_config("digits", asked)


def test_without_ray_a_run_stored_with_it_says_how_to_resume(no_ray):
    stored = small_run({"train.rounds": 1}, out="run").folder / "config.toml"
    stored.write_text(stored.read_text().replace('name = "local"', 'name = "ray"'))
    with pytest.raises(InputError, match=r"give engine\.name=local"):
        fl_lightning.resume("run", {"train.rounds": 2})
    resumed = fl_lightning.resume("run", {"train.rounds": 2, "engine.name": "local"})
    assert resumed.summary["rounds"] == 2


def test_without_ray_flower_simulation_runs_only_our_app(no_ray, caplog):
    job = {key: value for key, value in SMALL.items() if key != "engine.name"}
    project = Project(Path(), {}, {"set": " ".join(words(job)), "out": "run"})
    run_ours(project, 3, BackendConfig.parse(""))
    assert caplog.text.count("Ray is not installed") == 1
    assert Path("run/model.safetensors").exists()
    with pytest.raises(InputError, match="needs Ray, which is not installed"):
        run_app(project, 3, BackendConfig.parse(""), 1)
