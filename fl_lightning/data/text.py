"""Texts as a Hugging Face model's tokens, held in one array and padded by batch."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fl_lightning.data.chats import Chat, ChatTokenizer
from fl_lightning.data.examples import Encoder, Examples
from fl_lightning.data.lazy import LazyDataset
from fl_lightning.data.pretrained import Pretrained, open_pretrained, without_banners
from fl_lightning.errors import InputError
from fl_lightning.settings.config import Config
from fl_lightning.tasks.base import IGNORED
from fl_lightning.tasks.detection import standardised, with_target_scale
from fl_lightning.tasks.spec import TaskSpec

log = logging.getLogger(__name__)

_AUTO_TOKENS = 512
_NO_LIMIT = 2**31 - 1
_TEXTS_AT_ONCE = 10_000
_PIECE = re.compile(r".{1,4000000}(?:.*?\S(?=\n)|.*)", re.DOTALL)
"""As much of a long text as is tokenized at once, up to the end of a line."""

Row = dict[str, Any]
"""One example's ``input_ids``, and maybe its ``token_type_ids`` or ``labels``."""
Texts = Sequence[Sequence[Any]]
"""A column of texts, chats or blocks, or two for pairs, and then any column of responses."""


@dataclass(frozen=True)
class Tokens:
    """A Dataset of token rows of any length."""

    fields: dict[str, tuple[np.ndarray, np.ndarray]]
    """For each key of a `Row`, all rows end to end, and the bounds between them."""
    pad_id: int
    task: TaskSpec

    def __getitem__(self, row: int) -> dict[str, Tensor]:
        return {
            name: torch.tensor(ids[bounds[row] : bounds[row + 1]], dtype=torch.int64)
            for name, (ids, bounds) in self.fields.items()
        }

    def collate(self, rows: list[dict[str, Tensor]]) -> dict[str, Any]:
        fill = {"input_ids": self.pad_id, "labels": IGNORED}
        batch: dict[str, Any] = {
            name: pad_sequence([row[name] for row in rows], True, fill.get(name, 0))
            for name in self.fields
        }
        batch["attention_mask"] = pad_sequence(
            [torch.ones_like(row["input_ids"]) for row in rows], True
        )
        if not self.task.vocabulary:
            batch["labels"] = None  # the place for the examples' own
        elif not self.task.shifts_labels:
            batch["decoder_labels"] = batch["labels"]  # no model is given a batch's labels
        return batch


def language_task(config: Config) -> TaskSpec:
    """Return the task of a job that predicts tokens."""
    pretrained = open_pretrained(config.model)
    has_encoder = pretrained.config.is_encoder_decoder
    if has_encoder and not config.data.target:
        raise InputError(
            f"model.checkpoint = {pretrained.name}: an encoder-decoder needs data.target, the "
            "column of responses or classes"
        )
    task = replace(TaskSpec.of_tensors(None, ()), name="language-model")
    return replace(task, vocabulary=pretrained.vocabulary, shifts_labels=not has_encoder)


def fit_texts(
    texts: Texts,
    own: TaskSpec,
    config: Config,
    train: Examples,
    given: TaskSpec | None = None,
) -> tuple[TaskSpec, Encoder]:
    """Return the model's task, and what turns a table's row numbers into tokens.

    `own` is the task as the table gives it. A node with its own table is `given` the server's.
    """
    task = given or own
    if not (given or own.vocabulary):
        if config.model.keep_labels:
            task = open_pretrained(config.model).continued_task(own, train.labels)
        elif own.name == "regression":
            task = with_target_scale(own, train.labels)

    def encode(examples: Examples) -> Examples:
        rows, labels = cast(Tensor, examples.inputs).numpy(), examples.labels
        if task.target_mean:
            labels = standardised(labels, task)
        elif task.classes != own.classes and not given:
            numbers = torch.tensor([task.classes.index(name) for name in own.classes])
            labels = numbers[labels] if task.has_classes else labels[:, numbers.argsort()]
        chosen = [[column[row] for row in rows] for column in texts]
        return Examples(_tokenized(chosen, task, config), labels)

    return task, encode


def packed(documents: Iterable[str], config: Config) -> list[np.ndarray]:
    """Return the documents' tokens, end to end, in full blocks. What is left over is not used."""
    pretrained = open_pretrained(config.model)
    tokenizer, size = pretrained.tokenizer, _max_tokens(pretrained, config)
    size = min(size, _AUTO_TOKENS) if config.data.max_tokens == "all" else size
    start, pieces = _without_end(tokenizer("")["input_ids"], tokenizer), []
    for document in documents:
        texts = _PIECE.findall(document)
        coded = (tokenizer(text, add_special_tokens=False, verbose=False) for text in texts)
        rows = chain([start], (each["input_ids"] for each in coded), [_end(tokenizer, config)])
        pieces += [np.array(ids, np.int32) for ids in rows]
    tokens = np.concatenate(pieces)
    if len(tokens) < size:
        raise ValueError(f"it has {len(tokens)} tokens, too few for data.max_tokens = {size}")
    return list(tokens[: len(tokens) // size * size].reshape(-1, size))


def _tokenized(texts: Texts, task: TaskSpec, config: Config) -> LazyDataset:
    pretrained, count = open_pretrained(config.model), len(texts[0])
    most = _max_tokens(pretrained, config)
    pieces: dict[str, list[np.ndarray]] = defaultdict(list)
    with without_banners():
        for start in range(0, count, _TEXTS_AT_ONCE):
            columns = [column[start : start + _TEXTS_AT_ONCE] for column in texts]
            for row in _rows(columns, task, config, pretrained.tokenizer, most):
                for name, values in row.items():
                    pieces[name].append(np.array(values[:most], np.int32))
    fields = {
        name: (np.concatenate(rows), np.cumsum([0, *map(len, rows)]))
        for name, rows in pieces.items()
    }
    ids, bounds = fields["input_ids"]
    if (highest := int(ids.max(initial=0))) >= pretrained.vocabulary:
        token = pretrained.tokenizer.convert_ids_to_tokens(highest)
        raise InputError(f"model.checkpoint = {pretrained.name}: only its tokenizer has {token!r}")
    if not (lengths := np.diff(bounds)).all():
        text = texts[0][int(lengths.argmin())]
        raise InputError(f"model.checkpoint = {pretrained.name}: it has no token for {text!r:.80}")
    if idle := sum((labels == IGNORED).all() for labels in pieces.get("labels", ())):
        lack = f"a response, or a turn of the assistant, in the first {most} tokens"
        if idle == count:
            raise InputError(f"none of {count} examples has {lack} (data.max_tokens)")
        log.warning("%d of %d examples lack %s, and count for nothing", idle, count, lack)
    if config.data.name != "text" and (full := int((lengths == most).sum())):
        log.info("%d of %d texts reach the limit of %d tokens, and end there", full, count, most)
    digest = hashlib.sha256(bounds.tobytes() + ids.tobytes())
    for array in fields.get("labels", ()):
        digest.update(array.tobytes())
    tokens = Tokens(fields, pretrained.pad_id, task)
    return LazyDataset(
        tokens,
        np.arange(count),
        digest.digest(),
        sum(values.nbytes for values, _ in fields.values()),
        collate=tokens.collate,
        keeps_labels=bool(task.vocabulary),
    )


def _max_tokens(pretrained: Pretrained, config: Config) -> int:
    asked, limit = config.data.max_tokens, pretrained.max_tokens
    if isinstance(asked, str):
        return min(limit, _AUTO_TOKENS if asked == "auto" else _NO_LIMIT)
    if asked > limit:
        raise InputError(f"data.max_tokens = {asked}: the model takes {limit}")
    return asked


def _rows(texts: Texts, task: TaskSpec, config: Config, tokenizer: Any, most: int) -> Iterator[Row]:
    end = _end(tokenizer, config)
    if config.data.name == "text":
        yield from ({"input_ids": block} for block in texts[0])
    elif config.data.messages:
        yield from _chat_rows(texts[0], tokenizer, config)
    elif task.vocabulary and config.data.target:
        yield from _response_rows(texts, task, config, tokenizer, most)
    elif task.vocabulary:
        for ids in tokenizer(*texts, truncation=True, max_length=most)["input_ids"]:
            yield {"input_ids": _ending_in(end, ids)}
    else:
        coded = tokenizer(*texts, truncation=True, max_length=most)
        names = [name for name in ("input_ids", "token_type_ids") if name in coded]
        yield from ({name: coded[name][row] for name in names} for row in range(len(texts[0])))


def _chat_rows(chats: Iterable[Chat], tokenizer: Any, config: Config) -> Iterator[Row]:
    coder = ChatTokenizer(tokenizer, learns_end=config.data.end_token)
    if config.data.end_token and not coder.end_tokens():
        raise InputError(
            f"model.checkpoint = {config.model.checkpoint}: its chat template ends the assistant's "
            "turn with no special token, so a model could not learn to stop; add one to the "
            "template, or give data.end_token=false"
        )
    for ids, is_assistants in map(coder, chats):
        yield {"input_ids": ids, "labels": np.where(is_assistants, ids, IGNORED)}


def _response_rows(
    texts: Texts, task: TaskSpec, config: Config, tokenizer: Any, most: int
) -> Iterator[Row]:
    """Yield rows whose labels are the response alone. A prompt is coded as it is for generating."""
    (*parts, responses), end = texts, _end(tokenizer, config)
    prompts = ["\n\n".join(filter(None, row)) for row in zip(*parts, strict=True)]
    if not task.shifts_labels:
        coded = tokenizer(prompts, text_target=responses, truncation=True, max_length=most)
        for ids, labels in zip(coded["input_ids"], coded["labels"], strict=True):
            yield {"input_ids": ids, "labels": _ending_in(end, labels)}
    elif tokenizer.chat_template:
        chats = (
            [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
            for prompt, response in zip(prompts, responses, strict=True)
        )
        yield from _chat_rows(chats, tokenizer, config)
    else:
        answers = tokenizer(responses, add_special_tokens=False)["input_ids"]
        for ids, answer in zip(tokenizer(prompts)["input_ids"], answers, strict=True):
            prompt, labels = _without_end(ids, tokenizer), _ending_in(end, answer)
            yield {"input_ids": prompt + labels, "labels": [IGNORED] * len(prompt) + labels}


def _end(tokenizer: Any, config: Config) -> list[int]:
    return [tokenizer.eos_token_id] if config.data.end_token and tokenizer.eos_token else []


def _without_end(ids: list[int], tokenizer: Any) -> list[int]:
    return ids[:-1] if ids[-1:] == [tokenizer.eos_token_id] else ids


def _ending_in(end: list[int], ids: list[int]) -> list[int]:
    return ids if ids[-1:] == end else ids + end
