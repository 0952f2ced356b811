"""Nested dicts and lists of arrays, tensors, bytes and JSON values as bytes, with no pickle.

The result is a safetensors file. Its entry ``tree`` holds the structure as UTF-8 JSON. A tree
without torch tensors is written and read without torch.
"""

import importlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from fl_lightning.codecs.backend import is_tensor, to_numpy

_NUMPY_ONLY = {"library": "numpy"}


def dump_tree(tree: Any) -> bytes:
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
            tensors[key] = node.detach().to("cpu", copy=True).contiguous()
            return {"tensor": key}
        if isinstance(node, Mapping):  # as pairs, so that whole numbers stay keys
            return {"dict": [[name, structure(value)] for name, value in node.items()]}
        return [structure(item) for item in node] if isinstance(node, list | tuple) else node

    arrays["tree"] = np.frombuffer(json.dumps(structure(tree)).encode(), np.uint8)
    if not tensors:
        return bytes(_safetensors("numpy").save(arrays, _NUMPY_ONLY))
    from fl_lightning.codecs.torch_backend import TORCH

    tensors |= {key: TORCH.array(array.copy()) for key, array in arrays.items()}
    return bytes(_safetensors("torch").save(tensors))


def load_tree(data: bytes) -> Any:
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    entries = _safetensors(header.get("__metadata__", {}).get("library", "torch")).load(data)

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
