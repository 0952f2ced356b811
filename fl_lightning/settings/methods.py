"""The method table: a name, its settings, and where its strategy and client live."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from fl_lightning.settings import split, whole_model
from fl_lightning.settings.method_settings import MethodSettings
from fl_lightning.settings.pipeline import CODECS


@dataclass(frozen=True)
class Method:
    """A whole method: subclasses of `Strategy`, `Client` and `MethodSettings`.

    The built-in ones name their classes by import path, so that listing them loads no torch.
    """

    strategy: Any
    client: Any
    settings: type[MethodSettings] = MethodSettings
    _: KW_ONLY
    description: str = ""
    codec: Any = None
    """A class that both halves build from the method's settings, for the uplink."""
    tables: tuple[str, ...] = ()
    """Which of `[uplink]`, `[downlink]` and `[server]` it heeds."""
    takes_late_replies: bool = False
    """Whether it works with `train.buffer`."""
    secure_halves: tuple[str, str] | None = None
    """Its strategy and client under `privacy.secure_aggregation`, if it needs only a sum."""
    takes_dp_sgd: bool = False
    """Whether its client uses its examples for nothing but plain steps of training."""


_OF_THE_MEAN = ("downlink", "server")
_ALL_TABLES = ("uplink", *_OF_THE_MEAN)


def _averaging(description: str, settings: Any, codec: str | None = None) -> Method:
    halves = "strategies.fedavg:FedAvg", "clients.fedavg:FedAvgClient"
    tables = _OF_THE_MEAN if codec else _ALL_TABLES
    return Method(
        *halves,
        settings,
        description=description,
        codec=codec,
        tables=tables,
        takes_late_replies=True,
        secure_halves=("strategies.secure:SecureFedAvg", "clients.secure:SecureClient"),
        takes_dp_sgd=True,
    )


def _preset(codec: str, description: str) -> Method:
    """Return FedAvg with one of the codecs."""
    return _averaging(description, CODECS[codec].settings, CODECS[codec].path)


def _split(
    description: str,
    settings: type[MethodSettings],
    strategy: str = "strategies.split:SplitLearning",
) -> Method:
    return Method(strategy, "clients.split:SplitClient", settings, description=description)


METHODS = {
    "fedavg": _averaging("float32 models both ways, averaged", MethodSettings),
    "signsgd": Method(
        "strategies.signsgd:SignSGD",
        "clients.fedavg:FedAvgClient",
        whole_model.SignSGDSettings,
        description="the sign of each update, and a majority vote",
        codec=CODECS["signsgd"].path,
        takes_late_replies=True,
        takes_dp_sgd=True,
    ),
    "fedpaq": _preset("fedpaq", "updates quantized at one width"),
    "feddq": _preset("feddq", "updates quantized at one step, so that widths fall"),
    "dadaquant": Method(
        "strategies.dadaquant:DAdaQuant",
        "clients.dadaquant:DAdaQuantClient",
        whole_model.DAdaQuantSettings,
        description="updates quantized at a width for each round and client",
        codec=CODECS["fedpaq"].path,
        tables=_OF_THE_MEAN,
    ),
    "fedbif": Method(
        "strategies.fedbif:FedBiF",
        "clients.fedbif:FedBiFClient",
        whole_model.FedBiFSettings,
        description="clients train and upload one bit of each weight",
    ),
    "topk": _preset("topk", "the largest values of each update"),
    "qsgd": _preset("qsgd", "updates quantized in steps of their L2 norm"),
    "thrift": _preset("thrift", "a fraction of a bit a parameter, both ways"),
    "sparseloco": Method(
        "strategies.sparseloco:SparseLoCo",
        "clients.sparseloco:SparseLoCoClient",
        whole_model.SparseLoCoSettings,
        description="the largest values of each tile in 2 bits, relayed to all",
        codec="codecs.sparseloco:LargestOfTiles",
        takes_dp_sgd=True,
    ),
    "scaffold": Method(
        "strategies.scaffold:Scaffold",
        "clients.scaffold:ScaffoldClient",
        whole_model.ScaffoldSettings,
        description="fedavg, with control variates against the clients' drift",
        tables=_ALL_TABLES,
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
