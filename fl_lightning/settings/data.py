"""The table `[data]`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from fl_lightning.plugins.references import is_reference
from fl_lightning.settings.fields import (
    COMMA_LIST,
    ConflictError,
    Section,
    name_or_reference,
)

MAX_CLIENTS = 10_000
TABLE_FORMATS = ("csv", "jsonl", "parquet", "xlsx", "text")
USERS_FILES = ("folder", "npz", *TABLE_FORMATS)
DATASETS = ("digits", "cifar10", "cifar100", "svhn", "fashion-mnist", "mnist", *USERS_FILES)
USUAL_GAPS = ("NA", "N/A", "#N/A", "NaN", "nan", "NULL", "?")
"""The words that `data.missing = "auto"` takes for a gap, where that merges nothing."""


def _as_text(name: Any) -> Any:
    """A column may well be called 2024."""
    return str(name) if isinstance(name, int | float) and not isinstance(name, bool) else name


def _known_encoding(name: str) -> str:
    try:
        "a".encode("ascii" if name == "auto" else name)
    except (LookupError, ValueError):
        raise ValueError("must be an encoding that Python knows, such as cp932") from None
    return name


Column = Annotated[str, BeforeValidator(_as_text)]
Columns = Annotated[
    tuple[Column, ...],
    BeforeValidator(lambda names: names if isinstance(names, list | tuple) else (names,)),
]
Missing = Literal["auto"] | tuple[str, ...]


class DataSettings(Section):
    name: Annotated[str, name_or_reference(*DATASETS)] = "digits"
    """The data set."""
    root: Path = Path("data")
    """The folder that holds the data set or receives its download; for `npz`, the file; for a
    [table](tables.md), one file or a folder with `train`, `test` and `val` files."""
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
    validation: Annotated[float, Field(ge=0, lt=1)] | Literal["auto"] = "auto"
    """The share of the training set that is held out to choose the best round. `auto` takes the
    data's own validation split, if it has one, and 0 takes none."""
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
    messages: Column = ""
    """A table's column of chats, each a list of messages with a `role` and a `content`."""
    missing: Literal["auto"] | Columns = "auto"
    """The words or numbers that mean a gap in a table, beside an empty cell. `auto` takes `NA`, `?`
    and the like for gaps, and stops where they could be values."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] = "auto"
    """The encoding of a table's files that are neither UTF-8 nor UTF-16, such as `cp932` for
    Shift-JIS. `auto` is Windows-1252, and stops at text that looks like another script, and at a
    class, a client or a text that a Central European or Turkish reader would spell otherwise."""
    categorical: Columns = ()
    """A table's columns that hold categories, whatever they look like."""
    ignore: Columns = ()
    """A table's columns that are not inputs."""
    client_column: Column = ""
    """The column that says which client a row belongs to. It is never an input."""
    max_tokens: Annotated[int, Field(ge=2, le=1_000_000)] | Literal["all", "auto"] = "all"
    """`huggingface` only: texts are cut to this many tokens. `all` is as many as the model takes,
    and `auto` the same up to 512. It is also the size of a block of plain text, for
    which `all` is `auto`."""
    end_token: bool = True
    """`huggingface` only: whether a language model's texts and responses end in the tokenizer's
    end token, so that it learns to stop."""

    def resolved(self) -> Self:
        if len(self.window) == 1 or sorted(set(self.window)) != list(self.window):
            raise ConflictError("data.window", "must be a low value and a higher one")
        if len(self.text) > 2:
            raise ConflictError("data.text", "must be one column, or two for pairs of texts")
        if self.messages and (self.text or self.target):
            raise ConflictError("data.messages", "chats need neither data.text nor data.target")
        if both := {*self.ignore} & {*self.target, *self.text, *self.categorical, self.messages}:
            raise ConflictError("data.ignore", f"another setting names {min(both)} too")
        if self.client_column and "partition" not in self.model_fields_set:
            return self.model_copy(update={"partition": "natural"})
        if self.partition == "natural" and not (self.is_own or self.is_table):
            raise ConflictError("data.partition", f"{self.name} does not say who owns an example")
        if self.partition == "natural" and not (self.is_own or self.client_column):
            raise ConflictError("data.partition", "needs data.client_column")
        return self

    @property
    def is_own(self) -> bool:
        return is_reference(self.name)

    @property
    def is_table(self) -> bool:
        """Whether the data is a table in a file."""
        return self.name in TABLE_FORMATS

    @property
    def is_users_files(self) -> bool:
        """Whether it takes `root`, and not the name alone, to say which data this is."""
        return self.name in USERS_FILES

    @property
    def takes_validation(self) -> bool:
        """Whether to read the data's own validation split."""
        return self.validation == "auto"
