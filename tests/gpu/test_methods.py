import pytest
import torch

from fl_lightning.codecs.backend import TORCH, TorchBackend
from fl_lightning.codecs.qsgd import QSGD
from fl_lightning.codecs.quantizers import FixedWidth
from fl_lightning.codecs.signs import Signs
from fl_lightning.codecs.topk import TopK
from fl_lightning.settings.methods import METHODS
from tests.gpu.jobs import assert_works_on_the_gpu
from tests.jobs import REPOSITORY

pytestmark = pytest.mark.usefixtures("gpu")

JOB = {"model.widths": [16, 4], "data.augment": True, "train.momentum": 0.5, "train.lr": 0.02}
EXAMPLES = REPOSITORY / "examples"
PIPELINES = [
    {"uplink.codec": "float16", "downlink.codec": "bfloat16", "train.proximal": 0.1},
    {"uplink.codec": "round", "downlink.codec": "powersgd", "server.optimizer": "adam"},
    {"uplink.codec": "eden", "uplink.feedback": "ef", "downlink.codec": "thrift"},
    {"uplink.codec": "topk", "uplink.feedback": "ef21", "uplink.statistics": "coded"},
    {
        "uplink.codec": f"{EXAMPLES}/stateful_codec.py:TakeTurns",
        "downlink.codec": f"{EXAMPLES}/new_codec.py:Ternary",
    },
]
OPTIONS = [
    {"method.name": "fedbif", "method.entropy": True, "method.virtual_dtype": "float8"},
    {"method.name": "fedbif", "train.precision": "bf16", "method.virtual": "redraw"},
    {"method.name": "fedbif", "method.virtual": "shared", "method.order": "random"},
    {"method.name": "qsgd", "method.entropy": True, "method.error_feedback": True},
    {"method.name": "topk", "method.entropy": True, "method.error_feedback": True},
    {"method.name": "heterosfl", "method.activation_bits": 6, "train.precision": "bf16"},
]


@pytest.mark.parametrize("method", METHODS)
def test_every_method(method):
    assert_works_on_the_gpu(JOB | {"method.name": method})


@pytest.mark.parametrize("options", OPTIONS, ids=lambda job: "-".join(map(str, job.values())))
def test_the_methods_options(options):
    assert_works_on_the_gpu(JOB | options)


@pytest.mark.parametrize("method", ["fedavg", "sfl"])
def test_a_job_that_draws_nothing_on_the_gpu_agrees_closely_with_the_cpu(method):
    assert_works_on_the_gpu({"method.name": method}, tolerance=1e-3)


@pytest.mark.parametrize("codec", [FixedWidth(4), Signs(), QSGD(4, 64), TopK(0.1)], ids=str)
def test_a_gpu_decodes_its_bytes_as_the_cpu_does(codec):
    data = codec.encode(torch.randn(1000, device="cuda"), torch.Generator("cuda"))
    decoded = codec.decode(data, [1000], TorchBackend(torch.device("cuda", 0)))
    torch.testing.assert_close(decoded.cpu(), codec.decode(data, [1000], TORCH))


@pytest.mark.parametrize("job", PIPELINES, ids=lambda job: "-".join(map(str, job.values())))
def test_the_pipeline(job):
    assert_works_on_the_gpu({"method.name": "fedavg", "train.lr": 0.02} | job)
