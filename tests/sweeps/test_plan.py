from pathlib import Path

import pytest

from fl_lightning import InputError
from fl_lightning.reports.runs import find_runs
from fl_lightning.settings.files import shipped_sweeps
from fl_lightning.settings.reader import read_config
from fl_lightning.sweeps.file import read_sweep
from fl_lightning.sweeps.folders import write_manifest
from fl_lightning.sweeps.plan import plan, shard_of
from fl_lightning.sweeps.slot import gpus_of_slots
from tests.reports.made_up import made_up

GRID = """[grid]
seed = [0, 1]
"train.lr" = [0.1, 0.01]
[cases.data]
IID = {}
Skewed = { data.partition = "dirichlet", data.alpha = 0.1 }
"""


def planned(text, overrides=None):
    Path("mine.toml").write_text(f'base = "digits"\n{text}', encoding="utf-8")
    return plan(read_sweep("mine.toml"), overrides or {})


def test_cases_and_grid_are_crossed_seed_by_seed():
    runs = planned(GRID)
    assert [run.name for run in runs[:5]] == [
        "iid_lr-0.1_seed-0",
        "iid_lr-0.01_seed-0",
        "skewed_lr-0.1_seed-0",
        "skewed_lr-0.01_seed-0",
        "iid_lr-0.1_seed-1",
    ]
    assert (len(runs), runs[-1].labels) == (8, {"data": "Skewed", "train.lr": "0.01"})
    expected = {"seed": 1, "train.lr": 0.01, "data.partition": "dirichlet", "data.alpha": 0.1}
    assert runs[-1].config.to_dict() == read_config("digits", expected).to_dict()


def test_an_override_replaces_a_grids_values_and_keeps_the_folder_names():
    runs = planned(GRID, {"seed": [1, 7], "train.lr": 0.01, "train.rounds": 2})
    assert [(run.config.seed, run.config.train.rounds) for run in runs[1:3]] == [(1, 2), (7, 2)]
    assert {run.name for run in runs[:2]} < {run.name for run in planned(GRID)}
    with pytest.raises(InputError, match=r"data.alpha is set by \[cases.data\]"):
        planned(GRID, {"data.alpha": 5})


def test_one_list_is_one_value_of_a_key_that_takes_lists():
    grid = "[grid]\nmodel.widths = [[4, 8], [8, 8]]"
    assert [run.config.model.widths for run in planned(grid, {"model.widths": [2, 3]})] == [(2, 3)]


def test_labels_that_spell_the_same_folder_are_kept_apart_and_inside():
    runs = planned('[cases."../a"]\ntrain.lr = 1\n[cases."A"]\ntrain.lr = 2')
    assert len({run.name for run in runs}) == 2
    assert all(run.name.startswith("a_seed-0_") for run in runs)


def test_shards_cover_every_run_once_from_zero_or_from_one():
    runs = planned(GRID)
    for indices in ([0, 1, 2], [1, 2, 3]):
        names = [run.name for i in indices for run in shard_of(runs, f"{i}/3")]
        assert sorted(names) == sorted(run.name for run in runs)
    for wrong in ("4/3", "0/0", "2", "-1/3"):
        with pytest.raises(InputError, match="must be I/N"):
            shard_of(runs, wrong)


def test_slots_take_the_visible_gpus_in_turn(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert gpus_of_slots(3, 2) == ["4", "6", "4"]
    assert gpus_of_slots(2, 0) == [None, None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[grid]\ntrain.lr = 0.1", "takes a list of values"),
        ("[grid]\ntrain.lr = [0.1, 0.1]", "this value twice"),
        ("[grid]\ntrain.lrr = [0.1]", "unknown setting train.lrr in mine.toml"),
        ("[grid]\nmethod.bits = [4, 99]", r"between 2 and 8 \(run: method.bits=99\)"),
        ("[train]\nrounds = 3", r"go under \[set\]"),
        ("[cases.method]\nA = 1\nB = {}", "a case is a label and a table"),
        ("format = 2", "upgrade it"),
    ],
)
def test_a_slip_is_named(text, message):
    with pytest.raises(InputError, match=message):
        planned(text)


def test_a_config_and_a_sweep_are_not_taken_for_each_other():
    with pytest.raises(InputError, match="is a sweep, not a config"):
        read_config(shipped_sweeps()["digits"])
    Path("job.toml").write_text("seed = 1")
    with pytest.raises(InputError, match="is not a sweep"):
        read_sweep("job.toml")


def test_a_name_of_the_other_kind_or_none_is_told_apart_from_a_slip():
    with pytest.raises(InputError, match="cifar10 is a config, not a sweep"):
        read_sweep("cifar10")
    with pytest.raises(InputError, match="`fl-lightning sweep study/split`"):
        read_config("study/split")
    Path("mine.toml").write_text('base = ""')
    with pytest.raises(InputError, match=r"mine.toml: the config's name is empty"):
        read_sweep("mine.toml")


def test_a_grids_values_need_no_brackets():
    runs = planned(GRID, {"seed": "3, 4", "train.lr": "0.5"})
    assert {(run.config.seed, run.config.train.lr) for run in runs} == {(3, 0.5), (4, 0.5)}


def test_a_seed_left_out_of_a_changed_sweep_is_outdated():
    write_manifest(
        Path("runs"), read_sweep("digits"), planned("[grid]\nseed = [0, 1]", {"train.rounds": 1})
    )
    made_up("seed-1", [0.5], {"seed": 1})

    def status(rounds):
        runs = planned("[grid]\nseed = [0]", {"train.rounds": rounds})
        write_manifest(Path("runs"), read_sweep("digits"), runs)
        return find_runs([Path("runs")])[0][-1].status.partition(":")[0]

    assert [status(1), status(2), status(1)] == ["finished", "outdated", "finished"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('base = "~\\u0000"', "no config can be named"),
        ("base = 'digits'\n[grid]\n" + "".join(f"k{n} = [1, 2]\n" for n in range(900)), "too many"),
    ],
    ids=["null", "axes"],
)
def test_an_extreme_sweep_is_refused(text, message, tmp_path):
    (tmp_path / "extreme.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        plan(read_sweep("extreme.toml"), {})


def test_a_date_under_report_is_kept_as_text(tmp_path):
    (tmp_path / "dated.toml").write_text("base = 'digits'\nreport.baseline = 2024-01-31")
    assert read_sweep("dated.toml").report == {"baseline": "2024-01-31"}
