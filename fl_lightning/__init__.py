"""Communication-efficient federated learning on PyTorch Lightning, Flower and Ray.

The names in ``__all__`` are the public API. Each loads only what it needs, when it is first used.
"""

import ast as _ast
import pathlib as _pathlib
import typing as _typing

import lazy_loader as _lazy_loader

import fl_lightning.offline as _offline

__version__ = "0.3.0"

if _typing.TYPE_CHECKING:
    from clients.custom import CustomClient as Client
    from strategies.averaging import average_replies as average_replies
    from strategies.base import FederatedStrategy as Strategy

    from .api import resume as resume
    from .api import run as run
    from .codecs.adapters import unpack as unpack
    from .codecs.base import Codec as Codec
    from .codecs.base import ModelCodec as ModelCodec
    from .codecs.packing import pack as pack
    from .codecs.payload import read_plain as read_plain
    from .codecs.payload import write_plain as write_plain
    from .errors import InputError as InputError
    from .errors import RunError as RunError
    from .flower.compression.mod import CompressionMod as CompressionMod
    from .flower.compression.strategy import CompressedStrategy as CompressedStrategy
    from .runs.result import Result as Result
    from .settings.method_settings import MethodSettings as MethodSettings
    from .settings.methods import Method as Method

    __all__ = ["Client", "Strategy"]  # a type checker takes a renamed import for private
else:
    # The imports above are the one list. `attach_stub` would read it from a .pyi file, but Flower
    # leaves those out of an app's bundle.
    _nodes = _ast.walk(_ast.parse(_pathlib.Path(__file__).read_bytes()))
    _imports = [
        (node.module, alias)
        for node in _nodes
        if isinstance(node, _ast.ImportFrom)
        for alias in node.names
    ]
    _originals = {alias.asname: alias.name for _, alias in _imports}
    _homes = {home: [alias.name for at, alias in _imports if at == home] for home, _ in _imports}
    _load = _lazy_loader.attach(__name__, submod_attrs=_homes)[0]
    __all__ = sorted(_originals)

    def __getattr__(name: str) -> object:
        return _load(_originals.get(name, name))

    def __dir__() -> list[str]:
        return [*globals(), *__all__]


_offline.silence_telemetry()
