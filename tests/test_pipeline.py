"""`[uplink]`, `[downlink]` and `[server]`, through whole runs."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

import fl_lightning
from fl_lightning import InputError, RunError
from fl_lightning.codecs.trees import dump_tree, load_tree
from fl_lightning.link.store import Store
from fl_lightning.reports.groups import baselines, group_runs
from fl_lightning.reports.runs import find_runs
from fl_lightning.settings.pipeline import CODECS, OPTIMIZERS
from fl_lightning.settings.reader import read_config
from fl_lightning.sweeps.file import read_sweep
from fl_lightning.sweeps.plan import plan
from tests.jobs import (
    REPOSITORY,
    finish,
    outcome,
    record_payloads,
    small_config,
    small_run,
    small_training,
)
from tests.reports.made_up import made_up

FEDAVG = {"method.name": "fedavg"}
TURNS = f"{REPOSITORY}/examples/stateful_codec.py:TakeTurns"
SAMPLED = FEDAVG | {
    "data.clients": 5,
    "train.clients_per_round": 3,
    "network.dropout": 0.2,
    "train.rounds": 5,
}


def combinations():
    """Each codec once in each direction, with each feedback and optimizer in turn."""
    codecs = [*CODECS, TURNS, "tests.stored.parts:Dithered"]
    feedbacks, optimizers = itertools.cycle(["ef21", "auto", "ef"]), itertools.cycle(OPTIMIZERS)
    for up, down in zip(codecs, codecs[1:] + codecs[:1], strict=True):
        job = {"uplink.codec": up, "downlink.codec": down, "server.optimizer": next(optimizers)}
        for way, codec in (("uplink", up), ("downlink", down)):
            job[f"{way}.feedback"] = "ef" if codec == "thrift" else next(feedbacks)
        yield job | {"train.proximal": 0.1}
    yield {
        "method.name": "dadaquant",
        "downlink.codec": "eden",
        "downlink.feedback": "none",
        "server.momentum": 0.5,
    }


@pytest.mark.parametrize(
    "job",
    list(combinations()),
    ids=lambda job: "-".join(str(v).rpartition(":")[2] for v in job.values()),
)
@pytest.mark.slow
def test_with_sampled_and_absent_clients_it_resumes_exactly(job):
    whole, training = small_training(SAMPLED | job), small_training(SAMPLED | job)
    while not training.finished:
        seen = record_payloads(training.engine)
        training.run_round()
        assert not any("stale" in payload for _, _, payload in seen)
        server, clients = dump_tree(training.state_dict()), list(training.engine.snapshot())
        training = small_training(SAMPLED | job)
        training.load_state_dict(load_tree(server))
        training.engine.restore(clients)
    assert finish(training) == finish(whole)


@pytest.mark.parametrize(
    ("preset", "tables"),
    [
        (
            {"method.name": "fedavg"},
            {"uplink.codec": "float32", "downlink.codec": "float32", "server.lr": 1},
        ),
        ({"method.name": "fedpaq", "method.bits": 2}, {"uplink.codec": "fedpaq", "uplink.bits": 2}),
        (
            {"method.name": "topk"},
            {"uplink.codec": "topk"},
        ),
        ({"method.name": "thrift"}, {"uplink.codec": "thrift", "downlink.codec": "thrift"}),
    ],
)
def test_a_method_is_a_preset_of_the_tables(preset, tables):
    assert finish(small_training(SAMPLED | preset)) == finish(small_training(SAMPLED | tables))


def test_a_users_codec_in_both_directions_saves_far_more_than_twice():
    codec = f"{REPOSITORY}/examples/new_codec.py:Ternary"
    job = FEDAVG | {"model.widths": [16, 32], "data.train_size": 400, "train.rounds": 4}
    result = small_run(
        job | {"uplink.codec": codec, "uplink.feedback": "ef", "downlink.codec": codec}
    )
    assert result.summary["saving"] > 12
    assert result.accuracy > small_run(job).accuracy - 0.1


@pytest.mark.parametrize("who", ["client", "server"])
def test_when_one_side_loses_its_codec_state_both_start_afresh(who):
    job = FEDAVG | {"uplink.codec": "topk", "uplink.feedback": "ef21", "downlink.codec": TURNS}
    training = small_training(job)
    training.run_round(), training.run_round()
    nodes, link = training.engine._worker._nodes, training.strategy.link
    if who == "client":
        nodes[1].state = Store()
    else:
        link.forget(1)
    seen = record_payloads(training.engine)
    training.run_round(), training.run_round()
    assert [client for _, client, payload in seen if "stale" in payload] == [1] * (who == "client")
    for client, node in nodes.items():
        [slot] = [slot for slot in node.state.slots if slot.startswith("link-uplink")]
        estimates = node.state.get(slot)["state"][1], link.holdings[client].receivers[0]
        torch.testing.assert_close(*(each["estimate"] for each in estimates), rtol=0, atol=0)


class InPlace(fl_lightning.ModelCodec):
    """Exact, but it scribbles on all that it is given."""

    def init(self, spec):
        return {"count": np.zeros(1)}

    def encode(self, change, state, context):
        data = b"".join(x.tobytes() for x in change.values())
        for values in change.values():
            values.fill(np.nan)
        state["count"] += 1
        return data, state

    def decode(self, payload, state, context):
        shapes = context.spec.shapes
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])
        parts = np.split(np.frombuffer(payload, "f4"), ends[:-1])
        return {n: part.reshape(shapes[n]) for n, part in zip(shapes, parts, strict=True)}, state


def test_an_exact_model_codec_given_as_an_object_is_fedavg_and_resumes():
    job = FEDAVG | {"uplink.codec": InPlace, "uplink.feedback": "ef", "downlink.codec": InPlace()}
    whole, stopped = small_run(job), small_run(job | {"train.rounds": 2}).folder
    assert whole.metrics[-1]["loss"] == pytest.approx(
        small_run(FEDAVG).metrics[-1]["loss"], rel=1e-4
    )
    fl_lightning.resume(
        stopped, {"train.rounds": 3, "uplink.codec": InPlace, "downlink.codec": InPlace()}
    )
    assert outcome(stopped) == outcome(whole.folder)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("encode", b"ab", "must return a pair"),
        ("encode", ({"other": b""}, None), "a dict of bytes with the change's names"),
        ("encode", (b"", {1}), "must be dicts and lists of arrays"),
        ("decode", ({}, None), "must give block1.conv.weight the shape"),
    ],
)
def test_a_model_codecs_mistake_is_named(method, result, message):
    codec = type("Wrong", (InPlace,), {method: lambda *_: result})
    with pytest.raises(RunError, match=message):
        small_run(FEDAVG | {"uplink.codec": codec})


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"method.name": "topk", "uplink.codec": "eden"}, "topk has an uplink of its own"),
        ({"method.name": "fedbif", "downlink.codec": "round"}, "mean of the clients' updates"),
        ({"method.name": "signsgd", "server.optimizer": "adam"}, "which signsgd does not take"),
        ({"method.name": "sfl", "train.proximal": 0.1}, "hold the whole model"),
        ({"uplink.codec": "powersgd", "uplink.feedback": "none"}, "needs ef or ef21"),
        ({"downlink.codec": "thrift", "downlink.feedback": "ef21"}, "more than ef21 can bear"),
        ({"uplink.codec": "zip"}, "must be one of float32, float16"),
        (
            {"uplink.fraction": 0.1},
            r"with uplink.codec = float32, \[uplink\] takes codec, feedback",
        ),
        ({"uplink.codec": "eden", "uplink.bits": float("nan")}, "uplink.bits = NaN: must be"),
        ({"uplink.codec": "powersgd", "uplink.rank": True}, "uplink.rank = true: must be"),
        ({"server.optimizer": "adam", "server.momentum": 0.9}, "takes optimizer, lr, beta_1"),
        ({"server.lr": 0}, "server.lr = 0: must be a number above 0"),
        ({"downlink.codec": "torch.nn:Linear"}, "must be a fl_lightning.Codec or ModelCodec"),
        ({"uplink": "topk"}, "did you mean uplink.codec"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(job, message):
    with pytest.raises(InputError, match=message):
        small_config(FEDAVG | job)


def test_a_run_cannot_gain_a_table_on_resuming():
    folder = small_run(FEDAVG).folder
    with pytest.raises(InputError, match=r'downlink\.codec = "round": the run has null'):
        fl_lightning.resume(folder, {"train.rounds": 4, "downlink.codec": "round"})


def test_another_codec_replaces_the_files_own_settings_and_can_be_swept():
    Path("job.toml").write_text('[uplink]\ncodec = "topk"\nfraction = 0.01\nfeedback = "ef"')
    assert dict(read_config("job.toml", {"uplink.codec": "EDEN"}).uplink) == {
        "codec": "eden",
        "feedback": "ef",
        "statistics": "coded",
        "bits": 1,
    }
    Path("sweep.toml").write_text(
        'base = "job.toml"\n[grid]\nuplink.codec = ["topk", "round"]\nserver.lr = [1, 2]'
    )
    runs = plan(read_sweep("sweep.toml"), {})
    assert len({run.name for run in runs}) == 4
    assert [getattr(run.config.uplink, "fraction", None) for run in runs] == [
        0.01,
        0.01,
        None,
        None,
    ]


def test_reports_label_each_table_and_compare_with_plain_fedavg():
    made_up("a", [0.5], FEDAVG)
    for step in (2, 10):
        made_up(
            f"b{step}",
            [0.4],
            FEDAVG | {"uplink.codec": "round", "uplink.step": step, "downlink.codec": "round"},
        )
    made_up("c", [0.6], FEDAVG | {"server.optimizer": "adam", "train.proximal": 0.1})
    groups = group_runs(find_runs([Path("runs")])[0])
    pairs = baselines("fedavg", groups)
    assert {base.runs[0].path.name for base in pairs.values()} == {"a"}
    assert sorted(group.title() for group in pairs) == [
        "fedavg, proximal 0.0, uplink round, uplink step 10.0, downlink round",
        "fedavg, proximal 0.0, uplink round, uplink step 2.0, downlink round",
        "fedavg, proximal 0.1, server adam",
    ]
