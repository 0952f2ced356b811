import re

import pytest

from fl_lightning.reports.comparison import Comparison
from fl_lightning.reports.measures import read_options
from fl_lightning.reports.published import published
from fl_lightning.reports.runs import planned_run
from fl_lightning.settings.entries import flatten
from fl_lightning.settings.files import shipped_sweeps
from fl_lightning.settings.methods import METHODS
from fl_lightning.sweeps.file import read_sweep
from fl_lightning.sweeps.plan import plan


def runs_of(name, overrides=None):
    return plan(read_sweep(name), {"seed": 0} | (overrides or {}))


@pytest.mark.parametrize("name", shipped_sweeps())
def test_each_case_is_a_group_and_each_published_figure_belongs_to_one(name):
    sweep, runs = read_sweep(name), runs_of(name)
    groups = Comparison(list(map(planned_run, runs)), read_options(sweep.report)).groups
    assert len({repr(group.settings) for group in groups}) == len(runs)
    for measure in set(sweep.published) - {"source"}:
        ours = sorted(published(group.settings, measure).value for group in groups)
        assert ours == sorted(flatten(sweep.published[measure]).values())


@pytest.mark.parametrize(
    ("name", "nominal"),
    [
        *((f"table-{number}", None) for number in (4, 5, 7, 8)),
        *[("table-6", 256), ("table-9", 32), ("figure-5", 128), ("figure-6", 16), ("groups", 256)],
    ],
)
def test_every_method_has_the_reduction_that_the_appendix_states(name, nominal):
    for run in runs_of(f"heterosfl/{name}"):
        method, model = run.config.method, run.config.model
        stated = nominal or int(re.sub("×", "", run.labels.get("reduction", "1")))
        assert method.nominal_reduction(0, model.cuts()[model.cut]) == stated, run.name


def test_a_figure_is_set_beside_the_papers_settings_and_no_others():
    def figure(overrides):
        runs = {run.name: run for run in runs_of("heterosfl/table-4", overrides)}
        run = runs["256_80-high-end_heterosfl_seed-9"]
        return published(planned_run(run).settings, "accuracy")

    found = figure({"seed": 9, "engine.workers": 3, "data.root": "elsewhere"})
    assert (found.value, found.source) == (82.71, "the HeteroSFL paper, Table 4")
    assert figure({"seed": 9, "presets.heterosfl.encoder_norm": False}) == found
    assert figure({"seed": 9, "train.rounds": 199}) is None
    assert figure({"seed": 9, "data.train_size": 8000}) is None


def test_a_sweep_of_fedbifs_defaults_keeps_its_published_figures():
    defaults = {"model.init": "auto", "presets.fedbif.virtual": "inherit"}
    runs = runs_of("fedbif/table-3", defaults)
    assert {(run.config.model.init, run.config.method.virtual) for run in runs} == {
        ("auto", "inherit")
    }
    figures = [published(planned_run(run).settings, "sparsity").value for run in runs]
    assert figures[:3] == [24.7, 24.1, 24.0]


def test_our_study_covers_every_method():
    runs = [*runs_of("study/whole-model"), *runs_of("study/split")]
    assert {run.config.method.name for run in runs} == set(METHODS)
