"""The parts of the report."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    passed: bool = True

    def markdown(self) -> str:
        return f"## {self.title}{'' if self.passed else ': FAILED'}\n\n{self.text}\n"


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
