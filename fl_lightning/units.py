"""Quantities as people read them."""


def format_bytes(count: float) -> str:
    """Return a size in decimal units, such as ``1.36 MB``."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} TB"
