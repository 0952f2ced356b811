"""These tests run on the real GPU where there is one, and on the simulated one elsewhere."""

from contextlib import nullcontext

import pytest

from fl_lightning.models.devices import torch_settings_restored, usable_gpus
from fl_lightning.settings.engine import EngineSettings
from tests.gpu.simulated import simulated_gpu


@pytest.fixture
def gpu():
    settings = EngineSettings()
    device = nullcontext() if usable_gpus(settings) else simulated_gpu()
    with device, torch_settings_restored(settings):
        yield


@pytest.fixture
def simulated():
    """For a test that counts operations or breaks the GPU, which a real one does not allow."""
    with simulated_gpu() as gpu, torch_settings_restored(EngineSettings()):
        yield gpu
