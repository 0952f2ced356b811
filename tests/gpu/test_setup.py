"""Which device a process takes, and how it is set up."""

import os
from pathlib import Path

import pytest
import torch

import fl_lightning
from fl_lightning.engines.placement import local_workers, this_machine
from fl_lightning.engines.worker import Worker
from fl_lightning.models.devices import gpu_problem, gpus_are_sound
from tests.gpu.jobs import CUDA, TINY
from tests.jobs import (
    REPOSITORY,
    SMALL,
    command,
    outcome,
    small_config,
    small_job,
    small_run,
    words,
)
from tests.own import things

OWN = TINY | {"method.name": "fedavg", "data.name": things.clouds}


def switches():
    return (
        torch.backends.cudnn.allow_tf32,
        torch.backends.cuda.matmul.allow_tf32,
        torch.backends.cudnn.benchmark,
        not torch.are_deterministic_algorithms_enabled(),
    )


def test_training_and_testing_use_float32_and_deterministic_kernels(gpu, monkeypatch):
    seen = set()

    class Watching(torch.nn.Linear):
        def forward(self, x):
            if x.is_cuda:
                seen.add((self.training, switches(), os.environ.get("CUBLAS_WORKSPACE_CONFIG")))
            return super().forward(x)

    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    torch.use_deterministic_algorithms(False)
    small_run(OWN | CUDA | {"model.name": Watching(8, 3)})
    assert seen == {(is_training, (False,) * 4, ":4096:8") for is_training in (True, False)}
    assert switches() == (True,) * 4


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_the_switch_that_transformers_sets_is_overruled_and_put_back(gpu, precision):
    backends, seen = torch.backends, set()

    def precisions():
        return backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision

    class Watching(torch.nn.Linear):
        def forward(self, x):
            seen.add((precisions(), switches()))
            return super().forward(x)

    backends.cudnn.allow_tf32 = True
    for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
        backend.fp32_precision = "none"
    backends.fp32_precision = precision
    small_run(OWN | CUDA | {"model.name": Watching(8, 3)})
    assert seen == {(("ieee", "ieee"), (False,) * 4)}
    assert precisions() == (precision, precision)


def test_a_job_on_the_cpu_opens_no_context(simulated):
    small_run(OWN | {"engine.device": "cpu", "model.name": things.mlp})
    assert gpus_are_sound()
    assert not simulated.has_context


@pytest.mark.parametrize("model", [things.mlp, things.Lit, things.OldLit])
def test_the_cuda_cache_is_emptied_only_after_the_trial_step(simulated, model):
    small_run(OWN | CUDA | {"model.name": model})
    assert simulated.counts["launch"] > 0
    assert simulated.counts["empty_cache"] == 1


@pytest.fixture(params=["old driver", "old GPU"])
def unusable_gpu(request, monkeypatch):
    """NVML lists a GPU unless it is hidden. Return what a warning must say of it."""

    def start_cuda(*_):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(os.environ["CUDA_VISIBLE_DEVICES"]))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: torch.cuda.device_count() > 0)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start_cuda)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    if request.param == "old driver":
        return "driver on your system is too old"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    return r"no kernels for GPU 0 \(sm_70\)"


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_a_gpu_that_torch_cannot_use_is_left_for_the_cpu(unusable_gpu, device, caplog):
    job = OWN | {"engine.device": device, "model.name": things.Lit}
    assert small_run(job).summary["hardware"]["devices"] == ["cpu"]
    assert caplog.text.count("using the CPU, because") == (device == "auto")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"
    on_ray = small_config(job | {"engine.name": "ray"})
    assert (this_machine(on_ray).gpus, local_workers(on_ray) > 0) == (0, True)


@pytest.mark.parametrize("engine", ["local", "ray"])
def test_insisting_on_it_is_refused_with_the_cause(unusable_gpu, engine):
    if engine == "ray":
        pytest.importorskip("ray")
    with pytest.raises(fl_lightning.InputError, match=unusable_gpu):
        small_run(CUDA | {"engine.name": engine})


@pytest.mark.parametrize(
    ("capability", "builds", "is_usable"),
    [
        ((8, 9), ["sm_80", "sm_86", "sm_90"], True),
        ((12, 0), ["sm_80", "sm_90a"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((7, 0), ["sm_75", "compute_75"], False),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_which_builds_suit_a_gpu(simulated, monkeypatch, capability, builds, is_usable):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        patch.setattr(torch.cuda, "get_arch_list", lambda: builds)
        assert (gpu_problem() is None) == is_usable


def test_only_a_worker_with_clients_needs_the_gpu_that_was_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert Worker(small_job(CUDA), clients=[]).device_name() == "cpu"
    with pytest.raises(fl_lightning.InputError, match="torch sees no GPU"):
        Worker(small_job(CUDA), clients=[0])


STICKY = """import pathlib, torch
def synchronize():
    if errors:
        raise RuntimeError("CUDA error: device-side assert triggered")
errors, torch.cuda.synchronize, torch.cuda.memory_reserved = [], synchronize, lambda _: 1
class Net(torch.nn.Linear):
    def __init__(self): super().__init__(64, 10)
    def forward(self, x):
        is_step = self.training and len(x) > 3  # the check before the sweep takes three examples
        for moment, is_now in {"training": is_step, "measuring": x.requires_grad}.items():
            if is_now and pathlib.Path(moment).exists():
                errors.append(pathlib.Path(moment).unlink())
        synchronize()
        return super().forward(x.flatten(1))
"""


@pytest.mark.slow
def test_a_sticky_cuda_error_costs_a_sweep_only_the_run_that_it_struck():
    """The first run fails in training. The second finishes, and then its evaluation fails."""
    Path("net.py").write_text(STICKY)
    Path("training").touch(), Path("measuring").touch()
    Path("mine.toml").write_text('base = "digits"\n[grid]\nseed = [0, 1, 2]')
    settings = words(SMALL | {"model.name": "net.py:Net"})
    done = command("sweep", "mine.toml", *settings, "--jobs", "1")
    assert "1 of 3 runs failed" in done.stderr
    assert Path("runs/mine/seed-2/measures.json").exists()


ON_A_SIMULATED_GPU = f"""import sys, torch
sys.path.append({str(REPOSITORY)!r})
from tests.gpu.simulated import simulated_gpu
from tests.own.things import clouds, mlp
if not torch.cuda.is_available():
    gpu = simulated_gpu()
    gpu.__enter__()
"""


@pytest.mark.slow
def test_a_sweep_on_ray_workers_gives_the_result_of_local(gpu):
    """Each process that imports the job's code gets a GPU of its own."""
    Path("job.py").write_text(ON_A_SIMULATED_GPU)
    Path("mine.toml").write_text('base = "digits"\n[grid]\nmethod.name = ["fedbif", "heterosfl"]')
    job = SMALL | TINY | CUDA | {"model.name": "job.py:mlp", "data.name": "job.py:clouds"}
    done = command("sweep", "mine.toml", *words(job | {"engine.name": "ray"}))
    assert done.returncode == 0, done.stderr
    for method in ("fedbif", "heterosfl"):
        alone = small_run(job | {"method.name": method})
        assert outcome(f"runs/mine/{method}_seed-0") == outcome(alone.folder)
