"""What can be known of the GPU path, with or without a GPU."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fl_lightning
from fl_lightning.codecs.backend import TorchBackend
from fl_lightning.codecs.codes import round_to_codes
from fl_lightning.codecs.quantizers import FixedWidth
from fl_lightning.codecs.signs import Signs
from fl_lightning.codecs.topk import TopK
from fl_lightning.data.batches import Batches, Normalise, Shard
from tests.jobs import outcome, small_config, small_job, small_run, small_training

META = torch.device("meta")
WAITS = {"_local_scalar_dense", "nonzero", "is_nonzero", "equal", "masked_select", "_unique2"}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.convolved = Counter(), Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[name := function.overloadpacket.__name__] += 1
        if name == "convolution_backward":
            self.convolved[args[0].dtype] += 1
        return function(*args, **kwargs or {})


def operations(job):
    training = small_training(job)
    with Operations() as seen:
        training.run_round()
    return seen


@pytest.mark.parametrize(
    "job",
    [
        {"method.name": "fedavg", "train.momentum": 0.9},
        {"method.name": "fedbif", "method.virtual_dtype": "float8", "train.precision": "bf16"},
    ],
    ids=lambda job: job["method.name"],
)
def test_more_steps_do_not_make_the_host_wait_more_often(job):
    few, many = (
        operations(job | {"data.augment": True, "train.local_epochs": epochs}).counts
        for epochs in (1, 3)
    )
    assert many["convolution_backward"] == 3 * few["convolution_backward"]
    assert 0 < sum(few[name] for name in WAITS) == sum(many[name] for name in WAITS)


def test_batches_are_made_where_the_examples_are(monkeypatch):
    """A tensor on the meta device has no values, so any trip to the host would raise."""
    monkeypatch.setattr("fl_lightning.seeding.Draw.for_torch", lambda *_: torch.Generator())
    job = small_job({"data.augment": True})
    task, share = job.federation.task, job.federation.share(0).to(META)
    images, labels = Batches(Shard(job.config, task, 0, share, Normalise(task, META)), 1)[0]
    assert (images.device, labels.device, images.shape) == (META, META, (16, 1, 8, 8))


def test_rounding_stays_on_the_device():
    codes = round_to_codes(torch.empty(5, 3, device=META), 0, 1, 15, 15, torch.Generator())
    assert (codes.device, codes.shape) == (META, (5, 3))


@pytest.mark.parametrize("codec", [FixedWidth(4), FixedWidth(3), Signs(), TopK(0.01)], ids=str)
def test_only_packed_bytes_go_to_the_device(codec):
    sent = []

    class Transfers(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._to_copy.default and kwargs.get("device") == META:
                sent.append(args[0].nbytes * args[0].is_cpu)
            return function(*args, **kwargs or {})

    data = codec.encode(torch.randn(1000), torch.Generator())
    with Transfers():
        assert codec.decode(data, [10, 100], TorchBackend(META)).device == META
    assert 0 < sum(sent) <= 2.5 * len(data)  # top-k's positions go as int64


@pytest.mark.parametrize("method", ["fedavg", "fedbif", "heterosfl"])
def test_bf16_trains_in_bf16_and_sends_the_same_bytes_to_nearly_the_same_end(method):
    job = {"method.name": method, "model.widths": [16, 8]}
    half = job | {"train.precision": "bf16-mixed"}
    assert set(operations(half).convolved) == {torch.bfloat16}
    full, mixed = small_run(job), small_run(half)
    assert mixed.uplink_bytes == full.uplink_bytes
    assert mixed.metrics[-1]["loss"] == pytest.approx(full.metrics[-1]["loss"], rel=0.05)
    stopped = small_run(half | {"train.rounds": 2}).folder
    fl_lightning.resume(stopped, {"train.rounds": 3})
    assert outcome(stopped) == outcome(mixed.folder) != outcome(full.folder)


def test_lightnings_names_for_a_precision_are_understood():
    assert small_config({"train.precision": 32}).train.precision == "float32"
    with pytest.raises(fl_lightning.InputError, match=r"must be one of float32, bf16$"):
        small_config({"train.precision": "16-mixed"})
