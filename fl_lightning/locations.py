"""Where the repository's top-level folders are, in a checkout and in an installed wheel."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def shipped_folder(name: str) -> Path:
    """Return `strategies`, `clients` or `configs`, whose names users' projects often have too."""
    is_wheel = (_PACKAGE / "configs").is_dir()
    return (_PACKAGE if is_wheel else _PACKAGE.parent) / name
