"""Nested dicts and lists of arrays, tensors, bytes and JSON values as bytes, with no pickle.

The result is a safetensors file. Its entry ``tree`` holds the structure as UTF-8 JSON. A tree
without torch tensors is written and read without torch.
"""

import importlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from fl_lightning.codecs.backend import TORCH, is_tensor, to_numpy

_NUMPY_ONLY = {"library": "numpy"}


def dump_tree(tree: Any) -> bytes:
    library, entries, metadata = _flattened(tree)
    return bytes(_safetensors(library).save(entries, metadata))


def save_tree(tree: Any, path: Path) -> None:
    """Write what `dump_tree` would return, with several copies fewer."""
    library, entries, metadata = _flattened(tree)
    try:
        _safetensors(library).save_file(entries, path, metadata)
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from error


def _flattened(tree: Any) -> tuple[str, dict[str, Any], dict[str, str] | None]:
    storages: set[int] = set()
    arrays: dict[str, np.ndarray] = {}
    tensors: dict[str, Any] = {}

    def structure(node: Any) -> Any:
        key = str(len(arrays) + len(tensors))
        if isinstance(node, bytes):
            arrays[key] = np.frombuffer(node, np.uint8)
            return {"bytes": key}
        if isinstance(node, np.ndarray | np.generic) and not isinstance(node, float | str):
            if node.dtype.kind not in "biuf":
                raise TypeError(f"an array of {node.dtype} cannot be stored")
            arrays[key] = np.asarray(node, order="C")
            return {"array": key}
        if is_tensor(node):
            tensor = node.detach().cpu().contiguous()
            storage = tensor.untyped_storage().data_ptr()
            tensors[key] = tensor.clone() if storage in storages else tensor  # none may share one
            storages.add(storage)
            return {"tensor": key}
        if isinstance(node, Mapping):  # as pairs, so that whole numbers stay keys
            return {"dict": [[name, structure(value)] for name, value in node.items()]}
        return [structure(item) for item in node] if isinstance(node, list | tuple) else node

    arrays["tree"] = np.frombuffer(json.dumps(structure(tree)).encode(), np.uint8)
    if not tensors:
        return "numpy", arrays, _NUMPY_ONLY
    tensors |= {key: TORCH.array(array.copy()) for key, array in arrays.items()}
    return "torch", tensors, None


def load_tree(data: bytes) -> Any:
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    entries = _safetensors(header.get("__metadata__", {}).get("library", "torch")).load(data)
    return _rebuilt(entries)


def read_tree(path: Path) -> Any:
    with safe_open(path, "numpy") as file:
        library = (file.metadata() or {}).get("library", "torch")
    return _rebuilt(_safetensors(library).load_file(path))


def _rebuilt(entries: dict[str, Any]) -> Any:
    def filled(node: Any) -> Any:
        match node:
            case {"tensor": key}:
                return entries.pop(key).clone()
            case {"array": key}:
                return to_numpy(entries.pop(key)).copy()
            case {"bytes": key}:
                return to_numpy(entries.pop(key)).tobytes()
            case {"dict": pairs}:
                return {name: filled(value) for name, value in pairs}
            case list():
                return [filled(item) for item in node]
        return node

    return filled(json.loads(to_numpy(entries["tree"]).tobytes()))


def _safetensors(library: str) -> Any:
    return importlib.import_module(
        "safetensors.numpy" if library == "numpy" else "safetensors.torch"
    )
