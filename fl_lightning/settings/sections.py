"""The tables of a config, other than `[method]`."""

import math
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, field_validator

from fl_lightning.errors import InputError
from fl_lightning.machine import has_ray
from fl_lightning.plugins.references import is_reference
from fl_lightning.settings.fields import (
    ConflictError,
    Section,
    listed,
    match_name,
    name_or_reference,
    one_of,
    ray_address,
    real,
    switch_or_auto,
    whole,
)

MAX_CLIENTS = 10_000
DATASETS = (
    "digits",
    "cifar10",
    "cifar100",
    "svhn",
    "fashion-mnist",
    "mnist",
    "folder",
    "npz",
    "csv",
)
MODELS = ("cnn", "vgg11", "vgg11-half", "resnet18", "resnet34", "resnet20", "mlp", "huggingface")
_MLP_WIDTHS = (128, 64)

# For each model that can be cut: its usual cut, and the channels at each cut.
_CUTS = {
    "vgg11": (3, {2: 128, 3: 256, 4: 256}),
    "vgg11-half": (3, {2: 64, 3: 128, 4: 128}),
    "resnet20": (5, {3: 16, 4: 32, 5: 32}),
}

_PRECISIONS = {
    **dict.fromkeys(["32", "32-true", "fp32"], "float32"),
    **dict.fromkeys(["bf16-mixed", "bfloat16"], "bf16"),
}


def _as_text(name: Any) -> Any:
    """A column may well be called 2024."""
    return str(name) if isinstance(name, int) and not isinstance(name, bool) else name


Column = Annotated[str, BeforeValidator(_as_text)]
Columns = Annotated[
    tuple[Column, ...],
    BeforeValidator(lambda names: names if isinstance(names, list | tuple) else (names,)),
]


class DataSettings(Section):
    name: Annotated[str, name_or_reference(*DATASETS)] = "digits"
    """The data set."""
    root: Path = Path("data")
    """The folder that holds the data set or receives its download; for `npz`, the file; for
    `csv`, one file or a folder with `train.csv` and `test.csv`."""
    clients: Annotated[int, whole(1, MAX_CLIENTS)] = 10
    """How many clients share the training set."""
    partition: Annotated[str, one_of("iid", "dirichlet", "dirichlet-equal", "natural")] = "iid"
    """How it is shared: `iid`, `dirichlet`, `dirichlet-equal`, or `natural` by `client_column`."""
    alpha: Annotated[float, real(at_least=1e-6, at_most=1e6)] = 0.5
    """The Dirichlet concentration. The smaller, the fewer classes a client holds."""
    augment: bool = False
    """Random shifts, and mirroring unless the images are of digits."""
    train_size: Annotated[int | Literal["all"], whole(1, word="all")] = "all"
    """Use a random subset of the training set, of this size."""
    test_size: Annotated[int | Literal["all"], whole(1, word="all")] = "all"
    """Use a random subset of the test set, of this size."""
    validation: Annotated[float, real(at_least=0, below=1)] = 0.0
    """The share of the training set that is held out to choose the best round."""
    image_size: Annotated[int | Literal["auto"], whole(1, 4096, word="auto")] = "auto"
    """`folder` only: resize to squares of this side. `auto` takes the commonest size."""
    window: Annotated[tuple[Annotated[int, whole(-(2**31), 2**31)], ...], listed(2, fewest=0)] = ()
    """16-bit images only: the values that become black and white, as `[low, high]`. If empty, they
    come from the training images."""
    target: Columns = ()
    """The column or columns to predict, or the key of a dict example's label. If empty, `label`,
    `labels`, `target` or `y`."""
    text: Columns = ()
    """A table's column of free text, or two for pairs of texts."""
    client_column: Column = ""
    """The column that says which client a row belongs to. It is never an input."""
    max_tokens: Annotated[int | Literal["auto"], whole(2, 1_000_000, word="auto")] = "auto"
    """`huggingface` only: texts are cut to this many tokens. `auto` is the model's limit, up to
    512."""

    def resolved(self) -> Self:
        if len(self.window) == 1 or sorted(set(self.window)) != list(self.window):
            raise ConflictError("data.window", "must be a low value and a higher one")
        if len(self.text) > 2:
            raise ConflictError("data.text", "must be one column, or two for pairs of texts")
        if self.client_column and "partition" not in self.model_fields_set:
            return self.model_copy(update={"partition": "natural"})
        if self.partition == "natural" and not (self.is_own or self.name == "csv"):
            raise ConflictError("data.partition", f"{self.name} does not say who owns an example")
        if self.partition == "natural" and not (self.is_own or self.client_column):
            raise ConflictError("data.partition", "needs data.client_column")
        return self

    @property
    def is_own(self) -> bool:
        return is_reference(self.name)


class ModelSettings(Section):
    name: Annotated[str, name_or_reference(*MODELS)] = "cnn"
    """The architecture."""
    widths: Annotated[tuple[Annotated[int, whole(1, 8192)], ...], listed(16)] = (16, 32, 64)
    """For `cnn`, the channels of each convolution. For `mlp`, the units of each hidden layer,
    which are 128 and 64 by default."""
    init: Annotated[float | str, real(above=0, word=("auto", "kaiming"))] = "auto"
    """How a built-in model's convolutions start. `auto` is PyTorch's default, `kaiming` a Gaussian
    with a variance of 2 / fan-in, and a number the standard deviation of a Gaussian."""
    cut: Annotated[int | Literal["auto"], whole(0, word="auto")] = "auto"
    """Split methods only: the convolutions (for ResNet20, the blocks) on the client. `auto` is 3
    for VGG11, 5 for ResNet20, and all but the last for `cnn` and `mlp`. Of your own `nn.Sequential`
    it counts the layers, and `auto` gives the client half of those that have parameters."""
    checkpoint: str = ""
    """`huggingface` only: a model's name on the Hugging Face Hub, or its folder."""
    lora: Annotated[int, whole(0, 4096)] = 0
    """`huggingface` only: the rank of LoRA's adapters. With 0 the whole model is trained."""

    @property
    def is_own(self) -> bool:
        return is_reference(self.name)

    @property
    def is_external(self) -> bool:
        """Whether its code is not ours, so that nothing can be assumed of its layers."""
        return self.is_own or self.name == "huggingface"

    def resolved(self) -> Self:
        if self.name == "huggingface" and not self.checkpoint:
            raise ConflictError("model.name", "needs model.checkpoint, a model's name or folder")
        if self.name == "mlp" and "widths" not in self.model_fields_set:
            return self.model_copy(update={"widths": _MLP_WIDTHS})
        return self

    def require_installed(self) -> None:
        needed = ("transformers", *["peft"] * bool(self.lora)) if self.name == "huggingface" else ()
        if lacking := [package for package in needed if not find_spec(package)]:
            raise InputError(
                f"model.name = huggingface needs {lacking[0]}: in fl-lightning's folder, run "
                "pip install '.[huggingface]'"
            )

    def cuts(self) -> dict[int, int]:
        """Return the channels at each place where the model can be cut."""
        if self.name in ("cnn", "mlp"):
            return dict(enumerate(self.widths, 1))
        return _CUTS[self.name][1] if self.name in _CUTS else {}

    def with_cut(self) -> Self:
        """Resolve and check `cut`, for a split method."""
        if not self.cuts():
            raise ConflictError(
                "model.name", f"a split method needs one of cnn, {', '.join(_CUTS)}, mlp"
            )
        usual = _CUTS[self.name][0] if self.name in _CUTS else max(1, len(self.widths) - 1)
        cut = usual if self.cut == "auto" else self.cut
        if cut not in self.cuts():
            choices = ", ".join(map(str, self.cuts()))
            raise ConflictError("model.cut", f"must be one of {choices} for {self.name}")
        return self.model_copy(update={"cut": cut})


class TrainSettings(Section):
    rounds: Annotated[int, whole(1, 1_000_000)] = 20
    """How many rounds to train."""
    local_epochs: Annotated[int, whole(1, 10_000)] = 1
    """Passes over its own data that a client makes in a round."""
    local_steps: Annotated[int | Literal["auto"], whole(1, 1_000_000, word="auto")] = "auto"
    """Batches that each client trains on in a round, whatever its size. `auto` goes by
    `local_epochs`."""
    batch_size: Annotated[int, whole(1, 1_000_000)] = 32
    """Examples in one client's batch."""
    optimizer: Annotated[str, one_of("sgd", "adamw")] = "sgd"
    """The clients' optimizer: `sgd`, or `adamw` with PyTorch's β and ε."""
    lr: Annotated[float, real(above=0)] = 0.1
    """The clients' learning rate. With `adamw` the default is 0.001."""
    server_lr: Annotated[float | Literal["auto"], real(above=0, word="auto")] = "auto"
    """Split methods only: the learning rate of the server's half. `auto` is `lr`."""
    momentum: Annotated[float, real(at_least=0, below=1)] = 0.0
    """SGD momentum."""
    weight_decay: Annotated[float, real(at_least=0)] = 0.0
    """Weight decay, which `adamw` decouples from the gradient."""
    clip_norm: Annotated[float, real(at_least=0)] = 0.0
    """The largest L2 norm of a step's gradient. 0 leaves it as it is."""
    proximal: Annotated[float, real(at_least=0)] = 0.0
    """FedProx's μ: adds μ/2 · ‖w − w_received‖² to the loss. `train_loss` leaves that term out."""
    schedule: Annotated[str, one_of("constant", "cosine")] = "constant"
    """The learning rate over the rounds: `constant`, or `cosine` from full towards zero."""
    clients_per_round: Annotated[int | Literal["all"], whole(1, word="all")] = "all"
    """How many clients take part in a round, drawn by the seed."""
    precision: Annotated[str, one_of("float32", "bf16", **_PRECISIONS)] = "float32"
    """`float32`, or `bf16` for mixed precision in training steps. Weights, messages and the test
    pass stay float32."""
    evaluate_every: Annotated[int, whole(1)] = 1
    """Rounds between test passes. The last round always has one."""
    round_timeout: Annotated[float | Literal["auto"], real(above=0, at_most=1e7, word="auto")] = (
        "auto"
    )
    """The seconds after which a Ray worker counts as hung, or a round under `flwr run` goes on
    without a node. `auto` is 20 times the slowest round so far and at least 10 minutes, or 6 hours
    in the first round."""
    min_replies: Annotated[int | Literal["auto"], whole(1, word="auto")] = "auto"
    """The run stops if fewer clients answer in a round. `auto` stops only where no real node
    answers, never for `network.dropout`."""

    def resolved(self) -> Self:
        is_usual = self.optimizer == "sgd" or "lr" in self.model_fields_set
        return self if is_usual else self.model_copy(update={"lr": 1e-3})

    def steps(self, examples: int) -> int:
        """Return the batches in a round of a client with that many examples."""
        if self.local_steps != "auto":
            return self.local_steps
        return self.local_epochs * math.ceil(examples / self.batch_size)

    def batch_sizes(self, examples: int) -> list[int]:
        """Return the size of each of those batches. An epoch's last one may be short."""
        epoch = [min(self.batch_size, examples - at) for at in range(0, examples, self.batch_size)]
        return list(islice(cycle(epoch), self.steps(examples)))

    def tests(self, round_: int) -> bool:
        return round_ % self.evaluate_every == 0 or round_ == self.rounds

    def time_limit(self, slowest_round: float) -> float:
        if self.round_timeout != "auto":
            return self.round_timeout
        return max(600, 20 * slowest_round) if slowest_round else 6 * 3600

    def lr_factor(self, round_: int) -> float:
        """Return what the schedule multiplies the learning rates by in a round (from 1)."""
        if self.schedule == "constant":
            return 1.0
        return (1 + math.cos(math.pi * (round_ - 1) / self.rounds)) / 2


class NetworkSettings(Section):
    shares: Annotated[tuple[Annotated[float, real(above=0, at_most=1)], ...], listed(64)] = (1.0,)
    """Each group's share of the clients, slowest first. Equal shares if left out."""
    mbps: Annotated[tuple[Annotated[float, real(at_least=1e-6)], ...], listed(64)] = (10.0,)
    """Each group's link rate in megabits a second, both ways. 10 each if left out."""
    latency_ms: Annotated[float, real(at_least=0)] = 0.0
    """The delay of one message, one way."""
    dropout: Annotated[float, real(at_least=0, at_most=1)] = 0.0
    """The chance that a client misses a round, drawn by the seed."""

    def group_sizes(self, clients: int) -> list[int]:
        """Return the clients in each group, rounded by the largest remainders."""
        exact = [round(clients * share / sum(self.shares), 9) for share in self.shares]
        sizes = [math.floor(size) for size in exact]
        by_remainder = sorted(range(len(sizes)), key=lambda g: round(sizes[g] - exact[g], 9))
        for group in by_remainder[: clients - sum(sizes)]:
            sizes[group] += 1
        return sizes


class EngineSettings(Section):
    name: Annotated[str, one_of("ray", "local")] = "ray"
    """Where clients run: on `ray` actors, or `local` in this process. Where Ray is not
    installed, the default is `local`."""
    workers: Annotated[int | Literal["auto"], whole(1, 1024, word="auto")] = "auto"
    """`ray` only: how many actors. `auto` fills the CPUs or GPUs, with one a client at most."""
    threads: Annotated[int, whole(1, 1024)] = 1
    """Torch threads in each process. Results repeat exactly at the same count."""
    device: Annotated[str, one_of("auto", "cpu", "cuda")] = "auto"
    """`cpu`, `cuda`, or `auto` for a GPU where there is one. Apple's GPU (`mps`) is not used."""
    gpus_per_worker: Annotated[
        float | Literal["auto"], real(at_least=0, at_most=1, word="auto")
    ] = "auto"
    """`ray` only: a worker's share of a GPU, up to 1. `auto` shares out every visible GPU."""
    address: Annotated[str, ray_address()] = "local"
    """`ray` only: `local` starts a private Ray; `host:port` or `auto` joins a running cluster."""
    batch_clients: Annotated[bool | Literal["auto"], switch_or_auto()] = "auto"
    """Train many clients as one computation: `true`, `false`, or `auto` to do so on a GPU."""

    @field_validator("device", mode="before")
    @classmethod
    def _is_not_apples_gpu(cls, device: Any) -> Any:
        if match_name(device, ["mps", "mps:0"]):
            raise ValueError("Apple's GPU is not used; on a Mac, give cpu or auto")
        return device

    def resolved(self) -> Self:
        """Fall back on `local` where Ray is not installed and was not asked for."""
        if "name" in self.model_fields_set or self.address != "local" or has_ray():
            return self
        return self.model_copy(update={"name": "local"})

    def require_installed(self) -> None:
        """Raise an InputError if these settings need Ray and it is not installed."""
        if self.name == "ray" and not has_ray():
            asked = "name = ray" if self.address == "local" else f"address = {self.address}"
            raise InputError(
                f"engine.{asked}: Ray is not installed; install it, or give engine.name=local"
            )
