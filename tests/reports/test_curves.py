import pytest

from fl_lightning.reports.groups import saving_at
from fl_lightning.reports.panels import panels
from fl_lightning.reports.tables import tables
from tests.reports.made_up import label, made_up
from tests.reports.test_tables import FEDAVG, SKEWED, compared, table


def three_rates(settings=None, suffix=""):
    """FedAvg sends 100,000 bytes. Thrift saves 10, 100 and 500 times, at 0, 2 and 9 behind."""
    made_up(f"plain{suffix}", [0.60], FEDAVG | (settings or {}), down=99_900)
    for bits, accuracy, down in [(2, 0.60, 9900), (0.3, 0.58, 900), (0.1, 0.51, 100)]:
        own = {"method.name": "thrift", "method.bits": bits} | (settings or {})
        made_up(f"thrift-{bits}{suffix}", [accuracy], own, down=down)


def curves(**options):
    return {c.title: c.texts for c in tables(compared(**options))["curves"].all_columns}


def test_the_saving_at_one_point_behind_is_interpolated_in_the_logarithm():
    three_rates()
    assert curves(baseline="fedavg") == {
        "Method": ["thrift"],
        "Rates": ["3"],
        "Saving at 1 point behind": ["31.6×"],  # halfway from 10 to 100
    }


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([(0.1, 0), (0.01, -0.5)], ("over", 100)),
        ([(0.1, -3), (0.01, -2)], ("under", 10)),
        ([(0.5, -4), (0.1, -0.5), (0.001, -1.5)], ("", 100)),
    ],
    ids=["all within", "none within", "a beaten rate is passed over"],
)
def test_a_curve_is_never_extended_beyond_its_rates(points, expected):
    assert saving_at(points, least=-1) == (expected[0], pytest.approx(expected[1]))


def test_each_job_has_its_own_curve_and_baseline():
    three_rates()
    three_rates(SKEWED, "-skewed")
    found = curves(baseline="fedavg")
    assert sorted(found["Method"]) == ["thrift, dirichlet, alpha 0.5", "thrift, iid"]
    assert found["Saving at 1 point behind"] == ["31.6×", "31.6×"]


def test_fewer_rounds_count_as_a_saving():
    half = FEDAVG | {"uplink.codec": "float16"}
    made_up("plain", [0.6] * 8, FEDAVG)
    made_up("four", [0.6] * 4, half | {"train.local_epochs": 2})
    made_up("one", [0.58], half | {"train.local_epochs": 8})
    label({"plain": "FedAvg", "four": "Long, 4 rounds", "one": "Long, 1 round"})
    found = curves(baseline="FedAvg")
    assert (found["Method"], found["Saving at 1 point behind"]) == (["Long"], ["4.00×"])


def test_a_setting_that_changes_no_bytes_makes_no_curve():
    for lanes in (1, 2):
        made_up(str(lanes), [0.6], {"method.name": "thrift", "method.lanes": lanes})
    assert compared().curves == []


def test_a_curves_rates_share_one_entry_in_the_legend():
    three_rates()
    comparison = compared()
    (panel,) = panels(comparison, comparison.curves)
    assert [style["label"] for _, style in panel.series] == ["fedavg", *["thrift"] * 3]


def test_settings_that_differ_together_follow_the_results():
    other_job = {"data.clients": 4, "model.cut": 1, "train.lr": 0.3, "train.batch_size": 8} | SKEWED
    for name, job in {"a": {}, "b": other_job}.items():
        made_up(name, [0.5], job)
        made_up(f"{name}-fedavg", [0.6], job | FEDAVG)
    titles = list(table())
    assert titles.index("Accuracy") == 3  # after the method, one key for the job, and the seeds
    assert {"data.clients", "train.lr", "train.batch_size", "data.partition"} <= set(titles)
