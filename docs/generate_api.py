"""Rewrite api.md from the public names' docstrings: python docs/generate_api.py."""

import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fl_lightning

PAGE = Path(__file__).with_name("api.md")
OPENING = """# Python API

<!-- This page is written by docs/generate_api.py, from the docstrings. -->

These are all the public names of `fl_lightning`. They keep working in later releases; anything
else in the package may change.
"""
TOPICS = {
    "Running a job": ("run", "resume", "Result", "InputError", "RunError"),
    "Compressing a Flower app": ("CompressionMod", "CompressedStrategy"),
    "Writing a codec": ("Codec", "ModelCodec", "pack", "unpack"),
    "Writing a method": (
        *("Method", "MethodSettings", "Strategy", "Client"),
        *("average_replies", "read_plain", "write_plain"),
    ),
}


def call(name: str, function: Callable[..., Any]) -> str:
    """Return a signature without its annotations, which name private types."""
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return name + re.sub(r"<class '[\w.]*\.(\w+)'>", r"\1", text).replace("'", '"')


def markdown(docstring: str) -> str:
    def section(match: re.Match[str]) -> str:
        body = textwrap.dedent(match[2]).strip()
        if match[1] == "Example":
            return f"```python\n{body}\n```\n\n"
        entries = (" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?=\S)", body))
        lines = "".join(f"- `{name}`: {text}\n" for name, _, text in entries)
        return f"{'Arguments' if match[1] == 'Args' else match[1]}:\n\n{lines}\n"

    pattern = r"^(Args|Attributes|Raises|Example):\n((?:(?: {4}.*)?\n)+)"
    text = inspect.cleandoc(docstring) + "\n"
    return re.sub(pattern, section, text, flags=re.MULTILINE).strip()


def entry(name: str) -> str:
    value = getattr(fl_lightning, name)
    members = vars(value) if inspect.isclass(value) else {}
    function = members.get("__init__") if members else value
    has_arguments = inspect.isfunction(function) and name not in ("Strategy", "Client", "Result")
    parts = [f"### `{name}`"]
    parts += [f"```python\n{call(name, function)}\n```"] if has_arguments else []
    parts.append(markdown(value.__doc__))
    for key, member in members.items():
        if not key.startswith("_") and inspect.isfunction(member) and member.__doc__:
            parts.append(f"**`{call(key, member)}`**. {markdown(member.__doc__)}")
        elif not key.startswith("_") and isinstance(member, property) and member.__doc__:
            parts.append(f"**`{key}`**. {markdown(member.__doc__)}")
    return "\n\n".join(parts)


def page() -> str:
    sections = ("\n\n".join([f"## {t}", *map(entry, names)]) for t, names in TOPICS.items())
    return OPENING + "\n" + "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
