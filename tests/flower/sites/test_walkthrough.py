"""The three hospitals of docs/sites.md as real processes, which everything befalls in one run."""

import csv
import shlex
from contextlib import closing
from pathlib import Path

import pandas as pd
import psutil
import pytest

import fl_lightning
from fl_lightning.flower.sites.invitations import invite
from tests.flower.sites.relay import Relay, free_port
from tests.pages import Terminals, blocks, wait_until

NAMES = ("north", "south", "west")


def rounds_done():
    metrics = Path("runs/hospitals/metrics.csv")
    return metrics.read_text().count("\n") - 1 if metrics.exists() else 0


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="fills a disk by limiting a process's files")
def test_the_hospitals_get_the_simulations_model_through_every_fault(
    tmp_path_factory, cli, monkeypatch
):
    port = free_port()
    cut_tables, serve, joins, report = blocks("sites.md", "sh")
    serve, joins = serve.replace("9092", str(port)), joins.splitlines()
    Path("job.toml").write_text(blocks("sites.md", "toml")[0])
    with (
        closing(Terminals(tmp_path_factory.mktemp("wheel"))) as shell,
        closing(Relay(port)) as link,
    ):
        shell.run(cut_tables)
        server = shell.start(serve)
        wait_until(Path("runs/hospitals/invitations/site-2.toml").exists)
        joins[2] += f" --address {link.address}"
        sites = list(map(shell.start, joins))

        def hold_up_a_later_round():
            """It cannot end until site 0 is resumed."""
            sites[0].resume()
            goal = rounds_done() + 2
            wait_until(lambda: rounds_done() >= goal or server.poll() is not None)
            sites[0].suspend()
            assert server.poll() is None, server.log.read_text()

        def kill(process):
            process.kill()
            process.wait()

        hold_up_a_later_round()
        status, _, errors = cli(*shlex.split(joins[1])[1:-1], "again")
        assert (status, "another site is using it" in errors) == (2, True)
        Path("other").mkdir()
        invite(Path("other"), 1, f"127.0.0.1:{port}")
        status, _, errors = cli("join", "other/invitations/site-0.toml", "--state", "wrong")
        assert (status, "is not the one that wrote this invitation" in errors) == (2, True)
        kill(server)
        server = shell.start(serve)

        hold_up_a_later_round()
        kill(sites[1])
        sites[0].resume()
        with monkeypatch.context() as patch:
            patch.setattr(fl_lightning, "__version__", "0.1")
            status, _, errors = cli(*shlex.split(joins[1])[1:])
        assert (status, "the site has fl-lightning 0.1 and the server" in errors) == (2, True)
        sites[1] = shell.start(joins[1])

        hold_up_a_later_round()
        link.cut()
        sites[0].resume()
        wait_until(lambda: link.refused > 1)
        link.is_cut = False

        hold_up_a_later_round()
        sites[2].rlimit(psutil.RLIMIT_FSIZE, (1000, 1000))
        sites[0].resume()
        assert "once that is mended, the same command goes on" in shell.ended(sites[2], status=1)
        wait_until(lambda: "site 2 has stopped: its disk is full" in server.log.read_text())
        assert "site 1 has stopped: the site has fl-lightning 0.1" in server.log.read_text()
        kill(server), kill(sites[0])
        server, sites[0], sites[2] = map(shell.start, (serve, joins[0], joins[2]))

        assert "site 2  accuracy" in shell.ended(server)
        assert all("the job has ended" in shell.ended(site) for site in sites)
        shell.run(report)

    pooled = pd.concat(pd.read_csv(f"{name}.csv", dtype=str).assign(site=name) for name in NAMES)
    pooled.to_csv("all.csv", index=False)
    alike = {"data.root": "all.csv", "data.client_column": "site", "engine.name": "local"}
    expected = fl_lightning.run("job.toml", alike)
    for folder in ("runs/hospitals", *NAMES):
        model = Path(folder, "model.safetensors").read_bytes()
        assert model == (expected.folder / "model.safetensors").read_bytes()
    with Path("report/by-client.csv").open() as file:
        shown = {line[0]: float(line[1]) / 100 for line in list(csv.reader(file))[1:]}
    scores = {str(k): expected.metrics[-1][f"accuracy_client_{k}"] for k in range(3)}
    assert shown == pytest.approx({"Pooled": expected.accuracy} | scores)
    assert expected.accuracy > 0.9

    assert "the same `fl-lightning serve`" in cli("resume", "runs/hospitals", "train.rounds=31")[2]
    assert "the run has 0" in cli(*shlex.split(serve)[1:], "seed=1")[2]
    assert cli(*shlex.split(joins[0])[1:])[:2] == (
        0,
        "the job has ended; this site's model is north/model.safetensors\n",
    )
