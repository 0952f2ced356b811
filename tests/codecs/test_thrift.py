import pytest
import torch

from fl_lightning.codecs.base import Context
from fl_lightning.codecs.entropy import seal
from fl_lightning.codecs.feedback import ErrorFeedback
from fl_lightning.codecs.payload import WireError
from fl_lightning.codecs.rotated import RotatedCode
from fl_lightning.codecs.spec import ModelSpec
from fl_lightning.codecs.thrift import Thrift
from fl_lightning.codecs.torch_backend import TORCH

CODEC = Thrift(0.3)
BASE = {
    "weight": torch.zeros(20, 30),
    "norm.running_mean": torch.tensor([0.0, 5.0, 0.0, 1.0]),
    "norm.running_var": torch.tensor([1.0, 1e4, 1e-4, 0.0]),
    "norm.num_batches_tracked": torch.tensor(7),
}
CHANGE = {
    "weight": torch.linspace(-1, 2, 600).view(20, 30),
    "norm.running_mean": torch.tensor([0.3, -200.0, 0.004, 0.0]),
    "norm.running_var": torch.tensor([-1.0, 3e4, 1e-4, 0.0]),
    "norm.num_batches_tracked": torch.tensor(25),
}


def context(base, key):
    return Context(key, ModelSpec.of(base), base, TORCH)


def changed(base, change):
    return {name: tensor + change[name] for name, tensor in base.items()}


@pytest.mark.parametrize("entropy", [False, True])
def test_statistics_keep_their_relative_precision_and_counters_are_exact(entropy):
    codec, true = Thrift(1, entropy=entropy), changed(BASE, CHANGE)
    for key in range(20):
        payload, _ = codec.encode(CHANGE, None, context(BASE, key))
        model = changed(BASE, codec.decode(payload, None, context(BASE, key))[0])
        means, variances = model["norm.running_mean"], model["norm.running_var"]
        deviations = BASE["norm.running_var"].sqrt()
        assert ((means - true["norm.running_mean"]).abs() <= deviations / 15).all()
        torch.testing.assert_close(variances, true["norm.running_var"], rtol=0.14, atol=3e-6)
        assert (variances >= 0).all()
        assert torch.equal(model["norm.num_batches_tracked"], torch.tensor(32))


@pytest.mark.parametrize("bits", [0.1, 0.3, 1])
def test_a_steady_change_is_never_late_and_its_noise_does_not_add_up(bits):
    change = {"weight": torch.ones(300, 2), "faint": torch.full((300, 2), 0.01)}
    base, codec = {name: torch.zeros(300, 2) for name in change}, ErrorFeedback(Thrift(bits))
    model, state, errors = base, None, []
    for key in range(120):
        payload, state = codec.encode(change, state, context(base, key))
        model = changed(model, codec.decode(payload, None, context(base, key))[0])
        errors.append(torch.cat([key + 1 - model["weight"], model["faint"] - 0.01 * (key + 1)]))
    torch.testing.assert_close(state["error"]["weight"], errors[-1][:300], atol=1e-3, rtol=0)
    errors = torch.stack(errors)
    # Plain error feedback would be 1/a − 1 rounds late: 2.3 at 0.3 bits.
    assert abs(errors[30:, :300].mean()) < 0.1 / bits
    # Unbiased noise that is never taken back would double from round 60 to 120.
    assert errors[100:].square().mean() < 1.3 * errors[40:60].square().mean()


def test_every_cut_flipped_bit_or_added_byte_is_an_error(damaged):
    for data in damaged(CODEC.encode(CHANGE, None, context(BASE, 1))[0]["codes/model"]):
        with pytest.raises(WireError, match="damaged"):
            CODEC.decode({"codes/model": data}, None, context(BASE, 1))


@pytest.mark.parametrize(
    ("codec", "base", "key"),
    [(CODEC, BASE, 2), (Thrift(0.29), BASE, 1), (CODEC, BASE | {"weight": torch.zeros(9)}, 1)],
)
def test_a_message_for_another_round_rate_or_model_is_an_error(codec, base, key):
    with pytest.raises(WireError, match="not for this model"):
        codec.decode(CODEC.encode(CHANGE, None, context(BASE, 1))[0], None, context(base, key))


def test_rows_that_did_not_move_stay_and_leave_their_bits_to_the_others():
    base = {"embedding": torch.zeros(2000, 64)}
    change = {"embedding": torch.randn(2000, 64, generator=torch.Generator().manual_seed(0))}
    change["embedding"][torch.arange(2000) % 4 != 1] = 0
    sent = Thrift(0.1).send(change, None, context(base, 1))
    decoded = Thrift(0.1).decode(sent.payload, None, context(base, 1))[0]["embedding"]
    assert torch.equal(decoded, sent.decoded["embedding"])
    assert torch.equal(decoded.any(1), change["embedding"].any(1))
    assert len(sent.payload["codes/blocks"]) == pytest.approx(0.1 * 128_000 / 8, abs=40)
    # At 0.4 bits a value, the bound is 1 − 2^−0.8 = 0.43. At 0.1 it is 0.13.
    assert torch.cosine_similarity(decoded.flatten(), change["embedding"].flatten(), 0) ** 2 > 0.37


def test_a_large_message_that_is_cut_or_has_a_flipped_bit_is_an_error():
    base = {"weight": torch.zeros(300, 300)}
    data = Thrift(0.02).encode(
        {"weight": torch.eye(300) * torch.arange(300)}, None, context(base, 1)
    )[0]["codes/blocks"]
    for at in range(len(data)):
        for broken in (data[:at], data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]):
            with pytest.raises(WireError, match="damaged"):
                Thrift(0.02).decode({"codes/blocks": broken}, None, context(base, 1))


def test_a_large_model_that_release_0_2_0_coded_in_one_piece_is_still_read():
    base, values = {"weight": torch.zeros(70_001)}, torch.linspace(-1, 1, 70_001)
    data, (expected,), _ = RotatedCode(0.3, [70_001], key=1).encode([values.numpy()], [1])
    payload = {"codes/model": seal(data, (0.3, 1, 70_001))}
    decoded = CODEC.decode(payload, None, context(base, 1))[0]["weight"]
    assert torch.equal(decoded, torch.from_numpy(expected))


def test_a_large_models_small_tensors_get_more_bits_and_take_more_noise_back():
    change = {"body": torch.ones(2**18), "head": torch.ones(2**10)}
    base, codec, state = {n: 0 * x for n, x in change.items()}, ErrorFeedback(Thrift(0.1)), None
    for key in range(40):
        _, state = codec.encode(change, state, context(base, key))
    assert state["inner"] == pytest.approx({"body": 0.0965, "head": 1}, rel=0.01)
    # The error settles at r / (2λ − λ²(1 + r)) times the change's energy, with r = (1 − a) / a.
    # For the head that is 1.0 at its own λ, and would be 5.3 at the model's.
    assert state["error"]["head"].square().mean() < 2
    assert state["error"]["body"].square().mean() == pytest.approx(76, rel=0.25)
