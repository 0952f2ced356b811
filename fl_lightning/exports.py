"""The public names. `fl_lightning` loads each when it is first asked for."""

from typing import TYPE_CHECKING, Any

from fl_lightning.plugins.loading import import_object

if TYPE_CHECKING:
    from clients.custom import CustomClient as Client
    from fl_lightning.api import resume, run
    from fl_lightning.codecs.base import Codec, ModelCodec
    from fl_lightning.codecs.packing import pack
    from fl_lightning.codecs.payload import read_plain, write_plain
    from fl_lightning.codecs.torch_backend import unpack
    from fl_lightning.errors import InputError, RunError
    from fl_lightning.flower.compression.mod import CompressionMod
    from fl_lightning.flower.compression.strategy import CompressedStrategy
    from fl_lightning.runs.result import Result
    from fl_lightning.settings.method_settings import MethodSettings
    from fl_lightning.settings.methods import Method
    from strategies.averaging import average_replies
    from strategies.base import FederatedStrategy as Strategy

__all__ = [
    "Client",
    "Codec",
    "CompressedStrategy",
    "CompressionMod",
    "InputError",
    "Method",
    "MethodSettings",
    "ModelCodec",
    "Result",
    "RunError",
    "Strategy",
    "average_replies",
    "pack",
    "read_plain",
    "resume",
    "run",
    "unpack",
    "write_plain",
]

_HOMES = {
    "Client": "clients.custom:CustomClient",
    "Codec": "codecs.base:Codec",
    "CompressedStrategy": "flower.compression.strategy:CompressedStrategy",
    "CompressionMod": "flower.compression.mod:CompressionMod",
    "InputError": "errors:InputError",
    "Method": "settings.methods:Method",
    "MethodSettings": "settings.method_settings:MethodSettings",
    "ModelCodec": "codecs.base:ModelCodec",
    "Result": "runs.result:Result",
    "RunError": "errors:RunError",
    "Strategy": "strategies.base:FederatedStrategy",
    "average_replies": "strategies.averaging:average_replies",
    "pack": "codecs.packing:pack",
    "read_plain": "codecs.payload:read_plain",
    "resume": "api:resume",
    "run": "api:run",
    "unpack": "codecs.torch_backend:unpack",
    "write_plain": "codecs.payload:write_plain",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fl_lightning' has no attribute {name!r}")
    return import_object(_HOMES[name])
