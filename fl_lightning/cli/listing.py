"""`fl-lightning list`."""

import json
from collections.abc import Mapping
from pathlib import Path

from fl_lightning.settings.data import DATASETS
from fl_lightning.settings.files import shipped_configs, shipped_sweeps
from fl_lightning.settings.methods import METHODS, Method
from fl_lightning.settings.model import MODELS
from fl_lightning.settings.pipeline import CODECS, OPTIMIZERS, Part


def print_all() -> None:
    _print_table("Configs (fl-lightning run NAME)", _titles(shipped_configs()))
    _print_table("Sweeps (fl-lightning sweep NAME)", _titles(shipped_sweeps()))
    _print_table("Methods (method.name)", {name: _describe(row) for name, row in METHODS.items()})
    _print_table("Codecs (uplink.codec, downlink.codec)", _descriptions(CODECS))
    _print_table("Server optimizers (server.optimizer)", _descriptions(OPTIMIZERS))
    print(f"Data sets (data.name)\n  {', '.join(DATASETS)}\n")
    print(f"Models (model.name)\n  {', '.join(MODELS)}\n")
    print("A method, codec, data set or model may be your own, as file.py:object or module:object.")


def _titles(files: Mapping[str, Path]) -> dict[str, str]:
    return {
        name: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for name, path in files.items()
    }


def _descriptions(parts: Mapping[str, Part]) -> dict[str, str]:
    return {name: part.description for name, part in parts.items()}


def _describe(row: Method) -> str:
    defaults = " ".join(
        f"{key}={json.dumps(field.default, separators=(',', ':')).strip(chr(34))}"
        for key, field in row.settings.model_fields.items()
        if key != "name"
    )
    return f"{row.description}\n{defaults}".strip()


def _print_table(title: str, rows: Mapping[str, str]) -> None:
    print(title)
    width = max(map(len, rows))
    for name, text in rows.items():
        print(f"  {name:{width}}  " + text.replace("\n", "\n" + " " * (width + 4)))
    print()
