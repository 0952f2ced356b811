"""Users' models, data, codecs and methods, written with no thought of a GPU."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fl_lightning
from fl_lightning.models.build import build_model
from tests.gpu.jobs import CUDA, TINY, assert_works_on_the_gpu
from tests.jobs import REPOSITORY, small_job, small_run
from tests.own import lightning_modules as modules
from tests.own import things

pytestmark = pytest.mark.usefixtures("gpu")

EXAMPLES = REPOSITORY / "examples"
CLOUDS = {"method.name": "fedavg", "data.name": (things.points(48), things.points(32, seed=1))}


class Dithered(fl_lightning.Codec):
    def encode(self, tensor, generator):
        noise = torch.rand(tensor.shape, generator=generator) - 0.5
        return (tensor + 1e-4 * noise).numpy().astype(np.float16).tobytes()

    def decode(self, data, shape):
        return torch.from_numpy(np.frombuffer(data, np.float16).astype(np.float32)).view(shape)


class Averaging(fl_lightning.Strategy):
    def downlink(self, round_, clients):
        return dict.fromkeys(clients, fl_lightning.write_plain(self.weights))

    def aggregate(self, round_, replies):
        def decode(client, payload):
            return fl_lightning.read_plain(payload, self.weights)

        self.weights, metrics = fl_lightning.average_replies(replies, decode, self.weights)
        return metrics


class Remembering(fl_lightning.Client):
    """Mixes its tensors with what it received, drew and kept."""

    def respond(self, payload, round_, shard, state):
        received = fl_lightning.read_plain(payload, self.tensors)
        reply, name = self.train(received, round_, shard), "classifier.bias"
        noise = torch.rand(10, generator=shard.draw("noise", round_).for_torch())
        change = self.tensors[name].detach() - received[name] + noise / 100
        before = torch.zeros(10) if round_ == 1 else state.get("change")
        state.keep("change", torch.from_numpy(change.numpy()))
        return reply | fl_lightning.write_plain(
            self.tensors | {name: received[name] + change + before / 2}
        )


class ByHand(things.Lit):
    """Its `training_step` returns nothing."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx)["loss"])
        self.optimizers().step()


class SharedNorm(nn.Sequential):
    """Two layers update one buffer."""

    def __init__(self):
        super().__init__(nn.BatchNorm1d(8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
        self[2].running_mean = self[0].running_mean


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.lstm(x.view(-1, 4, 2))[0][:, -1])


class BuiltLate(modules.Net):
    def setup(self, stage):
        self.body = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 6))


JOBS = {
    "start hooks": CLOUDS | {"model.name": modules.HookedAtTheStart},
    "layers made in setup": CLOUDS | {"model.name": BuiltLate},
    "python state": CLOUDS | {"model.name": modules.Metered},
    "moving average": CLOUDS | {"model.name": modules.MeanTeacher},
    "kept optimizer": {"method.name": "fedavg", "model.name": "mlp", "train.optimizer": "adamw"},
    "codec": {"method.name": Dithered, "method.error_feedback": True},
    "method": {"method.name": fl_lightning.Method(Averaging, Remembering)},
    "no loss returned": CLOUDS | {"model.name": ByHand},
    "shared buffer": CLOUDS | {"model.name": SharedNorm},
    "pytorch_lightning": CLOUDS | {"model.name": things.OldLit},
    "random transforms": CLOUDS | {"model.name": things.mlp, "data.name": things.jittered},
    "lazy layer": {"method.name": "fedavg", "model.name": things.Viewing},
    "split": CLOUDS | {"model.name": things.mlp, "method.name": "sfl"},
    "example codec": {"method.name": f"{EXAMPLES}/new_codec.py:Ternary"},
    "example method": {"method.name": f"{EXAMPLES}/new_method.py:fedavgm"},
}


@pytest.mark.parametrize("name", JOBS)
def test_it_gives_the_cpus_result(name):
    assert_works_on_the_gpu(JOBS[name], tolerance=0.01)


@pytest.mark.parametrize("method", ["fedbif", "thrift"])
def test_tied_frozen_and_masked_tensors(method):
    job = {"method.name": method, "model.name": things.Awkward, "data.name": things.sentences}
    assert_works_on_the_gpu(job, tolerance=0.3)


def test_the_example_model_and_data():
    file = EXAMPLES / "own_model_and_data.py"
    job = {"model.name": f"{file}:Net", "data.name": f"{file}:hospitals", "data.train_size": "all"}
    assert_works_on_the_gpu(job | {"method.name": "fedbif", "train.batch_size": 128}, tolerance=0.3)


def test_a_recurrent_model_has_a_lipschitz_constant():
    assert assert_works_on_the_gpu(CLOUDS | {"model.name": Recurrent}, 0.01)["lipschitz"] > 0


@pytest.mark.parametrize("given", [{"device": "cuda"}, {"dtype": torch.float64}], ids=str)
def test_an_instance_keeps_its_shared_buffer_wherever_it_comes_from(given):
    model = SharedNorm().to(**given)
    model[2].running_mean = model[0].running_mean
    result = small_run(TINY | CLOUDS | CUDA | {"model.name": model})
    saved = load_file(result.folder / "model.safetensors")
    assert saved["0.running_mean"].any()
    assert torch.equal(saved["0.running_mean"], saved["2.running_mean"])


class NamesTheGpu(things.Lit):
    def forward(self, x):
        return super().forward(x + torch.zeros(8, device="cuda"))


def test_a_model_that_makes_its_tensors_on_the_gpu_is_tried_there():
    assert small_run(TINY | CLOUDS | CUDA | {"model.name": NamesTheGpu}).accuracy > 0


def test_an_instance_is_sent_to_workers_from_the_host():
    model = SharedNorm().cuda()
    job = small_job(TINY | CLOUDS | CUDA | {"model.name": model})
    sent = job.__getstate__()["config"].objects["model"]
    assert all(tensor.is_cpu for tensor in sent.state_dict().values())
    assert model[1].weight.is_cuda


def test_a_recurrent_layer_stays_out_of_float16_under_bfloat16():
    job = small_job(TINY | CLOUDS | CUDA | {"model.name": Recurrent})
    lstm = build_model(job.config, job.federation.task).cuda().lstm
    rows = torch.randn(3, 4, 2, device="cuda").bfloat16()
    with torch.autocast("cuda", torch.bfloat16):
        output, _ = lstm(rows)
    assert torch.equal(output, lstm(rows.float())[0])


class Hasty(nn.Linear):
    def __init__(self):
        super().__init__(8, 3)
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")

    def forward(self, x):
        assert not torch.backends.cudnn.benchmark
        assert torch.get_float32_matmul_precision() == "highest"
        return super().forward(x)


def test_a_constructor_cannot_undo_the_switches_for_exact_results(caplog):
    small_run(TINY | CLOUDS | CUDA | {"model.name": Hasty})
    assert caplog.text.count("changes torch's switches") == 1


class HastyInSetup(modules.Net):
    def setup(self, stage):
        torch.set_float32_matmul_precision("high")

    def forward(self, x):
        assert torch.get_float32_matmul_precision() == "highest"
        return super().forward(x)


def test_nor_can_a_start_hook_which_runs_in_every_round():
    assert "test_loss" in small_run(TINY | CLOUDS | CUDA | {"model.name": HastyInSetup}).metrics[-1]
