import json
import tomllib
from pathlib import Path

import psutil
import pytest

from fl_lightning.settings.files import shipped_configs
from fl_lightning.settings.methods import METHODS
from tests.jobs import SMALL, command, words


def processes_marked(mark):
    found = []
    for process in psutil.process_iter(["environ", "name"]):
        if (process.info["environ"] or {}).get("TEST_MARK") == mark:
            found.append(process.info["name"])
    return found


@pytest.mark.slow
def test_the_default_job_shows_the_method_quietly_and_leaves_nothing_behind(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/ray_bootstrap_config.yaml").write_text("{}")
    (tmp_path / "clients.py").write_text("raise SystemExit('the user module ran')")
    # Lightning imports Matplotlib, which keeps a list of fonts.
    folders = {"HOME": str(tmp_path / "home"), "MPLCONFIGDIR": str(tmp_path / "fonts")}
    result = command("run", TEST_MARK=str(tmp_path), SPT_NOENV="1", PYTHONPATH="", **folders)

    assert (result.returncode, result.stderr) == (0, "")
    (folder,) = Path("runs").iterdir()
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["accuracy"] > 0.96
    assert summary["saving"] > 8
    starts = [line.split()[0] for line in result.stdout.splitlines() if line]
    closing = ["accuracy", "uplink", "downlink", "saving", "time", "folder"]
    assert starts == ["fedbif", *["round"] * 32, *closing]
    assert processes_marked(str(tmp_path)) == []
    assert [path.name for path in (tmp_path / "home").iterdir()] == ["ray_bootstrap_config.yaml"]


def test_a_terminal_gets_a_live_bar(cli, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    status, output, _ = cli("run", *words(SMALL))
    assert status == 0
    assert "━" in output
    assert "round 3/3" in output


def test_list_names_every_config_and_method(cli):
    status, output, _ = cli("list")
    assert status == 0
    assert {*shipped_configs(), *METHODS} <= set(output.split())


def test_a_dry_run_prints_the_config_and_class_counts_and_writes_nothing(cli):
    status, output, _ = cli("run", "digits", *words(SMALL), "--dry-run")
    assert status == 0
    assert tomllib.loads(output)["method"]["bits"] == 4
    clients = [[*map(int, line.split()[1:])] for line in output.splitlines()[-3:]]
    assert [(row[2], sum(row[3:])) for row in clients] == [(34, 34), (33, 33), (33, 33)]
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("train.epochs=3", "train.epochs"),
        ("method.bits=0", "method.bits"),
        ("digits rounds", "key=value"),
        ("missing.toml", "missing.toml"),
        ("data.name=npz data.root=missing.npz", "missing.npz"),
        ("data.name=npz data.root=junk", "junk: not an .npz file"),
        ("data.name=npz data.root=taken", "taken"),
        ("data.name=folder data.root=taken", "no folder train"),
        ("data.clients=2000", "data.clients = 2000"),
        ("data.train_size=2000", "data.train_size = 2000"),
        ("--out taken", "taken already holds a run"),
        ("--out junk/run", "junk is not a folder"),
        ("--frobnicate", "--frobnicate"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, arguments, named):
    Path("junk").write_text("junk")
    Path("taken").mkdir()
    Path("taken/metrics.csv").write_text("precious")
    status, output, errors = cli("run", *arguments.split())
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert errors.startswith("error: ")
    assert named in errors
    assert sorted(path.name for path in Path().iterdir()) == ["junk", "taken"]


def test_a_failed_run_gets_one_line_and_status_1(cli):
    status, _, errors = cli("run", *words(SMALL), "train.lr=1e30")
    assert (status, errors.count("\n")) == (1, 1)
    assert "client 0" in errors


def test_a_rate_below_a_hundredth_of_a_bit_is_not_shown_as_zero(cli):
    job = ["method.name=fedavg", "model.name=mlp", "train.rounds=1", "engine.name=local"]
    codec = ["uplink.codec=topk", "uplink.fraction=0.00001"]
    output = cli("run", *job, *codec, "model.widths=512,512", "--out", "a")[1]
    rate = json.loads(Path("a/summary.json").read_text())["uplink_bits_per_parameter"]
    (line,) = (line for line in output.splitlines() if line.startswith("uplink"))
    assert rate < 0.005
    assert float(line.split("(")[1].split()[0]) == pytest.approx(rate, rel=0.05)


def test_text_from_a_user_never_drives_the_terminal(cli):
    name, shown = "\x1b]0;é\x07\x9b2J\u202e", r"\x1b]0;é\x07\x9b2J\u202e"
    Path("t.csv").write_text(
        "x,site,y\n" + "".join(f"{n},{name}{n % 2},{'ab'[n % 3 > 0]}\n" for n in range(60)),
        encoding="utf-8",
    )
    table = [
        "data.name=csv",
        "data.root=t.csv",
        "model.name=mlp",
        "data.client_column=site",
        "data.clients=2",
    ]
    for arguments in (
        ["run", f"{name}.toml"],
        ["run", *table, "--dry-run"],
        ["run", *words(SMALL), "train.rounds=1", "--out", name],
        ["report", name, "--baseline", name],
        ["sweep", "digits", "--dry-run", "--out", f"{name}s"],
    ):
        said = "".join(cli(*arguments)[1:])
        assert shown in said
        assert said.replace("\n", "").isprintable()
