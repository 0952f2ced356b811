import json
import logging
import re
import sys
from pathlib import Path

import pytest

from fl_lightning.cli.simulation import main
from fl_lightning.flower.simulation.backend import BackendConfig
from tests.jobs import REPOSITORY, SMALL, outcome, simulate, small_run, words

PYPROJECT = """
[tool.flwr.app.components]
serverapp = "strategies:app"
clientapp = "clients.base:app"
[tool.flwr.app.config]
fails = ""
nested.rounds = 1
"""
CLIENT = """
import os, time
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()

@app.query()
def count(message, context):
    node = context.node_config["partition-id"]
    assert context.run_config["fails"] != "clients", "as asked"
    time.sleep(message.content["ask"]["sleep"] * (node == 4))
    seen = context.state.setdefault("seen", ConfigRecord({"times": 0}))
    seen["times"] += 1
    facts = {**context.node_config, **seen, "pid": os.getpid(), "run": context.run_id}
    return Message(RecordDict({"facts": ConfigRecord(facts)}), reply_to=message)
"""
SERVER = """
import json, sys
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()

@app.main()
def main(grid, context):
    assert context.run_config["fails"] != "server", "as asked"

    def ask(sleep=0):
        content = RecordDict({"ask": ConfigRecord({"sleep": sleep})})
        return [Message(content, node, "query") for node in grid.get_node_ids()]

    for _ in range(context.run_config["nested.rounds"]):
        ids = set(grid.push_messages(ask()))
        while ids:
            ids -= {reply.metadata.reply_to_message_id for reply in grid.pull_messages(ids)}
    replies = grid.send_and_receive(ask(sleep=60), timeout=2)
    facts = [dict(reply.content["facts"]) for reply in replies if reply.has_content()]
    print(json.dumps({"facts": facts, "torch": "torch" in sys.modules}))
"""


def write_app(server=SERVER, client=CLIENT):
    Path("my app/clients").mkdir(parents=True)
    for name, text in {
        "pyproject.toml": PYPROJECT,
        "strategies.py": server,
        "clients/base.py": client,
    }.items():
        Path("my app", name).write_text(text)
    return "--app", "my app", "--num-supernodes", "5"


@pytest.mark.slow
def test_an_app_with_its_own_strategies_and_clients_runs_with_all_the_old_flags():
    backend = {"client-resources": {"num-cpus": 2}, "init_args": {"num_cpus": 7}}
    result = simulate(
        *write_app(),
        *("--run-config", "nested.rounds=2", "--backend", "ray", "--run-id", 77, "--verbose"),
        *("--backend-config", json.dumps(backend), "--flwr-dir", "home", "--enable-tf-gpu-growth"),
    )
    assert result.returncode == 0, result.stderr
    printed = json.loads(result.stdout.splitlines()[-1])
    assert len({facts.pop("pid") for facts in printed["facts"]}) == 3
    assert printed == {
        "facts": [
            {"partition-id": k, "num-partitions": 5, "times": 3, "run": 77} for k in range(4)
        ],
        "torch": False,
    }


@pytest.mark.parametrize(
    ("fails", "message"),
    [("server", "the ServerApp raised"), ("clients", "every node failed its last query message:")],
)
@pytest.mark.slow
def test_an_app_that_fails_exits_with_1(fails, message):
    result = simulate(*write_app(), "--run-config", f'fails="{fails}"')
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1] == f"error: {message} AssertionError: as asked"


LEGACY_SERVER = """
import numpy as np
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from fl_lightning import CompressedStrategy

app = ServerApp()

@app.main()
def main(grid, context):
    for name, workflow in {"plain": None, "secure": SecAggPlusWorkflow(3, 2)}.items():
        first = np.random.default_rng(0).normal(size=(40, 50)).astype("f4")
        seen = []
        strategy = CompressedStrategy(FedAvg(
            min_fit_clients=3, min_available_clients=3,
            initial_parameters=ndarrays_to_parameters([first, np.arange(3.0)]),
            evaluate_fn=lambda round_, arrays, config: seen.append(arrays[0]),
        ))
        DefaultWorkflow(workflow)(grid, LegacyContext(context, ServerConfig(4), strategy))
        error = np.linalg.norm(seen[-1] - 0.9**4 * first) / np.linalg.norm(first)
        print(name, error, strategy.traffic.saving)
"""
LEGACY_CLIENT = """
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod
from fl_lightning import CompressionMod

class Client(NumPyClient):
    def fit(self, arrays, config):
        assert not config
        return [0.9 * arrays[0], arrays[1]], 1000, {}

    def evaluate(self, arrays, config):
        return float(abs(arrays[0]).mean()), 1, {}

def secure_if_asked(message, context, answer):
    is_asked = "secaggplus_configs" in message.content
    return secaggplus_mod(message, context, answer) if is_asked else answer(message, context)

app = ClientApp(lambda context: Client().to_client(), mods=[CompressionMod(), secure_if_asked])
"""


@pytest.mark.slow
def test_a_legacy_app_is_compressed_and_secure_aggregation_is_left_alone():
    result = simulate(*write_app(LEGACY_SERVER, LEGACY_CLIENT), "--num-supernodes", 3)
    assert result.returncode == 0, result.stderr
    figures = re.findall(r"^(plain|secure) (\S+) (\S+)$", result.stdout, re.MULTILINE)
    (plain_error, plain_saving), (secure_error, secure_saving) = (
        map(float, f[1:]) for f in figures
    )
    assert plain_error < 0.2
    assert plain_saving > 7
    assert secure_error < 1e-4
    assert secure_saving == pytest.approx(1, abs=0.01)
    assert "the nodes use secure aggregation" in result.stderr


@pytest.mark.slow
def test_the_mod_works_in_an_app_with_its_own_strategies_and_clients():
    example = (REPOSITORY / "examples/compressed-app/digits_app.py").read_text()
    app = write_app("from clients.base import server as app", f"{example}\napp = client")
    Path("my app/pyproject.toml").write_text(PYPROJECT + "rounds = 8")
    result = simulate(*app)
    assert result.returncode == 0, result.stderr
    assert float(re.findall(r"'accuracy': (0\.\d+)", result.stderr)[-1]) > 0.85
    assert float(re.search(r"([\d.]+)× less", result.stderr)[1]) > 10


def status_of(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["flower-simulation", *map(str, arguments)])
    monkeypatch.setattr(sys, "path", list(sys.path))
    for attribute in ("handlers", "propagate", "level"):  # the command sets up the log its own way
        log = logging.getLogger("fl_lightning")
        monkeypatch.setattr(log, attribute, getattr(log, attribute))
    with pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code


@pytest.mark.slow
def test_this_project_is_such_an_app():
    config = f'config="digits" set="{" ".join(words(SMALL))}" out="runs/a"'
    result = simulate("--app", REPOSITORY, "--num-supernodes", 3, "--run-config", config)
    assert result.returncode == 0, result.stderr
    assert outcome("runs/a") == outcome(small_run().folder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--num-supernodes 3, but data.clients = 10"),
        (["--run-config", "rounds=3"], "has only config, set, out"),
        (["--run-config", "config=digits"], "cannot read the run config"),
        (["--run-config", 'set="train.round=3"'], "did you mean train.rounds"),
        (["--app", "."], "cannot read"),
        (["--backend", "dask"], "the only backend is ray"),
        (["--backend-config", "{'a'}"], "--backend-config: Invalid JSON"),
        (
            ["--backend-config", '{"client_resources": {"cpus": 1}}'],
            "client_resources.cpus: unknown key",
        ),
        (
            ["--backend-config", '{"client_resources": {"num_cpus": 0}}'],
            "num_cpus: Input should be greater than 0",
        ),
        (["--backend-config", '{"client-resources": {"num-gpus": 1.5}}'], "a whole number"),
        (["--backend-config", '{"init_args": {"num_cpus": true}}'], "init_args.num_cpus"),
        (["--backend-config", '{"init_args": {"object_store_memory": "x"}}'], "object_store"),
        (
            [
                "--num-supernodes",
                10,
                "--backend-config",
                '{"client_resources": {"num_cpus": 9999}}',
            ],
            "a client needs 9999 CPUs",
        ),
    ],
)
def test_bad_input_exits_with_2(arguments, message, monkeypatch, capsys):
    assert status_of(monkeypatch, "--app", REPOSITORY, "--num-supernodes", 3, *arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cpus_each", "gpus_each", "workers"),
    [(None, None, 16), (0.5, 0, 20), (3, None, 5), (1, 0.25, 8), (1, 0.4, 4), (1, 2, 1)],
)
def test_client_resources_decide_the_workers(cpus_each, gpus_each, workers):
    backend = BackendConfig(client_resources={"num_cpus": cpus_each, "num_gpus": gpus_each})
    assert backend.workers(cpus=16, gpus=2, nodes=20) == workers
