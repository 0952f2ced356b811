"""All of a Hugging Face checkpoint but its weights: the config, the tokenizer and the classes."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fl_lightning.errors import InputError
from fl_lightning.plugins.loading import error_context
from fl_lightning.settings.model import ModelSettings
from fl_lightning.tasks.detection import with_target_scale
from fl_lightning.tasks.spec import TaskSpec

TASK_FILE = "task.json"
"""What `export` writes beside a model, about its classes and the scale of its targets."""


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


class Pretrained:
    """A model on the Hub or in a folder. It may be an adapter, which names its `base`."""

    def __init__(self, name: str, revision: str | None, trust_remote_code: bool) -> None:
        import transformers
        from transformers.utils import find_adapter_config_file, has_file

        self.name, self.revision, self.adapter = name, revision, None
        self.base, base_revision = name, revision
        if file := find_adapter_config_file(name, revision=revision):
            self.adapter = json.loads(Path(file).read_bytes())
            self.base = self.adapter["base_model_name_or_path"]
            base_revision = self.adapter.get("revision")
        self.options: dict[str, Any] = {
            "revision": base_revision,
            "trust_remote_code": trust_remote_code,
        }
        """The arguments with which `from_pretrained` loads the base."""
        self.config: Any = transformers.AutoConfig.from_pretrained(self.base, **self.options)
        if self.adapter and not has_file(name, "tokenizer_config.json", revision=revision):
            name, revision = self.base, base_revision
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )
        if len(self.tokenizer) <= len(set(self.tokenizer.all_special_tokens)):
            raise InputError("it has no tokenizer's files; save the tokenizer there too")

    @property
    def vocabulary(self) -> int:
        """How many of the tokenizer's tokens the model knows."""
        tokens = len(self.tokenizer)
        return int(min(tokens, getattr(self.config.get_text_config(), "vocab_size", tokens)))

    @cached_property
    def pad_id(self) -> int:
        """The model's own padding, or else a special token that does not end a text.

        A decoder classifies a text by its last token that is not padding.
        """
        tokenizer, last = self.tokenizer, self.tokenizer("a")["input_ids"][-1:]
        spare = [tokenizer.pad_token_id, tokenizer.eos_token_id, *tokenizer.all_special_ids]
        own = getattr(self.config.get_text_config(), "pad_token_id", None)
        ids = [own, *(each for each in spare if each not in last)]
        return next((i for i in ids if i is not None and 0 <= i < self.vocabulary), 0)

    @cached_property
    def max_tokens(self) -> int:
        """The longest text that both the tokenizer and the model take. It may be enormous."""
        import transformers

        config, stated = self.config.get_text_config(), int(self.tokenizer.model_max_length)
        names = ("max_position_embeddings", "max_seq_len")
        positions = max(getattr(config, name, None) or 0 for name in names)
        if not 0 < positions <= stated:
            return stated
        if self.config.is_encoder_decoder or type(config) not in transformers.MODEL_MAPPING:
            return positions
        with without_banners(), torch.device("meta"):
            layers = transformers.MODEL_MAPPING[type(config)](config).named_modules()
        for name, layer in layers:  # RoBERTa and its kin number positions from after the padding
            if "position" in name and isinstance(layer, nn.Embedding) and layer.padding_idx:
                return min(positions, layer.num_embeddings - layer.padding_idx - 1)
        return positions

    def continued_task(self, task: TaskSpec, labels: Tensor) -> TaskSpec:
        """Return the task as a head that was already tuned on it numbers classes or scales targets.

        Without such a head, the classes keep their order and the `labels` decide the scale.
        """
        tuned = self._tuned_task()
        if task.name == "regression":
            if tuned.name != task.name or tuned.outputs != task.outputs:
                return with_target_scale(task, labels)
            return replace(task, target_mean=tuned.target_mean, target_std=tuned.target_std)
        spelling = {name.casefold(): name for name in task.classes}
        classes = tuple(spelling.get(name.casefold(), name) for name in tuned.classes)
        is_known = set(task.classes) <= set(classes) and len(set(classes)) == len(classes)
        # A class that the data lacks is wrong for each example, but such a label is unknown.
        is_complete = task.has_classes or len(classes) == task.outputs
        return replace(task, classes=classes) if is_known and is_complete else task

    def _tuned_task(self) -> TaskSpec:
        if (file := Path(self.name, TASK_FILE)).is_file():
            return TaskSpec.from_dict(json.loads(file.read_bytes()))
        config = self.config
        has_head = any("SequenceClassification" in name for name in config.architectures or ())
        classes = tuple(str(name) for _, name in sorted(config.id2label.items()) if has_head)
        is_regression = config.problem_type == "regression" or len(classes) == 1
        task = TaskSpec.of_tensors(None, classes)
        return replace(task, name="regression") if is_regression else task


def open_pretrained(settings: ModelSettings) -> Pretrained:
    """Return `model.checkpoint`, which is read once in a process unless its folder changes."""
    name = settings.checkpoint
    with error_context("model.checkpoint", name), without_banners():
        files = sorted(Path(name).iterdir()) if Path(name).is_dir() else []
        stamp = tuple((file.absolute(), file.stat().st_mtime_ns) for file in files)
        return _opened(name, settings.revision or None, settings.trust_remote_code, stamp)


@lru_cache(maxsize=1)
def _opened(name: str, revision: str | None, trust_remote_code: bool, stamp: object) -> Pretrained:
    return Pretrained(name, revision, trust_remote_code)
