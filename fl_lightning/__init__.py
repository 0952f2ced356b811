"""Communication-efficient federated learning on PyTorch Lightning, Flower and Ray.

The names in ``__all__`` are the public API. Each loads only what it needs, when it is first used.
"""

import typing as _typing

from fl_lightning import exports as _exports
from fl_lightning import offline as _offline

if _typing.TYPE_CHECKING:
    from fl_lightning.exports import *  # noqa: F403
else:
    __getattr__ = _exports.__getattr__

__version__ = "0.2.0"
__all__: list[str] = []
__all__ += _exports.__all__


def __dir__() -> list[str]:
    return [*globals(), *__all__]


_offline.silence_telemetry()
