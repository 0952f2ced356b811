"""A pretrained transformer, whole or with LoRA's adapters. It is loaded once in a process."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from fl_lightning.data.text import load_tokenizer
from fl_lightning.errors import InputError
from fl_lightning.models.tensors import copy_model, mark_constants
from fl_lightning.plugins.loading import error_context
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.tasks.spec import TaskSpec

_PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}
_MOST_NEW_SHARE = 0.5
"""If more of a model's tensors than this are missing from its checkpoint, it is the wrong one."""


def huggingface(config: Config, task: TaskSpec) -> nn.Module:
    """Return a new copy of the first model. All copies share the memory of what is frozen."""
    settings = config.model
    if task.name != "language-model" and task.name not in _PROBLEM_TYPES:
        raise InputError(f"model.name = huggingface has no head for the task {task.name}")
    with error_context("model.checkpoint", settings.checkpoint):
        first = _first_model(
            settings.checkpoint, settings.lora, task.name, task.classes, config.seed
        )
    frozen = (parameter for parameter in first.parameters() if not parameter.requires_grad)
    return copy_model(first, {id(p): nn.Parameter(p.data, requires_grad=False) for p in frozen})


@contextmanager
def without_banners() -> Iterator[None]:
    """Every worker would otherwise show a progress bar, and report that the head is new."""
    from transformers.utils import logging

    level, shows_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            yield
    finally:
        logging.set_verbosity(level)
        if shows_bars:
            logging.enable_progress_bar()


@lru_cache(maxsize=1)
def _first_model(
    checkpoint: str, rank: int, task: str, classes: tuple[str, ...], seed: int
) -> nn.Module:
    import transformers

    options: dict[str, Any] = {
        "dtype": "auto" if rank else torch.float32,
        "output_loading_info": True,
        "use_kernels": False,  # or a GPU would fetch compiled layers that nobody asked for
    }
    kind: Any = transformers.AutoModelForCausalLM
    if task != "language-model":
        kind = transformers.AutoModelForSequenceClassification
        options |= {
            "id2label": dict(enumerate(classes)),
            "label2id": {name: number for number, name in enumerate(classes)},
            "problem_type": _PROBLEM_TYPES[task],
            "pad_token_id": load_tokenizer(checkpoint).pad_token_id,
            "ignore_mismatched_sizes": True,
        }
    if rank:
        import peft  # noqa: F401 (importing may draw random numbers, so it comes before the seed)
    with without_banners(), Draw(seed, "model").as_every_default():
        model, loading = kind.from_pretrained(checkpoint, **options)
        new = {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}
        if len(new) > _MOST_NEW_SHARE * len(model.state_dict()):
            raise InputError(f"it lacks most weights of a {type(model).__name__}")
        if task == "language-model":
            _require_causal(model)
        model = _with_adapters(model, rank, task, new) if rank else model
    mark_constants(model)
    return model.train()


@torch.no_grad()
def _require_causal(model: Any) -> None:
    """An encoder such as BERT loads as a language model too, and would read off the next token."""
    first, second = model(input_ids=torch.tensor([[1, 2], [1, 3]])).logits[:, 0].float()
    if not torch.allclose(first, second, rtol=1e-3, atol=1e-4):
        raise InputError(
            "it sees later tokens, and so is no causal language model; to classify with it, give "
            "data.target"
        )


def _with_adapters(model: Any, rank: int, task: str, new: set[str]) -> nn.Module:
    """The layers that the checkpoint lacks are trained whole, and so saved with the adapters."""
    import peft
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS

    settings = peft.LoraConfig(
        task_type="CAUSAL_LM" if task == "language-model" else "SEQ_CLS",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=USUAL_TARGETS.get(model.config.model_type, "all-linear"),
        modules_to_save=sorted({_layer_of(name, model.base_model_prefix) for name in new}) or None,
    )
    model = peft.get_peft_model(model, settings)
    for layer in model.modules():
        trained = [p for p in layer.parameters(recurse=False) if p.requires_grad]
        if any(parameter.dtype != torch.float32 for parameter in trained):
            layer.float().register_forward_pre_hook(_as_float32)
    return model


def _layer_of(name: str, base: str) -> str:
    """A head is saved as a whole, since peft wraps it by itself."""
    return name.rpartition(".")[0] if name.startswith(f"{base}.") else name.partition(".")[0]


def _as_float32(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(each.float() if each.is_floating_point() else each for each in inputs)
