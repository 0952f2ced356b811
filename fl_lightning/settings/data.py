"""The table `[data]`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from fl_lightning.plugins.references import is_reference
from fl_lightning.settings.fields import (
    COMMA_LIST,
    ConflictError,
    Section,
    name_or_reference,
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
    clients: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] = 10
    """How many clients share the training set."""
    partition: Literal["iid", "dirichlet", "dirichlet-equal", "natural"] = "iid"
    """How it is shared: `iid`, `dirichlet`, `dirichlet-equal`, or `natural` by `client_column`."""
    alpha: Annotated[float, Field(ge=1e-6, le=1e6)] = 0.5
    """The Dirichlet concentration. The smaller, the fewer classes a client holds."""
    augment: bool = False
    """Random shifts, and mirroring unless the images are of digits."""
    train_size: Annotated[int, Field(ge=1)] | Literal["all"] = "all"
    """Use a random subset of the training set, of this size."""
    test_size: Annotated[int, Field(ge=1)] | Literal["all"] = "all"
    """Use a random subset of the test set, of this size."""
    validation: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the training set that is held out to choose the best round."""
    image_size: Annotated[int, Field(ge=1, le=4096)] | Literal["auto"] = "auto"
    """`folder` only: resize to squares of this side. `auto` takes the commonest size."""
    window: Annotated[
        tuple[Annotated[int, Field(ge=-(2**31), le=2**31)], ...], Field(max_length=2), COMMA_LIST
    ] = ()
    """16-bit images only: the values that become black and white, as `[low, high]`. If empty, they
    come from the training images."""
    target: Columns = ()
    """The column or columns to predict, or the key of a dict example's label. If empty, `label`,
    `labels`, `target` or `y`."""
    text: Columns = ()
    """A table's column of free text, or two for pairs of texts."""
    client_column: Column = ""
    """The column that says which client a row belongs to. It is never an input."""
    max_tokens: Annotated[int, Field(ge=2, le=1_000_000)] | Literal["auto"] = "auto"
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
