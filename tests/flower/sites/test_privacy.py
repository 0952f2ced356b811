import json
import shutil
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

import fl_lightning
from fl_lightning.codecs.trees import load_tree
from fl_lightning.flower.sites.site import answer_to
from tests.flower.sites.hospitals import JOB, Federation, patients, simulated, write_tables
from tests.flower.sites.relay import free_port
from tests.pages import Terminals, blocks, wait_until

SECURE = {"method.name": "thrift", "privacy.secure_aggregation": True, "train.rounds": 2}
PRIVATE = {"method.name": "fedavg", "privacy.epsilon": 3, "train.rounds": 2}
FOLDERS = ("0", "1", "2")


def model(folder):
    return Path(folder, "model.safetensors").read_bytes()


def at(part, site, act):
    """Act once, when a site has answered a letter of round 2 that has this part."""
    left = [act]

    def mishap(federation, own, letter, stop):
        is_due = (own, letter["kind"], letter.get("round")) == (site, "train", 2)
        return is_due and part in letter["parts"] and left and left.pop()(federation)

    return mishap


def kill_the_server(_):
    raise KeyboardInterrupt


def test_a_secure_run_is_the_simulations_though_the_server_stops_within_a_sum():
    write_tables()
    with pytest.raises(KeyboardInterrupt):
        Federation(JOB | SECURE, mishap=at("plan", 2, kill_the_server)).serve()
    federation = Federation(JOB | SECURE, mishap=at("plan", 1, lambda _: True))
    result, expected = federation.serve(), simulated(SECURE)
    assert model(result.folder) == model(expected.folder)
    assert result.uplink_bytes == expected.uplink_bytes
    parts = {name for data in federation.received for name in load_tree(data).get("parts", ())}
    assert parts == {"keys", "shares", "masked", "reveal"}


def test_a_site_that_restarts_misses_the_sum_and_no_round_is_summed_over_other_sites():
    write_tables()
    federation = Federation(JOB | SECURE, mishap=at("peers", 1, lambda own: own.start(1)))
    assert federation.serve().summary["replies"] == [2, 1, 2]
    max(Path("run/checkpoint").glob("*.zip")).unlink()
    for name in ("summary.json", "record.json"):
        Path("run", name).unlink()
    again = Federation(JOB | SECURE)
    assert again.serve().summary["replies"] == [1, 1, 1]
    assert not any("plan" in letter.get("parts", ()) for _, letter in again.sent)


def test_a_site_that_has_trained_under_masks_takes_no_job_without_them():
    write_tables()
    Federation(JOB | SECURE | {"train.rounds": 1}).serve()
    shutil.rmtree("run")

    def stop_at_an_error(federation, *_):
        return federation.errors and kill_the_server(federation)

    federation = Federation(JOB | {"method.name": "thrift"}, mishap=stop_at_an_error)
    with pytest.raises(KeyboardInterrupt):
        federation.serve()
    assert "already trained under other [privacy] settings" in str([*federation.errors.values()])


def write_folders(oldest=80):
    for site, name in enumerate(FOLDERS):
        Path(name).mkdir(exist_ok=True)
        train = patients(site).assign(age=lambda table: table.age.clip(upper=oldest))
        train.to_csv(f"{name}/train.csv", index=False)
        patients(site, 200).to_csv(f"{name}/test.csv", index=False)


def begin_anew():
    for folder in ("run", "state-0", "state-1", "state-2"):
        shutil.rmtree(folder)


@pytest.mark.slow
def test_the_seed_does_not_give_the_noise_and_no_training_row_the_scaling():
    outcomes = []
    for oldest in (80, 80, 40):
        write_folders(oldest)
        result = Federation(JOB | PRIVATE | SECURE, FOLDERS).serve()
        assert 2.98 < result.summary["epsilon"] <= 3
        agreement = json.loads(Path("run/sites/agreement.json").read_text())
        outcomes.append((model("run"), [agreement[key] for key in ("outlines", "plan", "task")]))
        begin_anew()
    assert outcomes[0][0] != outcomes[1][0]
    assert outcomes[0][1] == outcomes[2][1]


def test_a_repeated_request_gets_the_same_noise_and_none_gets_more_than_the_budget():
    write_folders()
    federation = Federation(JOB | PRIVATE, FOLDERS)
    federation.serve()
    (site, state), letters = federation.sites[0], (x for k, x in federation.sent if k == 0)
    first = next(letter for letter in letters if letter["kind"] == "train")
    replies = []
    for _ in range(2):
        for file in state.path.glob("after-*.zip"):
            file.unlink()
        replies.append(answer_to(first, site, state)[0]["parts"])
    assert replies[0] == replies[1]
    answer, _ = answer_to(first | {"id": "ab"}, site, state)
    assert answer["error"] == "it has spent all of privacy.epsilon, in 2 rounds"


def test_a_site_holds_out_none_of_its_private_rows_to_be_told_of():
    write_tables()
    federation = Federation(JOB | PRIVATE, mishap=lambda own, *_: kill_the_server(own))
    with pytest.raises(KeyboardInterrupt):
        federation.serve()
    assert "it needs a test split" in str([*federation.errors.values()])


@pytest.mark.slow
def test_the_hospitals_with_secure_aggregation_as_real_processes(tmp_path_factory):
    cut_tables, serve, joins, _ = blocks("sites.md", "sh")
    Path("job.toml").write_text("\n".join(blocks("sites.md", "toml")))
    with closing(Terminals(tmp_path_factory.mktemp("wheel"))) as shell:
        shell.run(cut_tables)
        server = shell.start(serve.replace("9092", str(free_port())).strip() + " train.rounds=4")
        wait_until(Path("runs/hospitals/invitations/site-2.toml").exists)
        sites = list(map(shell.start, joins.splitlines()))
        shell.ended(server)
        assert all("sent its change under masks" in shell.ended(site) for site in sites)
    names = ("north", "south", "west")
    pooled = pd.concat(pd.read_csv(f"{name}.csv", dtype=str).assign(site=name) for name in names)
    pooled.to_csv("all.csv", index=False)
    alike = {"data.root": "all.csv", "data.client_column": "site", "engine.name": "local"}
    expected = fl_lightning.run("job.toml", alike | {"train.rounds": 4})
    assert model("north") == model(expected.folder)
    assert expected.accuracy > 0.85
