"""The ClientApp's work: setting a client up from its node's config, for one message at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

from flwr.app import Context, Message, MessageType, RecordDict

from fl_lightning.data.batches import Normalise, Shard
from fl_lightning.engines.node import Node
from fl_lightning.errors import ShareableError
from fl_lightning.flower.deployment.job_description import RESTARTED, JobDescription
from fl_lightning.flower.deployment.own_data import Splits, own_splits
from fl_lightning.flower.deployment.run_config import read_job
from fl_lightning.link.store import Store
from fl_lightning.machine import keep_freed_memory
from fl_lightning.models.build import build_model, place
from fl_lightning.models.custom import lightning_package
from fl_lightning.models.devices import clients_device, use_threads
from fl_lightning.models.inspection import model_fingerprint
from fl_lightning.models.probing import federation_for
from fl_lightning.plugins.loading import import_object
from fl_lightning.settings.config import Config
from fl_lightning.settings.fields import match_name
from fl_lightning.wire.messages import RECORD, from_record, to_record

_STATE, _SECRETS = "fl-lightning", "secrets"
_OVERRIDES = {"data-root": "data.root", "device": "engine.device", "threads": "engine.threads"}
_KEYS = ("partition-id", "num-partitions", *_OVERRIDES)


@contextmanager
def node_for(message: Message, context: Context) -> Iterator[Node]:
    """Lend the client, with its state from `context`, and put that back if all goes well."""
    if message.metadata.message_type == MessageType.QUERY:
        state = Store()  # Flower may have kept what an earlier run left
        state.keep("job_description", from_record(message.content))
    elif _STATE in context.state:
        state = Store.loaded(from_record(RecordDict({RECORD: context.state[_STATE]})))
    else:
        raise ShareableError(RESTARTED)
    state.secrets = state.pop(_SECRETS) or {}
    own = _own_settings(context.node_config)
    overrides = tuple((_OVERRIDES[key], value) for key, value in own.items() if key in _OVERRIDES)
    site = _site(context.run_id, tuple(context.run_config.items()), overrides)
    number = _client_number(own, site.config.data.clients)
    use_threads(site.config.engine.threads)
    keep_freed_memory()
    yield site.node(number, JobDescription.read(state.get("job_description")), state)
    if state.secrets:  # this process ends, and Flower keeps only the latest context, in memory
        state.keep(_SECRETS, state.secrets)
    context.state[_STATE] = to_record(state.dumped())[RECORD]


def _own_settings(node_config: Mapping[str, Any]) -> dict[str, Any]:
    """Other keys may be for other apps on the same SuperNode."""
    named = (
        (match_name(key.replace(".", "-"), _KEYS), value) for key, value in node_config.items()
    )
    return {key: value for key, value in named if key}


def _client_number(own: Mapping[str, Any], clients: int) -> int:
    if str(nodes := own.get("num-partitions", clients)) != str(clients):
        raise ShareableError(
            f"there are {nodes} nodes (num-partitions), but data.clients = {clients}"
        )
    number = str(own.get("partition-id"))
    if not (number.isdecimal() and int(number) < clients):
        raise ShareableError(
            f"its --node-config needs a partition-id from 0 to {clients - 1}, as data.clients = "
            f"{clients}, but has {own.get('partition-id', 'none')}"
        )
    return int(number)


@dataclass
class _Site:
    """What a process keeps between messages. In a simulation it serves many nodes."""

    config: Config
    has_own_root: bool
    job_description: JobDescription | None = None

    def node(self, number: int, job_description: JobDescription, state: Store) -> Node:
        if job_description != self.job_description:
            self._set_up(job_description)
        (train, validation), device = self._splits(number), self._client.device
        train, validation = train.to(device), validation and validation.to(device)
        shard = Shard(self.config, job_description.task, number, train, self._normalise, validation)
        return Node(self._client, shard, state)

    def _set_up(self, job_description: JobDescription) -> None:
        config, task, device = self.config, job_description.task, clients_device(self.config.engine)
        model = build_model(config, task)
        # A published set is the same everywhere, so its root only says where this copy lies.
        if self.has_own_root and (config.data.is_own or config.data.is_users_files):
            validates = bool(lightning_package(model, "validation_step"))
            read = partial(own_splits, config, task, validates=validates)
            self._splits: Callable[[int], Splits] = cache(read)
        else:
            federation = federation_for(config, earlier=task if config.model.weights else None)
            if federation.task != task:
                raise ShareableError(f"its copy of {config.data.name} differs from the server's")
            self._splits = lambda k: (federation.share(k), federation.validation_share(k))
        if model_fingerprint(model) != job_description.model_fingerprint:
            raise ShareableError(
                "its model differs from the server's, in shape or in frozen values"
            )
        place(model, device, config.model)
        self._client = import_object(config.row.client)(config, model, device)
        self._normalise = Normalise(task, device, row_major=config.model.is_own)
        self.job_description = job_description


@lru_cache(maxsize=1)
def _site(run_id: int, run_config: tuple[Any, ...], overrides: tuple[Any, ...]) -> _Site:
    return _Site(read_job(dict(run_config), dict(overrides)), "data.root" in dict(overrides))
