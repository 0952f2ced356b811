"""Who gets in, and what may run."""

import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from fastapi.routing import iter_route_contexts
from flwr.superlink.main import create_app

from fl_lightning import InputError
from fl_lightning.cli.sites import require_consent
from fl_lightning.flower.sites import flower_private
from fl_lightning.flower.sites.flower_private import InUseError, SuperLink, SuperNode
from fl_lightning.flower.sites.invitations import IDENTITY, Invitation, invite, listen
from fl_lightning.flower.sites.jobs import pack_job, unpack_job
from fl_lightning.flower.sites.site import StateFolder
from tests.flower.sites.relay import free_port
from tests.jobs import small_config


def invited(folder, address="127.0.0.1:1"):
    Path(folder).mkdir()
    keys = invite(Path(folder), 1, address)
    return keys, Invitation.read(Path(folder, "invitations/site-0.toml"))


@pytest.fixture
def server():
    keys, invitation = invited("run", address := f"127.0.0.1:{free_port()}")
    with closing(SuperLink(listen(address), "run" / IDENTITY, keys)) as link:
        yield link, invitation


def test_only_its_owner_can_read_a_key():
    invited("run")
    modes = {path.name: path.stat().st_mode & 0o777 for path in Path("run").rglob("*")}
    folders, files = ("invitations", "sites"), ("site-0.toml", "server.pem", "keys.json")
    assert modes == dict.fromkeys(folders, 0o700) | dict.fromkeys(files, 0o600)


def test_an_invited_node_exchanges_many_pieces_and_no_other_gets_in(server):
    link, own = server
    data = bytes(2**21) + np.random.default_rng(0).bytes(2**20 + 7)
    with closing(SuperNode(own.address, own.certificate, own.key)) as node:
        node_id = node.connect(0)
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(link.exchange, 0, link.session(0), data, threading.Event())
            node.reply(next(filter(None, iter(node.receive, 0)))[::-1])
            assert reply.result() == data[::-1]
            lost = pool.submit(link.exchange, 0, link.session(0), b"?", threading.Event())
            node.connect(node_id)
            assert lost.result() is None
        for key in (own.key, invited("other")[1].key):
            other = SuperNode(own.address, own.certificate, key)
            with closing(other), pytest.raises(InUseError):
                other.connect(0)


def test_the_port_takes_no_app_and_nothing_in_the_clear(server):
    _, own = server
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.check_hostname = False
    trust.load_verify_locations(cadata=own.certificate)
    paths = {route.path for route in iter_route_contexts(create_app().routes)}
    closed = {path for path in paths if "/fleet/" not in path} | {"/v1/fleet/register-node"}
    assert "/v1/control/start-run" in closed
    with httpx.Client(base_url=f"https://{own.address}", verify=trust, trust_env=False) as client:
        assert {client.post(path).status_code for path in closed} == {404}
        protobuf = {"content-type": "application/protobuf"}
        assert client.post("/v1/fleet/pull-messages", headers=protobuf).status_code == 401
        with pytest.raises(httpx.TransportError):
            client.post(f"http://{own.address}/v1/fleet/pull-messages")


def unpacked(job, accepted=""):
    Path("state").mkdir(exist_ok=True)
    state = StateFolder(Path("state"), Invitation(0, "", "", ""))
    return unpack_job(job, state.path, {}, lambda *code: require_consent(state, *code, accepted))


def test_a_jobs_code_runs_only_once_its_operator_has_agreed_to_that_very_code():
    Path("lib").mkdir()
    Path("lib/site_marks.py").write_text("def mark(): open('ran', 'w').close()")
    Path("own.py").write_text("from lib.site_marks import mark\nmark()\ndef net(): ...")
    job = pack_job(small_config({"model.name": "own.py:net"}))
    assert list(job["files"]) == ["0/lib/site_marks.py", "0/own.py"]
    Path("ran").unlink()
    with pytest.raises(InputError, match=r"job-code\. Read it.*--accept-code \w+$") as refusal:
        unpacked(job, accepted="yes")
    assert not Path("ran").exists()
    assert "job-code" not in refusal.value.shared
    unpacked(job, accepted=str(refusal.value).split()[-1])
    assert Path("ran").exists()
    assert unpacked(job).model.name.endswith("state/job-code/0/own.py:net")
    job["files"]["0/lib/site_marks.py"] += b"\n"
    with pytest.raises(InputError, match="--accept-code"):
        unpacked(job)


@pytest.mark.parametrize(
    "settings",
    [
        {"data.name": "os:getcwd"},
        {"Uplink": {"CODEC": "os:getcwd"}},
        {"model.trust-remote-code": 1},
    ],
)
def test_installed_and_remote_code_need_agreement_too(settings):
    job = pack_job(small_config())
    assert unpacked(job).train == small_config().train
    with pytest.raises(InputError, match="--accept-code"):
        unpacked(job | {"settings": job["settings"] | settings})


def test_a_jobs_files_stay_in_their_folder():
    job = pack_job(small_config()) | {"files": {"../own.py": b""}}
    job["settings"]["model.name"] = "../own.py:net"
    with pytest.raises(InputError, match="no place for its code"):
        unpacked(job)
    assert not Path("state/own.py").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve digits --out a --address nowhere", "is not HOST:PORT"),
        ("serve digits --out run --address 127.0.0.1:{port}", "has invited 1 sites"),
        ("join run/sites/keys.json --state a", "is not a whole invitation"),
        ("join run/invitations/site-0.toml --state a train.lr=1", "train.lr is the server's"),
        ("join run/invitations/site-0.toml --state used", "belongs to another invitation"),
    ],
)
def test_a_wrong_command_is_refused(cli, arguments, message):
    invited("run")
    Path("used").mkdir()
    Path("used/site.json").write_text('{"invitation": "other"}')
    status, _, errors = cli(*arguments.format(port=free_port()).split())
    assert status == 2
    assert message in errors


def test_a_clock_that_flower_refuses_is_named(server, monkeypatch):
    ahead = datetime.now(UTC) + timedelta(minutes=10)
    monkeypatch.setattr("flwr.supernode.node_auth_http_interceptor.now", lambda: ahead)
    monkeypatch.setattr(flower_private, "time", SimpleNamespace(time=ahead.timestamp))
    node = SuperNode(server[1].address, server[1].certificate, server[1].key)
    with closing(node), pytest.raises(InputError, match=r"clock is \+\d+ s off"):
        node.connect(0)
