import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import fl_lightning
from tests.jobs import finish, small_config, small_training

SLOPES = [(1.0, 2.0), (2.0, -2.0)]
"""Each client's one example (x, y). The loss (wx − y)² has the gradient 2x(wx − y)."""


def line():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def weight_after(rounds, method="scaffold", **more):
    parts = [TensorDataset(torch.tensor([[x]] * 2), torch.tensor([[y]] * 2)) for x, y in SLOPES]
    job = {"method.name": method, "task.name": "regression", "data.clients": 2}
    job |= {"train.rounds": rounds, "train.local_steps": 2, "train.lr": 0.1, "engine.name": "local"}
    test = TensorDataset(torch.tensor([[1.0], [2]]), torch.tensor([[1.0], [0]]))
    result = fl_lightning.run("digits", job | more, model=line, data=(parts, test))
    return load_file(result.folder / "model.safetensors")["weight"].item()


def test_two_rounds_agree_with_a_hand_calculation():
    # Round 1: client 0 goes 0, 0.4, 0.72 and client 1 goes 0, −0.8, −0.96. So w = −0.12,
    # c_0 = −3.6, c_1 = 4.8 and c = 0.6, and the corrections c − c_k are 4.2 and −4.2.
    assert weight_after(1) == pytest.approx(-0.12)
    # Round 2: client 0 goes −0.12, −0.116, −0.1128 and client 1 goes −0.12, −0.404, −0.4608.
    assert weight_after(2) == pytest.approx(-0.2868)


@pytest.mark.parametrize("more", [{}, {"train.clients_per_round": 1}], ids=["all", "sampled"])
def test_it_finds_the_optimum_that_fedavg_drifts_from(more):
    # Σ xy / Σ x² = −0.4. FedAvg stops at −0.24 / 1.32.
    assert weight_after(60, **more) == pytest.approx(-0.4, abs=1e-3)
    assert more or weight_after(20, "fedavg") == pytest.approx(-0.24 / 1.32, abs=1e-3)


@pytest.mark.parametrize("codec", ["fedpaq", "thrift", "topk"])
def test_it_learns_through_any_codec(codec):
    job = {"method.name": "scaffold", "data.train_size": 300, "data.partition": "dirichlet"}
    job |= {"model.widths": [16, 16], "train.rounds": 8, "train.batch_size": 16}
    plain = finish(small_training(job))[-1]
    coded = finish(small_training(job | {"uplink.codec": codec, "downlink.codec": codec}))[-1]
    assert coded["accuracy"] > plain["accuracy"] - 0.1
    assert coded["uplink_bytes"] < plain["uplink_bytes"] / 4


def test_a_codec_that_fedavg_leaves_without_feedback_gets_it():
    jobs = ({"method.name": name, "uplink.codec": "eden"} for name in ("fedavg", "scaffold"))
    assert [small_config(job).uplink.feedback for job in jobs] == ["none", "ef"]
