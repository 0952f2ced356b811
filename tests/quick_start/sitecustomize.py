"""Shortens the start of every process that the tests spawn, which is most of their time.

Lightning imports torchmetrics, which imports whichever of its optional packages are installed, for
audio, image and text metrics that we do not use. Here it is told that they are missing.
"""

import gc
import sys

_UNUSED = ("matplotlib", "scipy", "torchvision", "transformers")


class _BeforeTorchmetrics:
    def find_spec(self, name, path=None, target=None):
        if name != "torchmetrics":
            return
        from lightning_utilities.core import imports

        is_met, is_installed = imports.RequirementCache.__bool__, imports.package_available
        imports.RequirementCache.__bool__ = lambda cache: (
            not (cache.requirement or "").startswith(_UNUSED) and is_met(cache)
        )
        imports.package_available = lambda name: name not in _UNUSED and is_installed(name)


sys.meta_path.insert(0, _BeforeTorchmetrics())
gc.set_threshold(50_000)
