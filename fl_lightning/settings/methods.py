"""The method table: a name, its settings, and where its strategy and client live."""

from dataclasses import dataclass

from fl_lightning.settings import split, whole_model
from fl_lightning.settings.method_settings import MethodSettings


@dataclass(frozen=True)
class Method:
    """One row of the table. Code is named by import path, so that reading it loads no torch."""

    description: str
    settings: type[MethodSettings]
    strategy: str
    client: str
    codec: str | None = None
    """A class that both halves build from the method's settings, for the uplink."""


def _split(
    description: str,
    settings: type[MethodSettings],
    strategy: str = "strategies.split:SplitLearning",
) -> Method:
    return Method(description, settings, strategy, "clients.split:SplitClient")


METHODS = {
    "fedavg": Method(
        "float32 models both ways, averaged",
        MethodSettings,
        "strategies.fedavg:FedAvg",
        "clients.fedavg:FedAvgClient",
    ),
    "signsgd": Method(
        "the sign of each update, and a majority vote",
        whole_model.SignSGDSettings,
        "strategies.signsgd:SignSGD",
        "clients.signsgd:SignSGDClient",
        "fl_lightning.wire.codecs:Signs",
    ),
    "fedpaq": Method(
        "updates quantized at one width",
        whole_model.FedPAQSettings,
        "strategies.updates:QuantizedUpdates",
        "clients.updates:UpdateClient",
        "fl_lightning.wire.codecs:FixedWidth",
    ),
    "feddq": Method(
        "updates quantized at one step, so that widths fall",
        whole_model.FedDQSettings,
        "strategies.updates:QuantizedUpdates",
        "clients.updates:UpdateClient",
        "fl_lightning.wire.codecs:FixedStep",
    ),
    "dadaquant": Method(
        "updates quantized at a width for each round and client",
        whole_model.DAdaQuantSettings,
        "strategies.dadaquant:DAdaQuant",
        "clients.dadaquant:DAdaQuantClient",
    ),
    "fedbif": Method(
        "clients train and upload one bit of each weight",
        whole_model.FedBiFSettings,
        "strategies.fedbif:FedBiF",
        "clients.fedbif:FedBiFClient",
    ),
    "topk": Method(
        "the largest values of each update",
        whole_model.TopKSettings,
        "strategies.updates:CompressedUpdates",
        "clients.updates:UpdateClient",
        "fl_lightning.wire.topk:TopK",
    ),
    "qsgd": Method(
        "updates quantized in steps of their L2 norm",
        whole_model.QSGDSettings,
        "strategies.updates:CompressedUpdates",
        "clients.updates:UpdateClient",
        "fl_lightning.wire.qsgd:QSGD",
    ),
    "thrift": Method(
        "a fraction of a bit a parameter, both ways",
        whole_model.ThriftSettings,
        "strategies.thrift:Thrift",
        "clients.thrift:ThriftClient",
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
