"""A finished run's model, in the form that its own library loads. No data is read."""

import copy
import json
import logging
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from fl_lightning.data.chats import ChatTokenizer
from fl_lightning.data.pretrained import TASK_FILE, Pretrained, open_pretrained, without_banners
from fl_lightning.errors import InputError
from fl_lightning.models.build import build_model
from fl_lightning.models.huggingface import AUTO_CLASSES, task_type
from fl_lightning.models.inspection import model_fingerprint
from fl_lightning.models.personal import personal_name, shared_and_local
from fl_lightning.models.tensors import assign, copy_of
from fl_lightning.plugins.references import GIVEN, is_reference
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.layout import MODEL
from fl_lightning.runs.model_file import metadata_of, read_model
from fl_lightning.settings.config import Config
from fl_lightning.settings.earlier import former_values
from fl_lightning.settings.reader import config_from
from fl_lightning.settings.split import HetBLSettings
from fl_lightning.tasks.spec import TaskSpec

log = logging.getLogger(__name__)

_BASE_CONFIG = "base_config"


def export_model(
    folder: RunFolder,
    out: Path,
    overrides: Mapping[str, Any],
    weights: str = MODEL,
    client: int | None = None,
) -> str:
    """Write into `out`, which appears whole or not at all. Return the code that loads it."""
    summary = folder.result().summary
    if "model.name" not in overrides and summary["config"]["model"]["name"].startswith(GIVEN):
        raise InputError(
            "the run was given its model as an object; give model.name=file.py:Class, or load "
            f"{folder.checked_model(weights)} into it with load_state_dict"
        )
    config, task = _model_config(summary["config"], overrides), TaskSpec.from_dict(summary["task"])
    config.model.require_installed()
    if config.model.local and client not in range(config.data.clients):
        last = config.data.clients - 1
        raise InputError(f"each client has a model of its own; give --client, from 0 to {last}")
    if client is not None and not config.model.local:
        raise InputError("--client: the run has no model.local, so all clients have one model")
    folder.checked_model(weights)
    model = build_model(config, task)
    folder.require_same_model(model_fingerprint(model))
    shared, local = shared_and_local(model, config.model)
    own = shared | {personal_name(client or 0, name): tensor for name, tensor in local.items()}
    assign(own, read_model(folder, weights, own))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
            (written := Path(scratch, "model")).mkdir()
            loading = _write(model, config, task, written, out)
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
    return config_from({**document, **former_values(stored), **overrides})


def _write(model: Any, config: Config, task: TaskSpec, folder: Path, shown: Path) -> str:
    """Write into `folder`, and return code that loads the model once that has become `shown`."""
    if hasattr(model, "save_pretrained"):
        task = _in_users_units(model, task)
        with without_banners():
            lines = _write_transformer(model, config, task, folder, shown)
    else:
        safetensors.torch.save_file(copy_of(model.state_dict()), folder / MODEL, metadata_of(task))
        lines = [f"model.load_state_dict(safetensors.torch.load_file({str(shown / MODEL)!r}))"]
        if isinstance(config.method, HetBLSettings):
            lines.insert(0, "# First insert the bottleneck at the cut: see docs/methods/split.md.")
    (folder / TASK_FILE).write_text(json.dumps(task.to_dict(), indent=2), encoding="utf-8")
    loading = "\n".join(f"  {line}" for line in lines)
    if task.target_mean:
        loading += f"\nIts outputs are standardised: see target_mean and target_std in {TASK_FILE}."
    return loading


@torch.no_grad()
def _in_users_units(model: nn.Module, task: TaskSpec) -> TaskSpec:
    """Fold a regression's scale into the last layer, if that has a bias. Return what is left."""
    base = _base_of(model)
    layers = [m for m in base.modules() if isinstance(m, nn.Linear) and m.weight.requires_grad]
    body = set(getattr(base, "base_model", base).modules())  # which may be listed after the head
    trained = [layer for layer in layers if layer not in body] or layers
    head = trained[-1] if trained and task.target_mean else None
    if head is None or head.bias is None or head.out_features != task.outputs:
        return task
    std = torch.tensor(task.target_std)
    head.weight.mul_(std[:, None])
    head.bias.mul_(std).add_(torch.tensor(task.target_mean))
    return replace(task, target_mean=(), target_std=())


def _write_transformer(
    model: Any, config: Config, task: TaskSpec, folder: Path, shown: Path
) -> list[str]:
    settings, source = config.model, model.config.name_or_path
    if hasattr(model, "get_base_model") and not source:  # no checkpoint holds its base
        model = model.merge_and_unload()
    base = _base_of(model)
    options: dict[str, Any] = {}
    try:
        pretrained = open_pretrained(
            settings.model_copy(update={"checkpoint": source}) if settings.is_own else settings
        )
    except InputError as error:  # a model of the user's own need not come from a checkpoint
        log.warning("no tokenizer is saved: %s", error)
    else:
        _tokenizer_for(pretrained, task).save_pretrained(folder)
        options = {name: value for name, value in pretrained.options.items() if value}
        if task.vocabulary and not settings.is_own:
            _stop_where_trained(base.generation_config, pretrained.tokenizer)

    loader = type(base).__name__
    if not type(base).__module__.startswith("transformers."):
        loader = AUTO_CLASSES[task_type(task.name, base.config)]
    trust = ", trust_remote_code=True" * settings.trust_remote_code
    if base is model:
        model.save_pretrained(folder)
        return [f"model = transformers.{loader}.from_pretrained({str(shown)!r}{trust})"]

    model.active_peft_config.revision = options.get("revision", model.active_peft_config.revision)
    model.save_pretrained(folder)
    # Not beside the adapters, or transformers would look for a whole model there.
    base.config.save_pretrained(folder / _BASE_CONFIG)
    # Half precision would round a regression's outputs, which are in the user's units.
    dtype = torch.float32 if task.name == "regression" else base.dtype
    options["dtype"] = str(dtype).removeprefix("torch.")
    if settings.is_own or not task.vocabulary:
        options["ignore_mismatched_sizes"] = True  # the adapters bring the layers that were resized
    arguments = ", ".join(f"{name}={value!r}" for name, value in options.items())
    lines = [
        f"config = transformers.AutoConfig.from_pretrained({str(shown / _BASE_CONFIG)!r}{trust})",
        f"base = transformers.{loader}.from_pretrained({source!r}, config=config, {arguments})",
        f"model = peft.PeftModel.from_pretrained(base, {str(shown)!r})",
    ]
    if task.vocabulary and base.can_generate():
        lines.append(f"base.generation_config.eos_token_id = {base.generation_config.eos_token_id}")
    return lines


def _base_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _tokenizer_for(pretrained: Pretrained, task: TaskSpec) -> Any:
    """Return a tokenizer that can pad, and for a classifier with the token that it skips."""
    tokenizer = copy.deepcopy(pretrained.tokenizer)
    is_free = tokenizer.pad_token is None or not task.vocabulary
    if is_free and pretrained.pad_id in tokenizer.all_special_ids:
        tokenizer.pad_token_id = pretrained.pad_id
    return tokenizer


def _stop_where_trained(generation: Any, tokenizer: Any) -> None:
    """Make `generate` stop at the tokens that end a training text and an assistant's turn."""
    own = generation.eos_token_id
    own = own if isinstance(own, list) else [own]
    of_turns = ChatTokenizer(tokenizer).end_tokens() if tokenizer.chat_template else []
    ends = dict.fromkeys([*own, tokenizer.eos_token_id, *of_turns])
    if ends.keys() - {None, *own}:
        generation.eos_token_id = [token for token in ends if token is not None]
