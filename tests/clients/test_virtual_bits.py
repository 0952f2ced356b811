import pytest
import torch
from fl_lightning.clients.virtual_bits import STORAGE, Received, VirtualBits, inherited_bound
from torch import nn

from fl_lightning.clients import fedbif
from fl_lightning.codecs.trees import load_tree
from fl_lightning.settings.train import TrainSettings
from fl_lightning.wire.bitplanes import CodedTensor
from tests.jobs import finish, small_training


def virtual_bits(codes, magnitudes, dtype="float32"):
    """Bit 2 is active, and α = ¼."""
    weight, storage = nn.Parameter(torch.zeros(len(codes))), STORAGE[dtype]
    coded = CodedTensor(torch.tensor(codes, dtype=torch.uint8), radius=2.0, bits=4)
    stored = (torch.tensor(magnitudes) * storage.scale).to(storage.dtype)
    received = Received.of(coded, range(2, 3), weight)
    return VirtualBits(weight, received, {2: stored}, storage, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", STORAGE)
def test_training_starts_from_the_received_weights_even_at_zero_magnitude(dtype):
    bits = virtual_bits([0b0101, 0b1011], [0.0, 0.0], dtype)
    assert bits.weight.tolist() == [5 / 4 - 2, 11 / 4 - 2]
    assert bits.finish()[0].tolist() == [1, 0]


def test_a_bit_flips_when_the_unscaled_gradient_outweighs_its_magnitude():
    bits = virtual_bits([0b0101, 0b0101, 0b1011], [0.3, 0.1, 0.1])
    bits.weight.grad = torch.tensor([2.0, 2.0, -2.0])
    bits.step(0.1, TrainSettings())
    assert bits.virtual[2].tolist() == pytest.approx([0.1, -0.1, 0.1])
    assert bits.weight.tolist() == [0b0101 / 4 - 2, 0b0001 / 4 - 2, 0b1111 / 4 - 2]


def test_momentum_and_weight_decay_follow_torchs_sgd():
    bits, twin = virtual_bits([0b0100], [0.5]), nn.Parameter(torch.tensor([0.5]))
    sgd = torch.optim.SGD([twin], lr=0.1, momentum=0.9, weight_decay=0.01)
    for gradient in (1.0, -2.0, 0.5):
        bits.weight.grad, twin.grad = torch.tensor([gradient]), torch.tensor([gradient])
        bits.step(0.1, TrainSettings(momentum=0.9, weight_decay=0.01))
        sgd.step()
    assert bits.virtual[2].item() == pytest.approx(twin.item())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8"])
def test_updates_far_below_the_formats_spacing_still_add_up(dtype):
    bits = virtual_bits([0b0100] * 50_000, [0.25] * 50_000, dtype)
    for _ in range(100):
        bits.weight.grad = torch.full((50_000,), 2e-5)
        bits.step(1.0, TrainSettings())
    assert bits.virtual[2].dtype == STORAGE[dtype].dtype
    assert bits.virtual[2].double().mean() / STORAGE[dtype].scale == pytest.approx(0.248, abs=2e-4)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 4), ("bfloat16", 2), ("float8", 1)])
def test_a_client_keeps_one_magnitude_a_weight_and_position_in_the_chosen_format(dtype, size):
    training = small_training({"method.virtual_dtype": dtype, "train.rounds": 5})
    finish(training)
    kept = [load_tree(data) for client, _, data in training.engine.snapshot() if client == 0]
    assert sum(t.nbytes for slot in kept for t in slot.values()) == 4 * (36 + 288 + 320) * size


@pytest.mark.parametrize(("virtual", "draws"), [("redraw", 3 * 3), ("shared", 3)])
def test_redrawing_is_for_each_client_or_for_all_and_needs_no_state(virtual, draws, monkeypatch):
    seen, draw = set(), fedbif.first_magnitudes

    def watched(weight, bound, generator):
        magnitudes = draw(weight, bound, generator)
        seen.add(magnitudes.numpy().tobytes())
        return magnitudes

    monkeypatch.setattr(fedbif, "first_magnitudes", watched)
    training = small_training({"method.virtual": virtual})
    finish(training)
    assert len(seen) == 3 * draws  # three weight tensors; there are three rounds and three clients
    assert list(training.engine.snapshot()) == []


def test_first_magnitudes_reach_the_radius_of_weights_larger_than_a_fresh_layers():
    weight = torch.empty(8, 4, 5, 5)
    assert inherited_bound(weight, radius=0.07) == 0.1
    assert inherited_bound(weight, radius=4.0) == 4.0
