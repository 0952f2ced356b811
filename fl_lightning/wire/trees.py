"""Nested dicts and lists of tensors, bytes and JSON values as one byte string, with no pickle.

The result is a safetensors file. Its tensor ``tree`` holds the structure as UTF-8 JSON.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor


def _as_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def dump_tree(tree: Any) -> bytes:
    tensors: dict[str, Tensor] = {}

    def outline(node: Any) -> Any:
        if isinstance(node, Tensor | bytes):
            key = str(len(tensors))
            if isinstance(node, bytes):
                tensors[key] = _as_tensor(node)
                return {"bytes": key}
            tensors[key] = node.detach().to("cpu", copy=True).contiguous()
            return {"tensor": key}
        if isinstance(node, Mapping):  # as pairs, so that whole numbers stay keys
            return {"dict": [[key, outline(value)] for key, value in node.items()]}
        return [outline(item) for item in node] if isinstance(node, list | tuple) else node

    structure = json.dumps(outline(tree)).encode()
    return safetensors.torch.save({**tensors, "tree": _as_tensor(structure)})


def load_tree(data: bytes) -> Any:
    tensors = safetensors.torch.load(data)

    def filled(node: Any) -> Any:
        match node:
            case {"tensor": key}:
                return tensors.pop(key).clone()
            case {"bytes": key}:
                return tensors.pop(key).numpy().tobytes()
            case {"dict": pairs}:
                return {key: filled(value) for key, value in pairs}
            case list():
                return [filled(item) for item in node]
        return node

    return filled(json.loads(tensors["tree"].numpy().tobytes()))
