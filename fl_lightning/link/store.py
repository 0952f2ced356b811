"""What a client remembers between messages."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from fl_lightning.codecs.trees import dump_tree, load_tree, read_tree, save_tree


class Store:
    """One client's memory: named slots, each a tree of tensors and plain values.

    A slot is either kept in memory, or spilled to a file under `folder`, if there is one,
    until it is next asked for. `live` is a cache of objects built from the slots, such as an
    autograd graph. It is never saved, so a client must work without it.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.live: Any = None
        self._folder = folder
        self._slots: dict[str, Any] = {}

    @property
    def slots(self) -> list[str]:
        return sorted(self._slots)

    def get(self, slot: str) -> Any:
        """Return a slot's value, or None."""
        value = self._slots.get(slot)
        return read_tree(value) if isinstance(value, Path) else value

    def keep(self, slot: str, value: Any) -> None:
        """Hold `value` itself, so that later changes to its tensors are part of the state."""
        self._slots[slot] = value

    def put(self, slot: str, value: Any) -> None:
        """Put away a value that is not needed before the next round."""
        if self._folder is None:
            self.keep(slot, value)
        else:
            save_tree(value, self._file(slot, self._folder))

    def pop(self, slot: str) -> Any:
        """Return a slot's value, or None, and remove the slot."""
        value = self.get(slot)
        if isinstance(path := self._slots.pop(slot, None), Path):
            path.unlink()
        return value

    def dump(self, slot: str) -> bytes:
        value = self._slots[slot]
        return value.read_bytes() if isinstance(value, Path) else dump_tree(value)

    def load(self, slot: str, data: bytes) -> None:
        """Undo `dump`."""
        if self._folder is None:
            self.keep(slot, load_tree(data))
        else:
            self._file(slot, self._folder).write_bytes(data)

    def _file(self, slot: str, folder: Path) -> Path:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(exist_ok=True)
        (folder / slot).unlink(missing_ok=True)  # ext4 would flush a replaced file to the disk
        self._slots[slot] = folder / slot
        return folder / slot

    def dumped(self) -> dict[str, bytes]:
        return {slot: self.dump(slot) for slot in self.slots}

    @classmethod
    def loaded(cls, slots: Mapping[str, bytes]) -> Self:
        """Undo `dumped`."""
        store = cls()
        for slot, data in slots.items():
            store.load(slot, data)
        return store
