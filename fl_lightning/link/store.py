"""Where copies of a model, errors and optimizer state are kept: in memory, or on disk.

What is kept is a *tree*: dicts and lists of arrays, tensors, bytes and plain values.
"""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import numpy as np

from fl_lightning.codecs.backend import TORCH, Array, is_tensor
from fl_lightning.codecs.trees import dump_tree, load_tree

V = TypeVar("V")
_FEWEST_BYTES = 1024
"""A smaller array takes no more memory than the note of its place on disk."""
_BYTES_A_PART = 2**24


class Scratch:
    """A file without a name, in which the arrays of trees lie for as long as anything needs them.

    No cleaner of temporary folders can take it away, and it goes however the process ends.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder, self._end = folder, 0
        self.free: defaultdict[int, list[int]] = defaultdict(list)
        """The offsets of the unused extents, by their size."""

    @cached_property
    def file(self) -> IO[bytes]:
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=self._folder)

    def claim(self, size: int) -> int:
        if self.free[size]:
            return self.free[size].pop()
        self._end += size
        return self._end - size


class _Spilled:
    """An array, a tensor or bytes in a `Scratch`. Its extent is free again when this is dropped."""

    def __init__(self, leaf: Any, scratch: Scratch) -> None:
        self._is_tensor, self._is_bytes = is_tensor(leaf), isinstance(leaf, bytes)
        values = np.frombuffer(leaf, np.uint8) if self._is_bytes else leaf
        values = TORCH.array(values) if self._is_tensor else np.ascontiguousarray(values)
        self._shape, self._dtype, self._scratch = tuple(values.shape), values.dtype, scratch
        unit = 1 << max(0, values.nbytes.bit_length() - 5)  # few sizes, so that extents are reused
        self._size = -(-values.nbytes // unit) * unit
        self._offset = scratch.claim(self._size)
        scratch.file.seek(self._offset)
        scratch.file.write(self._buffer(values))

    def __del__(self) -> None:
        self._scratch.free[self._size].append(self._offset)

    def read(self) -> Any:
        values = (TORCH.xp if self._is_tensor else np).empty(self._shape, dtype=self._dtype)
        self._scratch.file.seek(self._offset)
        self._scratch.file.readinto(self._buffer(values))  # type: ignore[attr-defined]
        return values.tobytes() if self._is_bytes else values

    def _buffer(self, values: Array) -> Any:
        flat = values.reshape(-1)
        return flat.view(TORCH.xp.uint8).numpy() if self._is_tensor else flat.view(np.uint8)


def _mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(tree, Mapping):
        return {key: _mapped(value, function) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_mapped(each, function) for each in tree]
    return function(tree)


def hold(tree: Any, scratch: Scratch | None) -> Any:
    """Return the tree with its arrays moved to the scratch file, if there is one."""

    def held(leaf: Any) -> Any:
        is_array = isinstance(leaf, np.ndarray) or is_tensor(leaf)
        size = leaf.nbytes if is_array else len(leaf) if isinstance(leaf, bytes) else 0
        return _Spilled(leaf, scratch) if scratch and size >= _FEWEST_BYTES else leaf

    return _mapped(tree, held) if scratch else tree


def fetch(held: Any) -> Any:
    """Undo `hold`. Tensors that were on disk come back on the CPU."""
    return _mapped(held, lambda leaf: leaf.read() if isinstance(leaf, _Spilled) else leaf)


class Lazy(Mapping[Any, V]):
    """A mapping whose values are made anew each time that they are asked for."""

    def __init__(self, keys: Iterable[Any], value_of: Callable[[Any], V]) -> None:
        self._keys, self._value_of = dict.fromkeys(keys), value_of

    def __getitem__(self, key: Any) -> V:
        if key not in self._keys:
            raise KeyError(key)
        return self._value_of(key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class Stored(Lazy[Any]):
    """A model, or any other trees by name, that never changes and is read an entry at a time."""

    def __init__(self, held: Mapping[Any, Any]) -> None:
        super().__init__(held, lambda name: fetch(held[name]))

    @classmethod
    def of(cls, entries: Iterable[tuple[Any, Any]], scratch: Scratch | None) -> Self:
        return cls({name: hold(tree, scratch) for name, tree in entries})


def split_state(state: Any) -> tuple[Any, Mapping[str, bytes]]:
    """Part a tree into a small one and the entries of each `Stored` in it, to be saved in turn."""
    numbers: dict[int, int] = {}
    entries: dict[str, tuple[Stored, Any]] = {}

    def outline(node: Any) -> Any:
        if isinstance(node, Stored):
            number = numbers.setdefault(id(node), len(numbers))
            entries.update({f"{number}-{i}": (node, name) for i, name in enumerate(node)})
            return {"stored": number, "names": list(node)}
        if isinstance(node, Mapping):
            return {key: outline(value) for key, value in node.items()}
        return [outline(each) for each in node] if isinstance(node, list | tuple) else node

    return outline(state), Lazy(entries, lambda key: dump_tree(entries[key][0][entries[key][1]]))


def join_state(outline: Any, entries: Mapping[str, bytes], scratch: Scratch | None) -> Any:
    """Undo `split_state`. What was one `Stored` in several places is one again."""
    stored: dict[int, Stored] = {}

    def filled(node: Any) -> Any:
        match node:
            case {"stored": int(number), "names": names}:
                if number not in stored:
                    trees = (load_tree(entries[f"{number}-{i}"]) for i in range(len(names)))
                    stored[number] = Stored.of(zip(names, trees, strict=True), scratch)
                return stored[number]
            case dict():
                return {key: filled(value) for key, value in node.items()}
            case list():
                return [filled(each) for each in node]
        return node

    return filled(outline)


class Store:
    """One client's memory: named slots, each a tree.

    A slot is either kept in memory, or put away in the `scratch` file, if there is one, until it
    is next asked for. `live` is a cache of objects built from the slots, such as an autograd graph.
    It is never saved, so a client must work without it. `secrets` are the keys of a masked sum.
    They are never saved either, so that no copy of them can answer a second time.
    """

    def __init__(self, scratch: Scratch | None = None) -> None:
        self.live: Any = None
        self.secrets: dict[str, Any] = {}
        self._scratch = scratch
        self._slots: dict[str, Any] = {}
        self._put_away: set[str] = set()

    @property
    def slots(self) -> list[str]:
        return sorted(self._slots)

    def held(self, slot: str) -> Any:
        """Return a slot's value with its arrays still where they lie, for `fetch`, or None."""
        return self._slots.get(slot)

    def get(self, slot: str) -> Any:
        """Return a slot's value, or None."""
        return fetch(self.held(slot)) if slot in self._put_away else self.held(slot)

    def keep(self, slot: str, value: Any) -> None:
        """Hold `value` itself, so that later changes to its tensors are part of the state."""
        self._slots[slot] = value
        self._put_away.discard(slot)

    def put(self, slot: str, value: Any) -> Any:
        """Put away a value that is not needed before the next round, and return it as `held`."""
        self.keep(slot, held := hold(value, self._scratch))
        if self._scratch:
            self._put_away.add(slot)
        return held

    def drop(self, slot: str) -> None:
        self._slots.pop(slot, None)

    def pop(self, slot: str) -> Any:
        """Return a slot's value, or None, and remove the slot."""
        value = self.get(slot)
        self.drop(slot)
        return value

    def put_in_parts(self, name: str, arrays: Mapping[str, Array]) -> None:
        """Put away many arrays in several slots, since a checkpoint holds a slot in memory."""
        parts: defaultdict[int, dict[str, Array]] = defaultdict(dict)
        size = 0
        for key, values in arrays.items():
            size += values.nbytes
            parts[size // _BYTES_A_PART][key] = values
        for number, part in enumerate(parts.values()):
            self.put(f"{name}-{number}", part)

    def pop_parts(self, name: str) -> Iterator[dict[str, Array]]:
        """Undo `put_in_parts` a part at a time, and remove the slots."""
        for number in itertools.count():
            if (part := self.pop(f"{name}-{number}")) is None:
                return
            yield part

    def fork(self) -> "Store":
        """Return a store with the same values, whose slots can change without touching these."""
        fork = Store(self._scratch)
        fork._slots, fork._put_away = dict(self._slots), set(self._put_away)
        return fork

    def dump(self, slot: str) -> bytes:
        return dump_tree(self.get(slot))

    def load(self, slot: str, data: bytes) -> None:
        """Undo `dump`."""
        self.put(slot, load_tree(data))

    def dumped(self) -> dict[str, bytes]:
        return {slot: self.dump(slot) for slot in self.slots}

    @classmethod
    def loaded(cls, slots: Mapping[str, bytes]) -> Self:
        """Undo `dumped`."""
        store = cls()
        for slot, data in slots.items():
            store.load(slot, data)
        return store
