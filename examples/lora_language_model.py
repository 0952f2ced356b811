"""Four teams teach a language model to write documentation, and send only LoRA's adapters.

pip install '.[huggingface]'
fl-lightning run examples/lora_language_model.toml --out runs/lora   # downloads DistilGPT2
fl-lightning export runs/lora --out adapter
"""

import importlib
import inspect

import pandas as pd


def docstrings() -> pd.DataFrame:
    """Return the docstrings of four of Python's own modules, each of which is a client."""
    rows = [
        (name, " ".join(member.__doc__.split()))
        for name in ("asyncio", "inspect", "logging", "statistics")
        for _, member in inspect.getmembers(importlib.import_module(name), callable)
        if member.__doc__
    ]
    return pd.DataFrame(rows, columns=["module", "text"]).drop_duplicates("text")
