"""Texts as a Hugging Face model's tokens, held in one array and padded by batch."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fl_lightning.data.lazy import LazyDataset
from fl_lightning.errors import InputError
from fl_lightning.plugins.loading import error_context
from fl_lightning.settings.config import Config

_MOST_TOKENS = 512
_TEXTS_AT_ONCE = 10_000


@lru_cache(maxsize=1)
def load_tokenizer(checkpoint: str) -> Any:
    from transformers import AutoTokenizer

    with error_context("model.checkpoint", checkpoint):
        tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint)
        if len(tokenizer) <= len(set(tokenizer.all_special_tokens)):
            raise InputError("it has no tokenizer's files; save the tokenizer there too")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    tokenizer.padding_side = "right"
    return tokenizer


@dataclass(frozen=True)
class Tokens:
    """A Dataset of token rows of any length."""

    fields: dict[str, np.ndarray]
    """The tokens and, for pairs of texts, their segments, each with all rows end to end."""
    bounds: np.ndarray
    padding: int
    has_labels: bool

    def __getitem__(self, row: int) -> dict[str, Tensor]:
        span = slice(self.bounds[row], self.bounds[row + 1])
        return {
            name: torch.tensor(ids[span], dtype=torch.int64) for name, ids in self.fields.items()
        }

    def collate(self, rows: list[dict[str, Tensor]]) -> dict[str, Any]:
        batch: dict[str, Any] = {
            name: pad_sequence(
                [row[name] for row in rows], True, self.padding * (name == "input_ids")
            )
            for name in self.fields
        }
        batch["attention_mask"] = pad_sequence(
            [torch.ones_like(r["input_ids"]) for r in rows], True
        )
        return batch | {"labels": None} if self.has_labels else batch


def tokenized(texts: Sequence[Sequence[str]], config: Config, *, has_labels: bool) -> LazyDataset:
    """`texts` is one column, or two for pairs."""
    tokenizer, most = load_tokenizer(config.model.checkpoint), config.data.max_tokens
    if most == "auto":
        most = min(tokenizer.model_max_length, _MOST_TOKENS)
    elif most > tokenizer.model_max_length:
        raise InputError(f"data.max_tokens = {most}: the model takes {tokenizer.model_max_length}")
    pieces: dict[str, list[np.ndarray]] = {}
    lengths = [0]
    for start in range(0, len(texts[0]), _TEXTS_AT_ONCE):
        columns = (list(column[start : start + _TEXTS_AT_ONCE]) for column in texts)
        coded = tokenizer(*columns, truncation=True, max_length=most)
        lengths += map(len, coded["input_ids"])
        for name in ("input_ids", "token_type_ids")[: len(texts)]:
            if name in coded:
                pieces.setdefault(name, []).append(np.fromiter(chain(*coded[name]), np.int32))
    fields = {name: np.concatenate(own) for name, own in pieces.items()}
    tokens = Tokens(fields, np.cumsum(lengths), tokenizer.pad_token_id or 0, has_labels)
    digest = hashlib.sha256(tokens.bounds.tobytes() + fields["input_ids"].tobytes()).digest()
    size = sum(ids.nbytes for ids in fields.values())
    rows = np.arange(len(texts[0]))
    return LazyDataset(
        tokens, rows, digest, size, collate=tokens.collate, keeps_labels=not has_labels
    )
