"""The public names that need torch. `fl_lightning` loads each when it is first asked for."""

from typing import TYPE_CHECKING, Any

from fl_lightning.plugins.loading import import_object

if TYPE_CHECKING:
    from clients.custom import CustomClient as Client
    from fl_lightning.flower.compression.mod import CompressionMod
    from fl_lightning.flower.compression.strategy import CompressedStrategy
    from fl_lightning.wire.codecs import Codec
    from fl_lightning.wire.packing import pack, unpack
    from fl_lightning.wire.payload import read_plain, write_plain
    from strategies.averaging import average_replies
    from strategies.base import FederatedStrategy as Strategy

__all__ = [
    "Client",
    "Codec",
    "CompressedStrategy",
    "CompressionMod",
    "Strategy",
    "average_replies",
    "pack",
    "read_plain",
    "unpack",
    "write_plain",
]

_HOMES = {
    "Client": "clients.custom:CustomClient",
    "Codec": "wire.codecs:Codec",
    "CompressedStrategy": "flower.compression.strategy:CompressedStrategy",
    "CompressionMod": "flower.compression.mod:CompressionMod",
    "Strategy": "strategies.base:FederatedStrategy",
    "average_replies": "strategies.averaging:average_replies",
    "pack": "wire.packing:pack",
    "read_plain": "wire.payload:read_plain",
    "unpack": "wire.packing:unpack",
    "write_plain": "wire.payload:write_plain",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fl_lightning' has no attribute {name!r}")
    return import_object(_HOMES[name])
