"""The table `[model]`."""

from importlib.util import find_spec
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field

from fl_lightning.errors import InputError
from fl_lightning.plugins.references import is_reference
from fl_lightning.settings.fields import (
    COMMA_LIST,
    ConflictError,
    Positive,
    Section,
    name_or_reference,
)

MODELS = ("cnn", "vgg11", "vgg11-half", "resnet18", "resnet34", "resnet20", "mlp", "huggingface")
_MLP_WIDTHS = (128, 64)
_Pattern = Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)]
"""The layers of an `nn.Sequential` are named by numbers."""

# For each model that can be cut: its usual cut, and the channels at each cut.
_CUTS = {
    "vgg11": (3, {2: 128, 3: 256, 4: 256}),
    "vgg11-half": (3, {2: 64, 3: 128, 4: 128}),
    "resnet20": (5, {3: 16, 4: 32, 5: 32}),
}


class ModelSettings(Section):
    name: Annotated[str, name_or_reference(*MODELS)] = "cnn"
    """The architecture."""
    widths: Annotated[
        tuple[Annotated[int, Field(ge=1, le=8192)], ...],
        COMMA_LIST,
        Field(min_length=1, max_length=16),
    ] = (16, 32, 64)
    """For `cnn`, the channels of each convolution. For `mlp`, the units of each hidden layer,
    which are 128 and 64 by default."""
    init: Positive | Literal["auto", "kaiming"] = "auto"
    """How a built-in model's convolutions start. `auto` is PyTorch's default, `kaiming` a Gaussian
    with a variance of 2 / fan-in, and a number the standard deviation of a Gaussian."""
    cut: Annotated[int, Field(ge=0)] | Literal["auto"] = "auto"
    """Split methods only: the convolutions (for ResNet20, the blocks) on the client. `auto` is 3
    for VGG11, 5 for ResNet20, and all but the last for `cnn` and `mlp`. Of your own `nn.Sequential`
    it counts the layers, and `auto` gives the client half of those that have parameters."""
    weights: str = ""
    """A safetensors file, or the folder of a finished run, that holds the first model."""
    local: Annotated[tuple[_Pattern, ...], COMMA_LIST] = ()
    """Tensors that stay with each client: names of layers or tensors, which may have `*`, or
    `batchnorm` for all BatchNorm layers. Each client is tested with its own."""
    checkpoint: str = ""
    """`huggingface` only: a model's name on the Hugging Face Hub, or its folder."""
    revision: str = ""
    """`huggingface` only: the checkpoint's branch, tag or commit on the Hub."""
    trust_remote_code: bool = False
    """`huggingface` only: whether the checkpoint's own Python code may be run, by every client."""
    keep_labels: bool = True
    """`huggingface` only: a checkpoint that was already tuned on the data's classes keeps its own
    list of them, and one for regression its units. With `false`, the data alone decides."""
    lora: Annotated[int, Field(ge=0, le=4096)] = 0
    """`huggingface` only: the rank of LoRA's adapters. With 0 the whole model is trained."""
    dtype: Literal["auto", "float32", "bfloat16", "checkpoint"] = "auto"
    """With `lora` only: the frozen base's. `auto` is float32, but keeps a checkpoint's bfloat16
    except for regression. `checkpoint` keeps float16 too, in which small gradients are lost."""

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
