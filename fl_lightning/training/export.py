"""A finished run's model, in the form that its own library loads. No data is read."""

import json
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from fl_lightning.data.text import load_tokenizer
from fl_lightning.errors import InputError
from fl_lightning.models.build import build_model
from fl_lightning.models.huggingface import without_banners
from fl_lightning.models.inspection import model_fingerprint
from fl_lightning.models.tensors import assign, copy_of, tensors_of
from fl_lightning.plugins.references import is_reference
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.layout import MODEL
from fl_lightning.runs.model_file import read_model
from fl_lightning.settings.config import Config
from fl_lightning.settings.reader import config_from
from fl_lightning.tasks.spec import TaskSpec

log = logging.getLogger(__name__)


def export_model(
    folder: RunFolder, out: Path, overrides: Mapping[str, Any], weights: str = MODEL
) -> str:
    """Write into `out`, which appears whole or not at all. Return the code that loads it."""
    summary = folder.result().summary
    config, task = _model_config(summary["config"], overrides), TaskSpec.from_dict(summary["task"])
    config.model.require_installed()
    folder.checked_model(weights)
    model = build_model(config, task)
    folder.require_same_model(model_fingerprint(model))
    assign(tensors_of(model), read_model(folder, weights, tensors_of(model)))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
            (written := Path(scratch, "model")).mkdir()
            loading = _write(model, config, task, written, str(out))
            written.replace(out)
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}") from None
    return loading


def _model_config(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> Config:
    """Leave out the user's data, method and codecs, which may have been given as objects."""
    if other := overrides.keys() - {"model.name", "model.checkpoint"}:
        raise InputError(f"{min(other)}: only model.name and model.checkpoint can be given")
    document = dict(stored)
    if is_reference(stored["data"]["name"]):
        document["data"] = {"clients": stored["data"]["clients"]}
    tables = [document.get(way, {}).get("codec") for way in ("uplink", "downlink")]
    if any(map(is_reference, [stored["method"]["name"], *tables])):
        document = {k: v for k, v in document.items() if k not in ("method", "uplink", "downlink")}
    return config_from({**document, **overrides})


def _write(model: Any, config: Config, task: TaskSpec, folder: Path, shown: str) -> str:
    described = task.to_dict()
    if not hasattr(model, "save_pretrained"):
        safetensors.torch.save_file(copy_of(model.state_dict()), folder / MODEL)
        loading = f"  model.load_state_dict(safetensors.torch.load_file({f'{shown}/{MODEL}'!r}))"
    else:
        if task.target_mean and _unscale(model, task):
            del described["target_mean"], described["target_std"]
        checkpoint = config.model.checkpoint or model.config.name_or_path
        with without_banners():
            model.save_pretrained(folder)
            _save_tokenizer(checkpoint, config, folder)
        loading = _loading(model, checkpoint, task, shown)
    (folder / "task.json").write_text(json.dumps(described, indent=2), encoding="utf-8")
    if "target_mean" in described:
        loading += "\nIts outputs are standardised: see target_mean and target_std in task.json."
    return loading


def _save_tokenizer(checkpoint: str, config: Config, folder: Path) -> None:
    try:
        load_tokenizer(checkpoint).save_pretrained(folder)
    except InputError as error:
        if not config.model.is_own:
            raise
        log.warning("no tokenizer is saved: %s", error)


@torch.no_grad()
def _unscale(model: nn.Module, task: TaskSpec) -> bool:
    """Make the last layer give a regression's targets in the user's units, if it has a bias."""
    trained = [m for m in model.modules() if isinstance(m, nn.Linear) and m.weight.requires_grad]
    if not trained or (head := trained[-1]).bias is None or head.out_features != task.outputs:
        return False
    std = torch.tensor(task.target_std)
    head.weight.mul_(std[:, None])
    head.bias.mul_(std).add_(torch.tensor(task.target_mean))
    return True


def _loading(model: Any, checkpoint: str, task: TaskSpec, shown: str) -> str:
    if not hasattr(model, "get_base_model"):
        return f"  model = transformers.{type(model).__name__}.from_pretrained({shown!r})"
    base, head = model.get_base_model(), ""
    if not task.vocabulary:
        head = f", num_labels={base.config.num_labels}, pad_token_id={base.config.pad_token_id}"
    return (
        f"  base = transformers.{type(base).__name__}.from_pretrained({checkpoint!r}{head})\n"
        f"  model = peft.PeftModel.from_pretrained(base, {shown!r})"
    )
