"""The settings that decide a run's result, as opposed to where and how fast it is trained."""

from collections.abc import Mapping
from typing import Any

from fl_lightning.plugins.references import is_reference, short_name
from fl_lightning.settings.entries import flatten

_ADDED = {
    **dict.fromkeys(["task.name", "task.score", "task.mode", "data.max_tokens"], "auto"),
    **{"task.metrics": ["auto"], "data.target": [], "data.text": [], "data.client_column": ""},
    **{"model.checkpoint": "", "model.lora": 0, "train.precision": "float32"},
    **{"train.proximal": 0.0, "train.optimizer": "sgd", "train.clip_norm": 0.0},
    **{"train.local_steps": "auto", "data.window": [], "model.init": "auto"},
    **{"data.messages": "", "data.missing": "auto", "data.categorical": [], "data.ignore": []},
}
"""Settings that earlier runs do not have on record, and what they were then."""
_ADDED_TO_METHODS: dict[str, dict[str, Any]] = {
    "signsgd": {"method.chain": False},
    "fedbif": {"method.order": "descending"},
    "topk": {"method.dense_up_to": 0},
}
_CIRCUMSTANCES = ("format", "engine.", "data.root", "train.round_timeout", "train.min_replies")


def deciding_settings(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that make a run what it is, by their dotted names.

    A user's file may have moved. Its fingerprint tells whether it has also changed.
    """
    settings = flatten(document)
    added = _ADDED | _ADDED_TO_METHODS.get(settings.get("method.name", ""), {})
    settings |= {key: value for key, value in added.items() if key not in settings}
    if settings["data.window"] == [0, 65536]:  # the data's fingerprint tells if that differs
        settings["data.window"] = []
    if settings.get("data.validation") == "auto":  # likewise
        settings["data.validation"] = 0.0
    return {
        key: ":" + short_name(value)
        if key.endswith((".name", ".codec")) and is_reference(value)
        else value
        for key, value in settings.items()
        if not key.startswith(_CIRCUMSTANCES)
    }
