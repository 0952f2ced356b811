"""A hash of the source behind a user's object, so that a run notices when it has been edited."""

import ast
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from fl_lightning.plugins.loading import import_root, is_installed
from fl_lightning.plugins.references import GIVEN, name_key


def code_fingerprints(names: Mapping[str, str], objects: Mapping[str, Any]) -> dict[str, str]:
    """Return a hash of the source behind each of the user's objects, by its setting."""
    return {
        name_key(table): hashlib.sha256(b"\0".join(_sources(names[table], own))).hexdigest()
        for table, own in objects.items()
    }


def _sources(name: str, own: Any) -> list[bytes]:
    where = name.rpartition(":")[0]
    defined = own if inspect.isclass(own) or inspect.isroutine(own) else type(own)
    with suppress(OSError, TypeError):  # a notebook's classes have no source
        if where == GIVEN:
            return [inspect.getsource(defined).encode()]
        file = where if where.endswith(".py") else inspect.getfile(import_module(where))
        return sorted(path.read_bytes() for path in with_imports(Path(file)))
    return []


def with_imports(file: Path) -> set[Path]:
    """Return the file and all that it imports from its own folder, directly or not."""
    files, unread, root = {file}, [] if is_installed(str(file)) else [file], import_root(file)
    while unread:
        new = {path for path in _imported(unread.pop(), root) if path.is_file()} - files
        files |= new
        unread += new
    return files


def _imported(file: Path, root: Path) -> Iterator[Path]:
    """Yield every file that an import statement in this one could mean."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, module = getattr(node, "level", 0), getattr(node, "module", None)
                for alias in node.names:
                    path = file.parents[level - 1] if level else root
                    for word in f"{module or ''}.{alias.name}".strip(".").split("."):
                        path /= word
                        yield from (path.with_suffix(".py"), path / "__init__.py")
