"""The method table: a name, its settings, and where its strategy and client live."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from fl_lightning.settings import split, whole_model
from fl_lightning.settings.method_settings import MethodSettings


@dataclass(frozen=True)
class Method:
    """A whole method: subclasses of `Strategy`, `Client` and `MethodSettings`.

    The table below names its classes by import path, so that reading it loads no torch.
    """

    strategy: Any
    client: Any
    settings: type[MethodSettings] = MethodSettings
    _: KW_ONLY
    description: str = ""
    codec: Any = None
    """A class that both halves build from the method's settings, for the uplink."""


def _split(
    description: str,
    settings: type[MethodSettings],
    strategy: str = "strategies.split:SplitLearning",
) -> Method:
    return Method(strategy, "clients.split:SplitClient", settings, description=description)


METHODS = {
    "fedavg": Method(
        "strategies.fedavg:FedAvg",
        "clients.fedavg:FedAvgClient",
        MethodSettings,
        description="float32 models both ways, averaged",
    ),
    "signsgd": Method(
        "strategies.signsgd:SignSGD",
        "clients.signsgd:SignSGDClient",
        whole_model.SignSGDSettings,
        description="the sign of each update, and a majority vote",
        codec="wire.codecs:Signs",
    ),
    "fedpaq": Method(
        "strategies.updates:QuantizedUpdates",
        "clients.updates:UpdateClient",
        whole_model.FedPAQSettings,
        description="updates quantized at one width",
        codec="wire.codecs:FixedWidth",
    ),
    "feddq": Method(
        "strategies.updates:QuantizedUpdates",
        "clients.updates:UpdateClient",
        whole_model.FedDQSettings,
        description="updates quantized at one step, so that widths fall",
        codec="wire.codecs:FixedStep",
    ),
    "dadaquant": Method(
        "strategies.dadaquant:DAdaQuant",
        "clients.dadaquant:DAdaQuantClient",
        whole_model.DAdaQuantSettings,
        description="updates quantized at a width for each round and client",
    ),
    "fedbif": Method(
        "strategies.fedbif:FedBiF",
        "clients.fedbif:FedBiFClient",
        whole_model.FedBiFSettings,
        description="clients train and upload one bit of each weight",
    ),
    "topk": Method(
        "strategies.updates:CompressedUpdates",
        "clients.updates:UpdateClient",
        whole_model.TopKSettings,
        description="the largest values of each update",
        codec="wire.topk:TopK",
    ),
    "qsgd": Method(
        "strategies.updates:CompressedUpdates",
        "clients.updates:UpdateClient",
        whole_model.QSGDSettings,
        description="updates quantized in steps of their L2 norm",
        codec="wire.qsgd:QSGD",
    ),
    "thrift": Method(
        "strategies.thrift:Thrift",
        "clients.thrift:ThriftClient",
        whole_model.ThriftSettings,
        description="a fraction of a bit a parameter, both ways",
    ),
    "sfl": _split("split learning, sending all activations", split.SplitSettings),
    "sample-reduce": _split("split, on a part of each epoch", split.SampleReduceSettings),
    "split-topk": _split("split, sending the largest activations", split.SplitTopKSettings),
    "idbl": _split("split, all through the narrowest bottleneck", split.IdBLSettings),
    "hetbl": _split("split, with a bottleneck for each group", split.HetBLSettings),
    "heterosfl": _split(
        "hetbl, with knowledge shared between the widths",
        split.HeteroSFLSettings,
        "strategies.heterosfl:HeteroSFL",
    ),
}
