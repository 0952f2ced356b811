"""Communication-efficient federated learning on PyTorch Lightning, Flower and Ray.

The names in ``__all__`` are the public API. Importing the package loads neither torch nor Ray.
"""

import typing as _typing

from fl_lightning import exports as _exports
from fl_lightning import offline as _offline
from fl_lightning.api import resume, run
from fl_lightning.errors import InputError, RunError
from fl_lightning.runs.folder import Result
from fl_lightning.settings.method_settings import MethodSettings
from fl_lightning.settings.methods import Method

if _typing.TYPE_CHECKING:
    from fl_lightning.exports import *  # noqa: F403
else:
    __getattr__ = _exports.__getattr__

__version__ = "0.2.0"
__all__ = ["InputError", "Method", "MethodSettings", "Result", "RunError", "resume", "run"]
__all__ += _exports.__all__

_offline.silence_telemetry()
