"""The settings that earlier releases lacked, and the defaults that they had."""

from collections.abc import Mapping
from typing import Any

from fl_lightning.settings.entries import flatten
from fl_lightning.settings.pipeline import DIRECTIONS

FORMER_VALUES: dict[str, Any] = {
    "task.name": "auto",
    "task.metrics": ["auto"],
    "task.score": "auto",
    "task.mode": "auto",
    "data.categorical": [],
    "data.client_column": "",
    "data.encoding": "auto",
    "data.end_token": False,
    "data.ignore": [],
    "data.max_tokens": "auto",
    "data.messages": "",
    "data.missing": "auto",
    "data.target": [],
    "data.text": [],
    "data.window": [],
    "model.checkpoint": "",
    "model.dtype": "checkpoint",
    "model.init": "auto",
    "model.keep_labels": False,
    "model.local": [],
    "model.lora": 0,
    "model.revision": "",
    "model.trust_remote_code": False,
    "model.weights": "",
    "network.step_seconds": [],
    "privacy.clip_norm": 1.0,
    "privacy.delta": 1e-5,
    "privacy.epsilon": "off",
    "privacy.secure_aggregation": False,
    "train.buffer": 0,
    "train.clip_norm": 0.0,
    "train.keep_optimizer": False,
    "train.local_steps": "auto",
    "train.optimizer": "sgd",
    "train.patience": 0,
    "train.precision": "float32",
    "train.proximal": 0.0,
    "train.warmup_steps": 0,
}
"""Settings that earlier runs lack, each with the value that says what those runs did."""
FORMER_METHOD_VALUES: dict[str, dict[str, Any]] = {
    "signsgd": {"method.chain": False},
    "fedbif": {"method.order": "descending", "method.fine_tune": "auto"},
    "topk": {"method.dense_up_to": 0},
    **{name: {"method.encoder_norm": False} for name in ("idbl", "hetbl", "heterosfl")},
}
_HUGGINGFACE_ONLY = ("data.end_token", "data.max_tokens", "model.dtype", "model.keep_labels")
"""Settings whose defaults have changed, which makes no difference to any other model."""
_UPPER_BYTE = [0, 65536]
"""The data.window of the first release, which kept the upper byte of a 16-bit pixel."""


def is_earlier(config: Mapping[str, Any]) -> bool:
    """Return whether a config that lists every setting was written by an earlier release."""
    return "warmup_steps" not in config.get("train", ["warmup_steps"])


def is_first_release(config: Mapping[str, Any]) -> bool:
    return "task" not in config


def former_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a stored config lacks, with the values that its run had."""
    stored = flatten(config)
    former = FORMER_VALUES | FORMER_METHOD_VALUES.get(str(stored.get("method.name")), {})
    if is_first_release(config) and stored.get("data.name") == "folder":
        former["data.window"] = _UPPER_BYTE
    lacking = {key: value for key, value in former.items() if key not in stored}
    if "data.end_token" in lacking and stored.get("task.name") == "language-model":
        lacking["data.target"] = []  # it was not read, and now names the responses
    return lacking


def comparable_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config of any release by dotted names, in the form that this release gives it."""
    settings = flatten(config) | former_values(config)
    if settings["data.window"] == _UPPER_BYTE:  # the data's fingerprint tells if that differs
        settings["data.window"] = []
    if settings["model.name"] != "huggingface":
        settings |= {key: FORMER_VALUES[key] for key in _HUGGINGFACE_ONLY}
    if settings.get("data.validation") == "auto":  # likewise
        settings["data.validation"] = 0.0
    is_our_sgd = settings["train.optimizer"] == "sgd" and ":" not in settings.get("model.name", "")
    if settings["train.keep_optimizer"] == "auto" and is_our_sgd:
        settings["train.keep_optimizer"] = False
    return settings


def former_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that an earlier release would have given a job, where they differ."""
    settings = comparable_settings(config)
    former: dict[str, Any] = {}
    if settings["model.name"] == "huggingface":
        former = {key: FORMER_VALUES[key] for key in _HUGGINGFACE_ONLY}
    if settings["train.keep_optimizer"] == "auto":
        former["train.keep_optimizer"] = False
    if settings["method.name"] == "topk":
        former |= {"method.dense_up_to": 0, "method.error_feedback": False}
    if "method.encoder_norm" in settings:
        former["method.encoder_norm"] = False
    for way in DIRECTIONS:
        if settings.get(f"{way}.codec") == "topk":
            former[f"{way}.dense_up_to"] = 0
        if settings.get(f"{way}.codec") == "signsgd":
            former[f"{way}.step"] = 0.005
    return former
