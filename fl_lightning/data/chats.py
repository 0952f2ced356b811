"""Chats as tokens, through the tokenizer's own template, and which of them are the assistant's."""

import re
from os.path import commonprefix
from typing import Any

import numpy as np

from fl_lightning.errors import InputError

Chat = list[dict[str, Any]]

_GENERATION_BLOCK = re.compile(r"\{%-?\s*generation\s*-?%\}")
_STAND_IN = {"role": "assistant", "content": "\ue000"}  # a private character, which no text has


class ChatTokenizer:
    """Turns a chat into its tokens, and a mask of the assistant's turns with their end tokens."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                "data.messages needs a model.checkpoint whose tokenizer has a chat template"
            )
        self._tokenizer = tokenizer
        self._has_blocks = bool(_GENERATION_BLOCK.search(tokenizer.get_chat_template()))
        added = tokenizer.added_tokens_decoder
        self._special = {id_ for id_, token in added.items() if token.special}
        self._special -= {tokenizer.unk_token_id} - {tokenizer.eos_token_id}

    def __call__(self, chat: Chat) -> tuple[list[int], np.ndarray]:
        try:
            ids, turns = self._marked_turns(chat) if self._has_blocks else self._found_turns(chat)
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template fails on {chat!r:.80}: {error}") from None
        mask = np.zeros(len(ids), bool)
        for start, stop in turns:
            mask[start : self._after_end_token(ids, start, stop)] = True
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
        """Most templates mark nothing. A turn is then the text that changes if it is replaced."""
        text = self._tokenizer.apply_chat_template(chat, tokenize=False)
        coded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        starts, stops = np.array(coded["offset_mapping"]).T
        turns = []
        for turn, message in enumerate(chat):
            if message["role"] == "assistant":
                replaced = [*chat[:turn], _STAND_IN, *chat[turn + 1 :]]
                other = self._tokenizer.apply_chat_template(replaced, tokenize=False)
                start = _shared_length(text, other)
                stop = len(text) - _shared_length(text[start:][::-1], other[start:][::-1])
                turns.append((stops.searchsorted(start, "right"), starts.searchsorted(stop)))
        return coded["input_ids"], turns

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
