from pathlib import Path

import pytest

from fl_lightning import InputError
from fl_lightning.reports.comparison import Comparison
from fl_lightning.reports.groups import unbeaten
from fl_lightning.reports.measures import read_options
from fl_lightning.reports.panels import panels
from fl_lightning.reports.runs import find_runs
from fl_lightning.reports.tables import tables
from fl_lightning.runs.folder import RunFolder
from tests.reports.made_up import label, made_up

FEDAVG, SKEWED = {"method.name": "fedavg"}, {"data.partition": "dirichlet"}


def compared(**options):
    return Comparison(find_runs([Path("runs")])[0], read_options(options))


def table(**options):
    return {c.title: c.texts for c in tables(compared(**options))["table"].all_columns}


def test_each_measure_by_hand():
    made_up("a", [0.2, None, 0.7, 0.5])
    made_up("b", [0.4, None, 0.5, 0.6], {"seed": 1})
    made_up("c", [0.6, None, 0.6, 0.7], {"seed": 2})
    assert table(target="60%", budget="2.5kB") == {
        "method.name": ["fedbif"],
        "Seeds": ["3"],
        "Accuracy": ["60.0 ± 10.0"],
        "At 2.5 kB": ["40.0 ± 20.0"],
        "Up": ["400 B"],
        "Down": ["3.60 kB"],
        "Saving": ["4.00×"],
        "Link time": ["8.00 s"],
        "Bytes to 60%": ["2.67 ± 1.53 kB"],
        "Time to 60%": ["5.33 ± 3.06 s"],
    }
    assert table(last=2)["Accuracy"] == ["60.0 ± 5.0"]
    assert table(target=0.7)["Time to 70%"] == ["7.00 ± 1.41 s (2 of 3)"]
    assert table(target=0.9)["Bytes to 90%"] == ["not reached"]
    assert table(budget=999)["At 999 B"] == ["over budget"]


def test_a_score_that_the_test_set_picked_is_shown_only_when_asked_for_and_says_so():
    made_up("a", [0.2, 0.7, 0.5])
    made_up("b", [0.3, 0.6, 0.4], {"data.validation": 0.1}, validation_accuracy=[0.1, 0.9, 0.2])
    assert table()["Best by validation"] == ["no validation", "60.0"]
    assert table(measure="peak")["Peak, picked on the test set"] == ["70.0", "60.0"]


def test_a_difference_is_paired_by_seed_and_by_the_other_keys():
    for seed, accuracy in enumerate([0.5, 0.9, 0.1]):
        made_up(f"avg{seed}", [accuracy], FEDAVG | {"seed": seed})
    made_up("bif0", [0.49])
    made_up("bif1", [0.87], {"seed": 1})
    made_up("avg-skewed", [0.3], FEDAVG | SKEWED)
    made_up("bif-skewed", [0.35], SKEWED)
    options = {"rows": "method", "columns": "partition", "measure": "difference"}
    assert table(**options, baseline="FedAvg") == {
        "method.name": ["fedavg", "fedbif"],
        "dirichlet": ["-", "+5.0"],
        "iid": ["-", "-2.0 ± 1.4"],
    }
    assert [(p.title, len(p.series)) for p in panels(compared(**options, baseline="fedavg"))] == [
        ("dirichlet", 2),
        ("iid", 2),
    ]


def test_a_baseline_must_be_one():
    for bits in (2, 10):
        made_up(f"paq{bits}", [bits / 10], {"method.name": "fedpaq", "method.bits": bits})
    made_up("avg", [0.5], FEDAVG)
    with pytest.raises(InputError, match=r"as in --baseline 'fedpaq,method.bits=2'"):
        table(baseline="fedpaq")
    assert table(baseline="fedpaq,bits=2")["Against fedpaq,bits=2"] == ["+30.0", "-", "+80.0"]
    with pytest.raises(InputError, match="no such runs among fedavg; fedpaq, bits 2"):
        table(baseline="thrift")


def test_runs_that_differ_are_never_averaged_whatever_the_layout():
    made_up("a", [0.1], {"train.lr": 0.5})
    made_up("b", [0.3], {"engine.workers": 7})
    made_up("c", [0.5], {"seed": 1})
    assert table(columns="method") == {
        "train.lr": ["0.1", "0.5"],
        "fedbif": ["40.0 ± 14.1", "10.0"],
    }


def test_only_whole_finished_runs_count_and_each_once():
    made_up("a", [0.5, 0.5])
    made_up("again", [0.5, 0.5])
    made_up("stopped", [0.1, 0.1], {"seed": 1}, status="interrupted")
    cut = made_up("cut", [0.1, 0.1], {"seed": 2}) / "metrics.csv"
    cut.write_text(cut.read_text()[:-7])
    (made_up("garbled", [0.1, 0.1], {"seed": 3}) / "summary.json").write_text("{")
    assert table(columns="method") == {"fedbif": ["50.0 †"]}
    assert {run.path.name: run.status.split(":")[0] for run in compared().left_out} == {
        "again": "repeated",
        "stopped": "unfinished",
        "cut": "damaged",
        "garbled": "damaged",
    }


def test_the_frontier_keeps_what_nothing_beats():
    assert unbeaten([(9, 5), (1, 2), (4, 5), (1, 1), (5, 3), (20, 6)]) == [(1, 2), (4, 5), (20, 6)]


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("target", "55", 0.55),
        ("target", "1%", 0.01),
        ("budget", "1 MiB", 2**20),
        ("budget", "2e6", 2e6),
        ("budget", "1.5g", 1.5e9),
        ("budget", "5Mb", 5e6),
        ("budget", "20_000", 2e4),
    ],
)
def test_figures_are_read_as_people_write_them(name, text, value):
    assert getattr(read_options({name: text}), name) == value


@pytest.mark.parametrize(
    "given",
    [
        {"target": "101"},
        {"budget": "-1"},
        {"budget": "1,5MB"},
        {"budget": "1e999"},
        {"target": "nan"},
        {"last": "0"},
        {"measure": "at-budget"},
    ],
    ids=str,
)
def test_a_senseless_option_is_named(given):
    with pytest.raises(InputError, match=f"^--{next(iter(given))} "):
        read_options(given)


def test_a_split_runs_saving_is_not_passed_off_as_one_over_fedavg():
    made_up("a", [0.5], FEDAVG)
    assert tables(compared())["table"].notes == []
    split = RunFolder(made_up("b", [0.5], {"method.name": "idbl"}))
    split.write_summary(split.read_summary() | {"activation_reductions": [32, 32]})
    assert "over sfl" in tables(compared())["table"].notes[0]
    assert tables(compared(measure=["accuracy"]))["table"].notes == []


def test_iid_runs_are_not_headed_by_the_alpha_that_they_never_used():
    made_up("a", [0.5])
    made_up("b", [0.3], SKEWED | {"data.alpha": 0.5})
    made_up("c", [0.4], FEDAVG)
    assert table(columns="data.alpha", baseline="fedavg") == {
        "method.name": ["fedavg", "fedbif"],
        "iid / Accuracy": ["40.0", "50.0"],
        "iid / Against fedavg": ["-", "+10.0"],
        "alpha 0.5 / Accuracy": ["", "30.0"],
        "alpha 0.5 / Against fedavg": ["", "-"],
    }


def test_labelled_and_plain_runs_each_find_their_own_baseline():
    for name, accuracy in {"a": 0.5, "b": 0.4, "c": 0.3, "d": 0.1}.items():
        made_up(
            name, [accuracy], {"train.lr": 1 + (name in "cd")} | (FEDAVG if name in "ac" else {})
        )
    label({"a": "FedAvg", "b": "Ours"})
    assert set(table(baseline="fedavg")["Against fedavg"]) == {"-", "-10.0", "-20.0"}


def test_long_labels_stay_apart_in_a_legend():
    for index in range(3):
        made_up(str(index), [0.5], {"train.lr": index + 1})
    label({str(index): f"{'x' * 40}{index}{'y' * 40}" for index in range(3)})
    (panel,) = panels(compared())
    assert len({style["label"] for _, style in panel.series}) == 3
