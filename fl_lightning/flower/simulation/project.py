"""A Flower app as its pyproject.toml describes it."""

import importlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, Self

import click

from fl_lightning.errors import InputError
from fl_lightning.plugins.loading import describe
from fl_lightning.settings.files import read_toml
from fl_lightning.wire.flower_private import flatten_dict, parse_config_args

_OUR_COMPONENTS = {"serverapp": "fl_lightning.app:server", "clientapp": "fl_lightning.app:client"}


@dataclass(frozen=True)
class Project:
    folder: Path
    components: dict[str, str]
    run_config: dict[str, Any]

    @classmethod
    def read(cls, folder: Path, overrides: Sequence[str]) -> Self:
        path = folder.expanduser().absolute() / "pyproject.toml"
        table = _table(read_toml(path), "tool", "flwr", "app")
        components = {name: _table(table, "components").get(name) for name in _OUR_COMPONENTS}
        for name, reference in components.items():
            if ":" not in str(reference):
                raise InputError(
                    f'{path} needs {name} = "module:object" under [tool.flwr.app.components]'
                )
        try:
            defaults, given = flatten_dict(_table(table, "config")), parse_config_args([*overrides])
        except (ValueError, OSError, click.ClickException) as error:
            raise InputError(f"cannot read the run config: {error}") from None
        if any(text.strip() for text in overrides) and not given:
            raise InputError(f"--run-config takes key=value words, not {overrides[0]!r}")
        if unknown := sorted(given.keys() - defaults.keys()):
            raise InputError(
                f"--run-config {unknown[0]}: [tool.flwr.app.config] in {path} has only "
                f"{', '.join(defaults) or 'no keys'}"
            )
        return cls(path.parent, {k: str(v) for k, v in components.items()}, defaults | given)

    @property
    def is_ours(self) -> bool:
        return self.components == _OUR_COMPONENTS

    def load(self, component: str, kind: type) -> Any:
        """Import a component as Flower would, with the app's folder first on the path."""
        sys.path.insert(0, str(self.folder))
        reference = self.components[component]
        module, _, name = reference.partition(":")
        try:
            loaded = reduce(getattr, name.split("."), importlib.import_module(module))
        except Exception as error:
            raise InputError(f"cannot load {component} = {reference}: {describe(error)}") from None
        if not isinstance(loaded, kind):
            raise InputError(f"{component} = {reference} is not a {kind.__name__}")
        return loaded


def _table(document: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}
