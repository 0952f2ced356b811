"""Chats as tokens, through the tokenizer's own template, and which of them are the assistant's."""

import json
import re
from contextlib import suppress
from os.path import commonprefix
from typing import Any

import numpy as np

from fl_lightning.errors import InputError

Chat = list[dict[str, Any]]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_GENERATION_BLOCK = re.compile(r"\{%-?\s*generation\s*-?%\}")
_STAND_IN = {"role": "assistant", "content": "\ue000"}  # a private character, which no text has


def as_chat(cell: Any) -> Chat:
    """Return a table's cell as messages that any template takes. Raises ValueError.

    A CSV file holds a chat as JSON, and pandas gives Parquet's lists as arrays.
    """
    chat = None
    with suppress(ValueError, TypeError):
        text = cell if isinstance(cell, str) else json.dumps(cell, default=np.ndarray.tolist)
        # Parquet gives every message the keys of all, and fills them with nulls.
        chat = json.loads(text, object_pairs_hook=lambda p: {k: v for k, v in p if v is not None})
    if not (chat and isinstance(chat, list) and all(_has(m, "role") for m in chat)):
        raise ValueError("no list of messages, each with a role and its content")
    for message in chat:
        if message["role"] not in _ROLES:
            raise ValueError(f"the role {message['role']!r:.40}, not one of {', '.join(_ROLES)}")
        if isinstance(parts := message.get("content"), list):
            if not all(_has(part, "text") for part in parts):
                raise ValueError("content that is not text")
            message["content"] = "".join(str(part["text"]) for part in parts)
    return chat


def _has(value: Any, key: str) -> bool:
    return isinstance(value, dict) and key in value


class ChatTokenizer:
    """Turns a chat into its tokens, and a mask of the assistant's turns with their end tokens."""

    def __init__(self, tokenizer: Any, *, learns_end: bool = True) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                "data.messages needs a model.checkpoint whose tokenizer has a chat template"
            )
        self._tokenizer, self._learns_end = tokenizer, learns_end
        self._has_blocks = bool(_GENERATION_BLOCK.search(tokenizer.get_chat_template()))
        added = tokenizer.added_tokens_decoder
        self._special = {id_ for id_, token in added.items() if token.special}
        self._special -= {tokenizer.unk_token_id} - {tokenizer.eos_token_id}

    def __call__(self, chat: Chat) -> tuple[list[int], np.ndarray]:
        is_marked = self._has_blocks and all(message.get("weight") != 0 for message in chat)
        try:
            ids, turns = self._marked_turns(chat) if is_marked else self._found_turns(chat)
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template fails on {chat!r:.80}: {error}") from None
        mask = np.zeros(len(ids), bool)
        for start, stop in turns:
            end = self._after_end_token(ids, start, stop) if self._learns_end else stop
            mask[start:end] = True
        return ids, mask

    def end_tokens(self) -> list[int]:
        """Return the token with which the assistant ends its turn, if the template has one."""
        ids, mask = self([{"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}])
        return [id_ for id_ in np.array(ids)[mask].tolist() if id_ in self._special][-1:]

    def _marked_turns(self, chat: Chat) -> tuple[list[int], Any]:
        """Return the tokens, and the range of each turn that the template itself marks."""
        coded = self._tokenizer.apply_chat_template(
            chat, return_dict=True, return_assistant_tokens_mask=True
        )
        edges = np.flatnonzero(np.diff([0, *coded["assistant_masks"], 0]))
        return coded["input_ids"], edges.reshape(-1, 2).tolist()

    def _found_turns(self, chat: Chat) -> tuple[list[int], Any]:
        """Most templates mark nothing. A turn is then the text that changes if it is replaced.

        It starts no later than generation would, so a template's space or `<think>` is learnt too.
        """
        text = self._tokenizer.apply_chat_template(chat, tokenize=False)
        coded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        starts, stops = np.array(coded["offset_mapping"]).T
        turns = []
        for turn, message in enumerate(chat):
            if message["role"] == "assistant" and message.get("weight") != 0:
                replaced = [*chat[:turn], _STAND_IN, *chat[turn + 1 :]]
                other = self._tokenizer.apply_chat_template(replaced, tokenize=False)
                start = _shared_length(text, other)
                stop = len(text) - _shared_length(text[start:][::-1], other[start:][::-1])
                if turn and text[:start].startswith(prompt := self._prompt(chat[:turn])):
                    start = len(prompt)
                turns.append((stops.searchsorted(start, "right"), starts.searchsorted(stop)))
        return coded["input_ids"], turns

    def _prompt(self, chat: Chat) -> str:
        options = {"tokenize": False, "add_generation_prompt": True}
        return str(self._tokenizer.apply_chat_template(chat, **options))

    def _after_end_token(self, ids: list[int], start: int, stop: int) -> int:
        """Return where a turn stops if it takes in the special token that ends it."""

        def first_visible(places: range) -> int | None:
            return next((at for at in places if self._tokenizer.decode([ids[at]]).strip()), None)

        for at in (first_visible(range(start, stop)[::-1]), first_visible(range(stop, len(ids)))):
            if at is not None and ids[at] in self._special:
                return max(stop, at + 1)
        return stop


def _shared_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 (these are no paths)
