import csv
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from fl_lightning.reports.comparison import Comparison
from fl_lightning.reports.measures import read_options
from fl_lightning.reports.plots import _figures, class_counts
from fl_lightning.reports.runs import find_runs
from fl_lightning.reports.tables import tables
from fl_lightning.runs.folder import RunFolder
from tests.jobs import REPOSITORY, small_run
from tests.reports.made_up import label, made_up
from tests.runs.stored import change, stored_run, zeroed
from tests.tasks import jobs as tasks

NAMES = ["=1+1", "<script>a</script> & b_c", r"$\nothing{ | 50%"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for key, value in attributes if key == "src"]

    def handle_data(self, data):
        self.texts.append(data)


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_names_stay_text_in_every_format(cli):
    for index in range(3):
        made_up(str(index), [0.1, 0.5 - index / 4 + 0.25], {"train.lr": index + 1})
    label(dict(zip("012", NAMES, strict=True)))
    status, out, _ = cli("report", "runs", "--baseline", NAMES[0])
    assert status == 0
    assert all(name in out for name in NAMES)

    page = Page("runs/report/index.html")
    assert {*NAMES, "<b>&"} <= set(page.texts)
    assert page.tags.isdisjoint({"script", "b"})
    rows = read_csv("runs/report/table.csv")
    assert [row["case"] for row in rows] == ["'=1+1", *NAMES[1:]]
    assert rows[1]["Against =1+1 (points)"] == "-25.0"
    latex = Path("runs/report/table.tex").read_text()
    assert r"\textless{}script\textgreater{}a\textless{}/script\textgreater{} \& b\_c &" in latex
    assert r"\$\textbackslash{}nothing\{ \textbar{} 50\% &" in latex
    assert r"| \<script\>a\</script\> \& b\_c |" in Path("runs/report/table.md").read_text()


def test_real_runs_give_every_plot_inside_the_page_and_beside_it(cli):
    ours = small_run(out="runs/a")
    small_run({"method.name": "heterosfl", "model.widths": [16, 8]}, out="runs/b")
    assert cli("report", "runs/a", "runs/b", "runs", "--evaluate")[0] == 0
    for name in ("frontier", "bytes", "rounds", "time", "bits", "classes"):
        assert Path(f"report/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert Path(f"report/{name}.png").read_bytes().startswith(b"\x89PNG")
    assert [source[:15] for source in Page("report/index.html").sources] == ["data:image/png;"] * 6
    first, _ = read_csv("report/table.csv")
    assert float(first["Accuracy (%)"]) == 100 * ours.accuracy
    assert float(first["Up (bytes)"]) == ours.uplink_bytes
    assert float(first["Lipschitz"]) > 0
    assert sum(int(row["examples"]) for row in read_csv("runs/a/clients.csv")) == 100

    assert cli("report", "runs/b", "--out", "report")[0] == 0
    assert not Path("report/bits.png").exists()


def test_runs_of_the_first_format_are_reported(cli):
    shutil.copytree(REPOSITORY / "tests/stored/format-1", "old")
    assert cli("report", "old")[0] == 0
    statuses = [row["Status"] for row in read_csv("old/report/runs.csv")]
    assert len(statuses) == len(list(Path("old").glob("*/config.toml")))
    assert not any(status.startswith("damaged") for status in statuses)


def test_a_run_in_which_no_client_replied_has_no_saving(cli):
    job = {"method.name": "thrift", "network.dropout": 1, "train.rounds": 1}
    folder = RunFolder(small_run(job, out="a").folder)
    (folder.path / "record.json").unlink()
    summary = folder.read_summary() | {"saving": 192}  # as the first release wrote it
    folder.write_summary({key: summary[key] for key in summary if not key.startswith("score")})
    assert cli("report", "a")[0] == 0
    assert read_csv("a/report/table.csv")[0]["Saving (×)"] == ""
    assert "saving     none, since no client ever replied" in cli("resume", "a")[1]


def test_measures_of_a_damaged_model_are_neither_shown_nor_taken(cli, monkeypatch):
    monkeypatch.setattr("fl_lightning.reports.writing.plots", lambda _: [])
    folder = stored_run("without a record")
    change(folder / "model.safetensors", zeroed)
    measures = {"format": 1, "rounds": 4, "measures": {"loss": 9, "lipschitz": 7}}
    (folder / "measures.json").write_text(json.dumps(measures))
    _, out, errors = cli("report", "a", "--evaluate")
    assert "Lipschitz" not in out
    assert "a/model.safetensors is damaged" in errors


@pytest.mark.parametrize(
    ("text", "is_whole"),
    [
        ("client,group,examples,cat,dog\n0,1,3,1,2\n1,1,1007,1003,4\n", True),
        ("client;group;examples;cat;dog\r\n1;1;1007;1003;4\r\n\r\n0;1;3;1;2\r\n", True),
        ("client,group,examples,name,cat,dog\n0,1,3,north,1,2\n1,1,1007,south,1003,4\n", True),
        ("client,group,examples,dog,cat\n0,1,3,2,1\n1,1,1007,4,1003\n", False),
        ("client;group;examples;cat;dog\n0;1;3;1;2\n1;1;1.007;1.003;4\n", False),
        ("client,group,examples,cat,dog\n0,1,3,1003,2\n1,1,1007,1,4\n", False),
        ("client,group,examples,cat,dog\n1,1,1007,1003,4\n", False),
        ("client,group,examples,cat\n0,1,3,1\n1,1,1007,1003\n", False),
    ],
)
def test_clients_are_plotted_right_or_not_at_all(text, is_whole, caplog):
    folder = made_up("a", [0.5], {"data.clients": 2})
    task = b'{"task": {"classes": ["cat", "dog"]},'
    change(folder / "summary.json", lambda data: task + data[1:])
    (folder / "clients.csv").write_bytes(text.encode("utf-8-sig"))
    found = class_counts(find_runs([folder])[0][0])
    if is_whole:
        assert (found[0], found[1].tolist()) == (["cat", "dog"], [[1, 2], [1003, 4]])
    else:
        assert found is None
        assert "clients.csv is not plotted" in caplog.text


def test_what_is_not_a_run_is_named_and_nothing_is_overwritten(cli):
    Path("project").mkdir()
    Path("project/config.toml").write_text("title = 'mine'")
    Path("project/table.csv").write_text("mine")
    made_up("a", [0.5])
    for arguments, message in {
        ("runs", "project"): "project is not a run folder, and holds none",
        ("nowhere",): "nowhere does not exist",
        ("runs/a/metrics.csv",): "is not a folder",
        ("runs", "--out", "project"): "project/table.csv is not a report's",
        ("runs", "--rows", "colour"): "--rows colour: no such label or setting",
    }.items():
        status, _, errors = cli("report", *arguments)
        assert (status, message in errors, errors.count("\n")) == (2, True, 1)
    assert Path("project/table.csv").read_text() == "mine"


def test_a_report_follows_a_score_that_is_better_when_lower(cli):
    rows = tasks.run(tasks.settings_of("regression") | {"train.rounds": 3}, out="runs/a").metrics
    target = (rows[0]["rmse"] + rows[1]["rmse"]) / 2
    assert cli("report", "runs", "--target", target, "--measure", "score,bytes-to-target")[0] == 0
    (table,) = read_csv("runs/report/table.csv")
    assert float(table["RMSE"]) == rows[2]["rmse"]
    spent = sum(row["uplink_bytes"] + row["downlink_bytes"] for row in rows[:2])
    assert float(table[f"Bytes to {target:g} (bytes)"]) == spent

    small_run(out="runs/b")
    status, _, errors = cli("report", "runs")
    assert status == 2
    assert "accuracy" in errors
    assert "rmse" in errors


def test_a_long_legend_names_only_what_sets_each_line_apart():
    cases = {"train.evaluate_every": 2, "network.dropout": 0.4, "train.weight_decay": 0.01}
    for number, case in enumerate([{}, *({key: value} for key, value in cases.items())]):
        made_up(f"run{number}", [0.1] * 4, {"method.name": "fedavg", "train.rounds": 4} | case)
    figures = dict(_figures(Comparison(find_runs([Path("runs")])[0], read_options({}))))
    labels = {line.get_label().removeprefix("fedavg, ") for line in figures["rounds"].axes[0].lines}
    assert labels > {"evaluate_every 2", "dropout 0.4"}
    assert len(labels) == 4


def test_chosen_rates_are_plotted_for_the_runs_that_have_them_as_far_as_every_seed_goes():
    made_up("plain", [0.1] * 3, {"method.name": "fedavg"}, uplink_rate=[None] * 3)
    job = {"method.name": "thrift", "train.rounds": 3, "train.patience": 1}
    made_up("a", [0.1] * 3, job, uplink_rate=[1, 2, 4])
    made_up("b", [0.1] * 2, job | {"seed": 1}, uplink_rate=[2, 4])
    comparison = Comparison(find_runs([Path("runs")])[0], read_options({}))
    figures = dict(_figures(comparison))
    assert "downlink-rate" not in figures
    (line,) = figures["uplink-rate"].axes[0].lines
    assert (line.get_label(), line.get_ydata().tolist()) == ("thrift, patience 1", [1.5, 3])
    assert "train.patience ended 1 of the runs early" in tables(comparison)["table"].notes[0]
