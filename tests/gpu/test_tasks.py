import pytest
import torch
from torch.utils.data import TensorDataset

from tests.gpu.jobs import CUDA, TINY, assert_works_on_the_gpu
from tests.own.test_lightning_steps import UNLABELLED, Autoencoder
from tests.tasks.jobs import JOBS, run, settings_of, text_job

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *((name, "fedavg") for name in JOBS),
        *((name, "heterosfl") for name in ("regression", "masks", "tokens")),
    ],
)
def test_every_task(name, method):
    job = {"method.name": method, "train.optimizer": "adamw", "train.lr": 0.01}
    job["data.name"] = tuple(TensorDataset(*split[:48]) for split in JOBS[name][2])
    assert_works_on_the_gpu(settings_of(name) | job | {"train.clip_norm": 1})


def test_outputs_are_kept_from_cuda_graphs_which_write_over_them():
    job = TINY | CUDA | settings_of("regression") | {"data.train_size": 16, "train.rounds": 1}
    make = job["model.name"]
    graphed = run(job | {"model.name": lambda: torch.compile(make(), mode="reduce-overhead")})
    assert graphed.score == pytest.approx(run(job).score, rel=1e-4)


def test_a_modules_own_test_step():
    job = {"method.name": "fedavg", "model.name": Autoencoder, "data.name": UNLABELLED}
    assert_works_on_the_gpu(job)


@pytest.mark.parametrize(("kind", "lora"), [("bert", 0), ("gpt2", 2)])
def test_a_hugging_face_model(kind, lora, tmp_path):
    pytest.importorskip("peft" if lora else "transformers")
    assert_works_on_the_gpu(text_job(tmp_path, kind, lora) | {"method.name": "fedavg"})
