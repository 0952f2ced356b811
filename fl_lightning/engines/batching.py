"""Which clients a job trains together, as `engine.batch_clients` asks."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from fl_lightning.data.federation import Federation
from fl_lightning.data.lazy import LazyDataset
from fl_lightning.models.build import meta_model, model_bytes
from fl_lightning.models.split import halves
from fl_lightning.models.stacking import stacking_obstacle
from fl_lightning.settings.config import Config
from fl_lightning.wire.links import Links

BATCHED_CLIENTS = {
    "clients.split:SplitClient": "clients.batched_split:BatchedSplitClient",
    "clients.fedavg:FedAvgClient": "clients.batched_fedavg:BatchedFedAvgClient",
}
_MOST_EXAMPLES, _MOST_CLIENTS, _MOST_BYTES = 1024, 128, 256_000_000
"""Of a team's step, on average over the rounds. The bytes are those of its members' weights."""
_SMALL_MODEL_BYTES = 4_000_000
"""A larger whole model is taken to keep a GPU busy by itself."""


@dataclass(frozen=True)
class Batching:
    teams: tuple[tuple[int, ...], ...] = ()
    """The clients that train together, or none. They depend on the job, and not on its workers."""
    obstacle: str | None = None
    """Why there are none, if the user would expect some."""

    @cached_property
    def team_of(self) -> dict[int, int]:
        return {client: number for number, team in enumerate(self.teams) for client in team}

    def calls(self, clients: Sequence[int]) -> Iterator[int]:
        """Cut a series of clients wherever that parts no team, and yield the pieces' lengths."""
        last = {self.team_of[client]: place for place, client in enumerate(clients)}
        start = reach = 0
        for place, client in enumerate(clients):
            if (reach := max(reach, last[self.team_of[client]])) == place:
                yield place + 1 - start
                start = place + 1


def plan_batching(config: Config, federation: Federation, *, on_gpu: bool) -> Batching:
    wanted, is_split = config.engine.batch_clients, config.method.splits_model
    if not (on_gpu if wanted == "auto" else wanted):
        return Batching()
    if not (obstacle := _job_obstacle(config, federation)):
        model = meta_model(config, federation.task)
        model = halves(model)[0] if is_split else model
        size, probe = model_bytes(model), federation.task.probe() if config.model.is_own else None
        if not (obstacle := stacking_obstacle(model, probe)):
            is_worthwhile = wanted is True or is_split or size <= _SMALL_MODEL_BYTES
            return Batching(tuple(_teams(config, size)) if is_worthwhile else ())
        obstacle = f"{'the front' if is_split else 'the model'} cannot be batched: {obstacle}"
    return Batching(obstacle=obstacle if wanted is True or is_split else None)


def _job_obstacle(config: Config, federation: Federation) -> str | None:
    if config.row.client not in BATCHED_CLIENTS:
        return "this method's clients have no batched form"
    if config.model.name == "huggingface":
        return "a Hugging Face model cannot be batched"
    if isinstance(federation.train.inputs, LazyDataset):
        return "the examples of a Dataset are read one at a time"
    if config.model.local:
        return "model.local has no batched form"
    if config.privacy.has_budget:
        return "privacy.epsilon has no batched form"
    if config.train.proximal:
        return "train.proximal has no batched form"
    return None


def _teams(config: Config, model_size: int) -> Iterator[tuple[int, ...]]:
    alike = defaultdict[Hashable, list[int]](list)
    for client, group in enumerate(Links(config).group_of):
        alike[config.method.client_kind(group)].append(client)
    limits = (
        _MOST_CLIENTS,
        _MOST_EXAMPLES // config.train.batch_size,
        _MOST_BYTES // max(1, model_size),
    )
    size = max(2, min(limits)) * config.data.clients // config.clients_per_round
    for clients in alike.values():
        yield from (tuple(clients[start : start + size]) for start in range(0, len(clients), size))
