import pytest

from tests.gpu.jobs import assert_works_on_the_gpu
from tests.own.test_lightning_steps import UNLABELLED, Autoencoder
from tests.tasks.jobs import JOBS, settings_of, text_job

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
    assert_works_on_the_gpu(settings_of(name) | job | {"train.clip_norm": 1})


def test_a_modules_own_test_step():
    job = {"method.name": "fedavg", "model.name": Autoencoder, "data.name": UNLABELLED}
    assert_works_on_the_gpu(job)


@pytest.mark.parametrize(("kind", "lora"), [("bert", 0), ("gpt2", 2)])
def test_a_hugging_face_model(kind, lora, tmp_path):
    pytest.importorskip("peft" if lora else "transformers")
    assert_works_on_the_gpu(text_job(tmp_path, kind, lora) | {"method.name": "fedavg"})
