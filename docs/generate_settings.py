"""Rewrite the tables of settings.md from the settings classes: python docs/generate_settings.py."""

import json
from collections.abc import Iterable
from pathlib import Path

from fl_lightning.settings.config import Config
from fl_lightning.settings.data import DATASETS
from fl_lightning.settings.fields import Section
from fl_lightning.settings.methods import METHODS
from fl_lightning.settings.model import MODELS
from fl_lightning.settings.pipeline import PARTS, CodecSettings, ServerSettings, table_class
from fl_lightning.settings.reader import DEFAULT_METHOD, TABLES

PAGE = Path(__file__).with_name("settings.md")
MARKER = "<!-- Everything below is written by docs/generate_settings.py. -->\n"
NAMES = {"data": DATASETS, "model": MODELS}


def table(title: str, cls: type[Section], keys: Iterable[str], names: Iterable[str] = ()) -> str:
    lines = [f"\n## {title}\n", "| Key | Default | Meaning |", "|---|---|---|"]
    for key in keys:
        field = cls.model_fields[key]
        default = DEFAULT_METHOD if field.is_required() else field.default
        meaning = " ".join(str(field.description).split())
        if key == "name" and names:
            meaning += " One of " + ", ".join(f"`{name}`" for name in names)
            meaning += ", or [your own](your-own.md)."
        lines.append(f"| `{key}` | `{json.dumps(default, default=str)}` | {meaning} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    text = PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER
    text += table("Top level", Config, ["seed"])
    for name, cls in TABLES.items():
        text += table(
            f"`[{name}]`", cls, cls.model_fields, {**NAMES, "method": METHODS}.get(name, ())
        )
    for name, row in METHODS.items():
        if keys := [key for key in row.settings.model_fields if key != "name"]:
            text += table(f"`[method]` for `{name}`", row.settings, keys)
    text += parts("`[uplink]` and `[downlink]`", "downlink", CodecSettings)
    return text + parts("`[server]`", "server", ServerSettings)


def parts(title: str, name: str, base: type[Section]) -> str:
    """Return a table's own keys, and then those of each codec or optimizer that it can name."""
    text = table(title, base, base.model_fields)
    for choice in PARTS[name]:
        cls = table_class(name, choice)
        if keys := [key for key in cls.model_fields if key not in base.model_fields]:
            text += table(f"{title} for `{choice}`", cls, keys)
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
