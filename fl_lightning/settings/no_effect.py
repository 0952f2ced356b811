"""The settings that have no effect on some jobs, and the warning for a user who chose one."""

import logging
from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from fl_lightning.settings.config import Config

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rule:
    """The settings in `keys` have no effect on a job for which `applies` is true."""

    keys: tuple[str, ...]
    applies: Callable[[Config], bool]
    advice: str
    """What would have an effect instead, or give these one."""

    def __call__(self, job: Config) -> dict[str, str]:
        return dict.fromkeys(self.keys if self.applies(job) else (), self.advice)


def _methods_own(job: Config) -> dict[str, str]:
    return {f"method.{key}": advice for key, advice in job.method.idle_settings().items()}


def _has(table: Any, **settings: Any) -> bool:
    return table is not None and all(getattr(table, k, None) == v for k, v in settings.items())


_JOB_RULES = (
    Rule(
        ("train.server_lr",),
        # A user's own method may read any setting.
        lambda job: not (job.method.splits_model or _has_own_halves(job)),
        "only a split method, such as method.name=sfl, trains on the server; clients use train.lr, "
        "and the server's optimizer server.lr",
    ),
    Rule(
        ("model.cut",),
        lambda job: not job.method.splits_model,
        "only a split method, such as method.name=sfl, cuts the model",
    ),
    Rule(
        ("uplink.feedback",),
        lambda job: _has(job.uplink, codec="float32") and not _has(job.uplink, feedback="none"),
        "float32 leaves nothing out; set uplink.codec",
    ),
    Rule(
        ("downlink.feedback",),
        lambda job: _has(job.downlink, codec="float32") and not _has(job.downlink, feedback="none"),
        "float32 leaves nothing out; set downlink.codec",
    ),
    Rule(
        ("downlink.lanes",),
        lambda job: "downlink" not in job.objects and _has(job.downlink, feedback="none"),
        "it needs downlink.feedback=ef",
    ),
    Rule(
        ("method.lanes",),
        lambda job: "method" not in job.objects and job.downlink is not None,
        "[downlink] replaces the method's own; set downlink.lanes",
    ),
    Rule(
        ("server.nesterov",),
        lambda job: _has(job.server, momentum=0, nesterov=True),
        "it needs server.momentum above 0",
    ),
    Rule(
        ("model.widths",),
        lambda job: job.model.name not in ("cnn", "mlp"),
        "it needs model.name=cnn or mlp",
    ),
    Rule(
        ("model.init",),
        lambda job: job.model.is_external or job.model.name == "mlp",
        "it needs a built-in model with convolutions, such as model.name=cnn",
    ),
    Rule(
        (
            *("model.checkpoint", "model.revision", "model.trust_remote_code", "model.lora"),
            *("model.keep_labels", "data.max_tokens", "data.end_token"),
        ),
        lambda job: job.model.name != "huggingface",
        "it needs model.name=huggingface",
    ),
    Rule(
        ("model.dtype",),
        lambda job: not (job.model.name == "huggingface" and job.model.lora),
        "it needs model.name=huggingface and model.lora; what is trained is float32",
    ),
    Rule(
        ("data.target", "data.text", "data.client_column", "data.messages"),
        lambda job: not (job.data.is_own or job.data.is_table),
        "it needs a table, such as data.name=csv, or data of your own",
    ),
    Rule(
        ("data.missing", "data.categorical", "data.ignore"),
        lambda job: not (job.data.is_own or job.data.is_table),
        "it needs a table, such as data.name=csv",
    ),
    Rule(
        ("data.encoding",),
        lambda job: job.data.name not in ("csv", "jsonl", "text"),
        "it needs a file of text, such as data.name=csv",
    ),
    Rule(
        ("data.window",),
        lambda job: job.data.name not in ("folder", "npz"),
        "it needs data.name=folder or npz",
    ),
    Rule(
        ("train.local_epochs",),
        lambda job: job.train.local_steps != "auto",
        "train.local_steps decides the length of a round",
    ),
    Rule(
        ("train.momentum",),
        lambda job: job.train.optimizer != "sgd",
        "it needs train.optimizer=sgd",
    ),
    Rule(
        ("train.keep_optimizer",),
        lambda job: job.method.splits_model,
        "a split method always keeps its optimizers' state",
    ),
    Rule(
        ("data.alpha",),
        lambda job: not job.data.partition.startswith("dirichlet"),
        "it needs data.partition=dirichlet or dirichlet-equal",
    ),
    Rule(
        ("privacy.delta", "privacy.clip_norm"),
        lambda job: not job.privacy.has_budget,
        "without privacy.epsilon, training is not differentially private",
    ),
    Rule(("data.image_size",), lambda job: job.data.name != "folder", "it needs data.name=folder"),
    Rule(
        ("data.root",),
        lambda job: job.data.name == "digits",
        "digits reads no files; set data.name to what is there",
    ),
    _methods_own,
)
_RAY_KEYS = ("engine.workers", "engine.gpus_per_worker", "engine.address")
ON_OUR_ENGINES = (
    *_JOB_RULES,
    Rule(
        (*_RAY_KEYS, "train.round_timeout"),
        lambda job: job.engine.name == "local",
        "it needs engine.name=ray",
    ),
)
ON_FLOWERS_RUNTIME = (
    *_JOB_RULES,
    Rule(_RAY_KEYS, lambda _: True, "Flower places the clients; it needs `fl-lightning run`"),
    Rule(
        ("engine.batch_clients",),
        lambda job: job.engine.batch_clients is True,
        "each of Flower's nodes holds one client; it needs `fl-lightning run`",
    ),
)
ON_SITES = (
    *ON_FLOWERS_RUNTIME,
    Rule(
        ("data.partition", "data.alpha"),
        lambda job: (job.data.is_own or job.data.is_users_files) and not job.data.client_column,
        "each site trains on its own --data",
    ),
)


def _has_own_halves(job: Config) -> bool:
    return not isinstance(job.row.strategy, str)


def own_optimizer_rule(model_names: Collection[str]) -> Rule:
    """Return the rule for these LightningModules. It is known only once a model has been built."""
    return Rule(
        ("train.optimizer", "train.lr", "train.momentum", "train.weight_decay"),
        lambda job: job.model.name in model_names,
        "the model makes its own optimizer; set it in configure_optimizers",
    )


def warn_of_no_effect(
    jobs: Sequence[Config], rules: Sequence[Callable[[Config], dict[str, str]]]
) -> None:
    """Warn once of each setting that the user chose, if it has no effect on any job that has it."""
    advice: dict[str, list[str | None]] = {}
    for job in jobs:
        idle = ChainMap(*(rule(job) for rule in rules))
        for key in job.chosen:
            advice.setdefault(key, []).append(idle.get(key))
    for key in sorted(advice):
        if all(advice[key]):
            log.warning("%s has no effect: %s", key, advice[key][0])
