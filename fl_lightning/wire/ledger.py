"""The one record of which version of a model each client holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from fl_lightning.codecs.payload import Payload, size_of

NOTHING = -1


@dataclass
class Ledger:
    version: int = 0
    first_checksum: bytes = b""
    differences: list[Payload] = field(default_factory=list)
    """The latest ones, oldest first. The last leads to `version`."""
    held: dict[int, int] = field(default_factory=dict)
    """The version that each client has acknowledged."""
    is_pretrained: bool = False
    """If not, every client can build version 0 from the seed."""

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Undo `vars`. Checkpoints of format 1 have one more key, and may have one `difference`."""
        fields = {key: value for key, value in state.items() if key != "checks_models"}
        if last := fields.pop("difference", None):
            fields["differences"] = [last]
        return cls(**fields)

    def copy(self) -> Self:
        return replace(self, differences=list(self.differences), held=dict(self.held))

    def held_by(self, client: int) -> int:
        return self.held.get(client, NOTHING if self.is_pretrained else 0)

    def since(self, version: int) -> list[Payload] | None:
        """Return the differences from a version to the current one, if they are all still kept."""
        oldest = self.version - len(self.differences)
        return self.differences[version - oldest :] if version >= oldest else None

    def acknowledge(self, client: int, version: int | None = None) -> None:
        self.held[client] = self.version if version is None else version

    def forget(self, client: int) -> None:
        self.held[client] = NOTHING

    def advance(self, difference: Payload, budget: int = 0) -> None:
        """Keep this difference, and as many before it as fit with it into `budget` bytes."""
        self.version += 1
        self.differences.append(difference)
        sizes = [size_of(payload) for payload in self.differences]
        while len(sizes) > 1 and sum(sizes) > budget:
            del sizes[0], self.differences[0]
