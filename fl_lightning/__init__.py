"""Communication-efficient federated learning on PyTorch Lightning, Flower and Ray.

The names in ``__all__`` are the public API. Importing the package loads neither torch nor Ray.
"""

from fl_lightning import offline as _offline
from fl_lightning.api import resume, run
from fl_lightning.errors import InputError, RunError
from fl_lightning.runs.folder import Result

__version__ = "0.1.0"
__all__ = ["InputError", "Result", "RunError", "resume", "run"]

_offline.silence_telemetry()
