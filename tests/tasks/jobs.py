"""A small job for each task, with a model that can be cut, and tiny Hugging Face checkpoints."""

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import fl_lightning

BASE = {
    "method.name": "fedavg",
    "data.clients": 2,
    "train.rounds": 2,
    "train.batch_size": 16,
    "engine.name": "local",
    "engine.device": "cpu",
}
WORDS = ["red", "green", "blue", "cat", "dog", "owl", "runs", "sits", "eats", "the", "a", "now"]


def run(overrides=None, **own):
    return fl_lightning.run("digits", BASE | (overrides or {}), **own)


def _random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _split(inputs, labels):
    return TensorDataset(inputs[:96], labels[:96]), TensorDataset(inputs[96:], labels[96:])


def _dense(outputs):
    return lambda: nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, outputs))


def _convolutional(outputs):
    return lambda: nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, outputs, 1))


def _bigrams():
    return nn.Sequential(nn.Embedding(7, 16), nn.Tanh(), nn.Linear(16, 7))


_ROWS, _IMAGES = _random(400, 6), _random(400, 3, 4, 4)
_TOKENS = (_ROWS[:, :1].abs().mul(9).long() + torch.arange(5)) % 7
_MASKS = _IMAGES.argmax(1).masked_fill(_IMAGES[:, 0] > 1.5, 255)
# By name: the task that `auto` must pick, the model and the data.
JOBS = {
    "classes": ("classification", _dense(3), _split(_ROWS, _ROWS[:, :3].argmax(1))),
    "one-logit": ("classification", _dense(1), _split(_ROWS, (_ROWS[:, 0] > 0).float())),
    "multilabel": ("multilabel", _dense(3), _split(_ROWS, (_ROWS[:, :3] > 0).float())),
    "regression": ("regression", _dense(2), _split(_ROWS, _ROWS[:, :2] - _ROWS[:, 2:4] / 2)),
    "masks": ("segmentation", _convolutional(3), _split(_IMAGES, _MASKS)),
    "one-mask": ("segmentation", _convolutional(1), _split(_IMAGES, (_IMAGES[:, :1] > 0).float())),
    "tokens": ("language-model", _bigrams, _split(_TOKENS, _TOKENS)),
}


def settings_of(name):
    _, model, data = JOBS[name]
    return {"model.name": model, "data.name": data}


def trained(make, result):
    model = make()
    model.load_state_dict(load_file(result.folder / "model.safetensors"))
    return model.eval().requires_grad_(False)


def sentences(count=80):
    """Return texts of different lengths, whose animal is the class and colour the site."""
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(count):
        colour, animal, verb = (WORDS[3 * kind + rng.integers(3)] for kind in range(3))
        text = " ".join(["the", colour, animal, verb, *["now"] * rng.integers(4)])
        rows.append((text, animal, colour, 1000 + 12.5 * len(text)))
    return pd.DataFrame(rows, columns=["text", "label", "site", "price"])


def save_checkpoint(folder, kind, dtype=torch.float32):
    """Save a `bert` without a head or a `gpt2`, each without dropout, and its tokenizer."""
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(["[UNK]", "[END]", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token" if kind == "bert" else "eos_token": "[END]", "unk_token": "[UNK]"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, model_max_length=64, **special
    ).save_pretrained(folder)
    sizes = {"vocab_size": len(vocabulary), "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"hidden_size": 32, "max_position_embeddings": 64, "initializer_range": 0.2}
    torch.manual_seed(0)
    if kind == "bert":
        rates = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0)
        config = transformers.BertConfig(**sizes, **rates, intermediate_size=32)
        model = transformers.BertModel(config)
    else:
        rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        config = transformers.GPT2Config(**sizes, **rates, bos_token_id=1, eos_token_id=1)
        model = transformers.GPT2LMHeadModel(config)
    model.to(dtype).save_pretrained(folder)
    return str(folder)


def text_job(folder, kind, lora, dtype=torch.float32):
    """Write a checkpoint, train.csv and test.csv into a folder, and return their settings."""
    table = sentences()
    table[:48].to_csv(folder / "train.csv", index=False)
    table[48:].to_csv(folder / "test.csv", index=False)
    return {
        "model.name": "huggingface",
        "model.checkpoint": save_checkpoint(folder / kind, kind, dtype),
        "model.lora": lora,
        "task.name": "language-model" if kind == "gpt2" else "auto",
        "data.name": "csv",
        "data.root": str(folder),
        "train.optimizer": "adamw",
        "train.lr": 0.01,
    }
