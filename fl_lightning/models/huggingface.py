"""A pretrained transformer, whole or with LoRA's adapters."""

import copy
import warnings
from functools import lru_cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from fl_lightning.data.pretrained import Pretrained, open_pretrained, without_banners
from fl_lightning.errors import InputError
from fl_lightning.models.tensors import copy_model, mark_constants
from fl_lightning.plugins.loading import error_context
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.settings.model import ModelSettings
from fl_lightning.tasks.spec import TaskSpec

AUTO_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
}
"""The class of transformers that loads a model, for each of PEFT's task types."""
_PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}


def huggingface(config: Config, task: TaskSpec) -> nn.Module:
    """Return a new first model. A frozen base is loaded once in a process, and shared."""
    settings = config.model
    if task.name != "language-model" and task.name not in _PROBLEM_TYPES:
        raise InputError(f"model.name = huggingface has no head for the task {task.name}")
    arguments = open_pretrained(settings), settings, task.name, task.classes, config.seed
    with error_context("model.checkpoint", settings.checkpoint):
        if not settings.lora:  # nothing could be shared, so a cache would only hold one more copy
            return _load(*arguments)
        first = _load_once(*arguments)
    frozen = (parameter for parameter in first.parameters() if not parameter.requires_grad)
    return copy_model(first, {id(p): nn.Parameter(p.data, requires_grad=False) for p in frozen})


def task_type(task: str, config: Any) -> str:
    """Return PEFT's name for what a model with this config of transformers does in a task."""
    if task != "language-model":
        return "SEQ_CLS"
    return "SEQ_2_SEQ_LM" if config.is_encoder_decoder else "CAUSAL_LM"


def _load(
    pretrained: Pretrained, settings: ModelSettings, task: str, classes: tuple[str, ...], seed: int
) -> nn.Module:
    import transformers

    if settings.lora or pretrained.adapter:
        import peft  # noqa: F401 (importing may draw random numbers, so it comes before the seed)
    config, kind = copy.deepcopy(pretrained.config), task_type(task, pretrained.config)
    if kind == "SEQ_CLS":
        config.problem_type = _PROBLEM_TYPES[task]
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: number for number, name in enumerate(classes)}
        config.pad_token_id = config.get_text_config().pad_token_id = pretrained.pad_id
    with without_banners(), Draw(seed, "model").as_every_default():
        model, loading = getattr(transformers, AUTO_CLASSES[kind]).from_pretrained(
            pretrained.base,
            config=config,
            dtype=_dtype(settings, task, config.dtype),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # or a GPU would fetch compiled layers that nobody asked for
            **pretrained.options,
        )
        new = _new_layers(model, loading)
        if kind == "CAUSAL_LM":
            _require_causal(model)
        if pretrained.adapter:
            model = _with_saved_adapters(model, pretrained, settings.lora, kind)
        elif settings.lora:
            model = _with_new_adapters(model, settings.lora, kind, new)
        _train_in_float32(model)
        if kind == "SEQ_2_SEQ_LM":
            model.register_forward_pre_hook(_with_labels, with_kwargs=True)
        if kind == "SEQ_CLS" and _reads_padding(model.eval(), pretrained):
            model.forward = partial(_forward_without_padding, model)
    mark_constants(model)
    return cast(nn.Module, model).train()


_load_once = lru_cache(maxsize=1)(_load)


def _dtype(settings: ModelSettings, task: str, stored: torch.dtype | None) -> torch.dtype | str:
    """In float16 small gradients vanish, and bfloat16 has too few digits for a regression."""
    if not settings.lora:
        return torch.float32
    if settings.dtype == "auto":
        return stored if stored == torch.bfloat16 and task != "regression" else torch.float32
    return "auto" if settings.dtype == "checkpoint" else settings.dtype


def _new_layers(model: Any, loading: dict[str, Any]) -> list[str]:
    """Name the layers that the checkpoint has no weights for: at most a head and a pooler."""
    layers = set()
    for name in sorted({*loading["missing_keys"], *(k for k, *_ in loading["mismatched_keys"])}):
        if not name.startswith(f"{model.base_model_prefix}."):
            layers.add(name.partition(".")[0])  # PEFT wraps a head as a whole
        elif ".pooler." in name:
            layers.add(name.rpartition(".")[0])
        else:
            raise InputError(f"it has no weights that fit {name} of a {type(model).__name__}")
    return sorted(layers)


def _with_new_adapters(model: Any, rank: int, kind: str, new_layers: list[str]) -> Any:
    """New layers are trained whole, and so saved with the adapters."""
    import peft
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS

    settings = peft.LoraConfig(
        task_type=kind,
        r=rank,
        lora_alpha=2 * rank,
        target_modules=USUAL_TARGETS.get(model.config.model_type, "all-linear"),
        modules_to_save=new_layers or None,
    )
    return peft.get_peft_model(model, settings)


def _with_saved_adapters(model: Any, pretrained: Pretrained, rank: int, kind: str) -> Any:
    """Go on training a checkpoint's adapters or, without a rank, merge them into the model."""
    import peft

    saved = pretrained.adapter or {}
    if (saved_kind := saved.get("task_type") or kind) != kind:
        raise InputError(f"it is an adapter for {saved_kind}, but this job is {kind}")
    if rank and rank != saved.get("r"):
        raise InputError(
            f"it is an adapter of rank {saved.get('r')}; give that as model.lora, or 0 to merge it "
            "and train the whole model"
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        model = peft.PeftModel.from_pretrained(
            model,
            pretrained.name,
            is_trainable=True,
            revision=pretrained.revision,
            torch_device="cpu",
        )
    return model if rank else model.merge_and_unload().requires_grad_(True)


def _train_in_float32(model: nn.Module) -> None:
    """Widen a head on a half-precision base, which would round small steps away."""
    for layer in model.modules():
        trained = [p for p in layer.parameters(recurse=False) if p.requires_grad]
        if any(parameter.dtype != torch.float32 for parameter in trained):
            layer.float().register_forward_pre_hook(_as_float32)


def _as_float32(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(each.float() if each.is_floating_point() else each for each in inputs)


def _with_labels(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Each encoder-decoder has its own way of making the decoder's input from the labels."""
    return args, {"labels" if key == "decoder_labels" else key: it for key, it in kwargs.items()}


def _differ(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    """Return whether two outputs differ by more than rounding in that dtype explains."""
    share = max(5e-5, 4 * torch.finfo(dtype).eps)
    return bool((first - second).abs().max() > share * first.abs().max())


@torch.no_grad()
def _require_causal(model: Any) -> None:
    """An encoder such as BERT loads as a language model too, and would read off the next token."""
    first, second = model(input_ids=torch.tensor([[1, 2, 2, 2], [1, 3, 3, 3]])).logits[:, 0]
    if _differ(first, second, model.dtype):
        raise InputError(
            "it sees later tokens, and so is no causal language model; to classify with it, give "
            "data.target"
        )


@torch.no_grad()
def _reads_padding(model: Any, pretrained: Pretrained) -> bool:
    """Return whether padding changes a text's output, as in XLNet, FNet and ConvBERT."""
    texts = ["the cat runs now and then", "a dog sits", "now"]
    rows = [torch.tensor(ids) for ids in pretrained.tokenizer(texts)["input_ids"]]
    ids = nn.utils.rnn.pad_sequence(rows, True, pretrained.pad_id)
    ids = nn.functional.pad(ids, (0, 8), value=pretrained.pad_id)[:, : pretrained.max_tokens]
    mask = (torch.arange(ids.shape[1]) < torch.tensor([[len(row)] for row in rows])).long()
    try:
        alone = _forward_without_padding(model, input_ids=ids, attention_mask=mask).logits
    except RuntimeError:  # it pools neighbouring tokens, padding among them, and has too few
        return True
    return _differ(alone, model(input_ids=ids, attention_mask=mask).logits, model.dtype)


def _forward_without_padding(model: nn.Module, **batch: Tensor) -> Any:
    """Run a classifier once for each length of text in a batch."""
    from transformers.modeling_outputs import SequenceClassifierOutput

    lengths, groups, logits = batch["attention_mask"].sum(1), [], []
    for length in lengths.unique().tolist():
        groups.append(rows := (lengths == length).nonzero()[:, 0])
        inputs = {name: values[rows, :length] for name, values in batch.items()}
        logits.append(type(model).forward(model, **inputs).logits)
    in_order: Any = torch.cat(logits)[torch.cat(groups).argsort()]
    return SequenceClassifierOutput(logits=in_order)
