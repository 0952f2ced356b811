"""Models as plain state dicts in safetensors: those that a run writes, and one it starts from."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import safetensors.torch
import torch
from torch import Tensor, nn

from fl_lightning.errors import InputError
from fl_lightning.link.store import Lazy
from fl_lightning.models.build import build_model
from fl_lightning.models.personal import is_personal, shared_and_local
from fl_lightning.models.tensors import Tensors, all_finite, assign, copy_of, tensors_of
from fl_lightning.runs.folder import RunFolder, first_weights
from fl_lightning.runs.layout import RUN_FORMAT, damage_error
from fl_lightning.settings.config import Config
from fl_lightning.tasks.spec import TaskSpec

_TASK_KEY = "fl-lightning"


def file_names(models: Mapping[str, Tensors]) -> dict[str, str]:
    """Return each model's file, by its suffix. Another name for the main model shares its file."""
    return {
        suffix: f"model{'' if weights is models[''] else suffix}.safetensors"
        for suffix, weights in models.items()
    }


def metadata_of(task: TaskSpec) -> dict[str, str]:
    # One entry, since safetensors writes several in a random order and runs are compared by hash.
    return {_TASK_KEY: json.dumps({"format": RUN_FORMAT, **task.to_dict()})}


def earlier_task(config: Config) -> TaskSpec | None:
    """Return how the run that wrote model.weights read its data, if a run did."""
    if config.model.weights:
        # `load_first_weights` tells of a file that cannot be read.
        with suppress(
            OSError, KeyError, TypeError, ValueError, InputError, safetensors.SafetensorError
        ):
            with safetensors.safe_open(first_weights(config), "pt") as file:
                entries = json.loads(file.metadata()[_TASK_KEY])
            del entries["format"]
            return TaskSpec.from_dict(entries)
    return None


def encode_models(
    config: Config, task: TaskSpec, files: Mapping[str, Tensors]
) -> Iterator[tuple[str, bytes]]:
    """Yield each file's name and content. Its metadata says how inputs are normalised.

    The frozen base of a peft model is left out. Local tensors are there only as the clients' own.
    """
    model = build_model(config, task)
    shared, local = shared_and_local(model, config.model)
    left_out = set(map(id, local.values()))
    has_adapters = any("peft_config" in vars(layer) for layer in model.modules())
    for name, weights in files.items():
        personal = {key: weights[key] for key in weights if is_personal(key)}
        assign(shared, Lazy(shared, weights.__getitem__))
        state = tensors_of(model) if has_adapters else model.state_dict(keep_vars=True)
        state = {k: v for k, v in state.items() if isinstance(v, Tensor) and id(v) not in left_out}
        state |= personal
        yield name, safetensors.torch.save(copy_of(state), metadata_of(task))


def read_models(folder: RunFolder, like: Mapping[str, Tensors]) -> dict[str, Tensors]:
    """Return a finished run's models, by the suffixes that its strategy gives them."""
    names = file_names(like)
    models = {name: read_model(folder, name, like[""]) for name in dict.fromkeys(names.values())}
    return {suffix: models[name] for suffix, name in names.items()}


def read_model(folder: RunFolder, file: str, like: Tensors) -> Tensors:
    """Return one of a finished run's model files, once it has passed the record's check."""
    path = folder.checked_model(file)
    try:
        saved = safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise damage_error(path, f"cannot read {path}: {error}") from None
    for name, tensor in like.items():
        if name not in saved or saved[name].shape != tensor.shape:
            cause = f"{path} is not the model that config.toml describes: see {name}"
            raise damage_error(path, cause)
    return {name: saved[name] for name in like}


def require_same_inputs(config: Config, task: TaskSpec) -> None:
    """Refuse model.weights whose inputs stand for other columns or categories than this job's."""
    if not (task.columns and (earlier := earlier_task(config)) and earlier.columns):
        return
    own, theirs = (
        [(c["name"], c.get("categories"), c.get("has_gaps")) for c in each.columns]
        for each in (task, earlier)
    )
    if own != theirs:
        odd = task.column_names ^ earlier.column_names
        cause = f"only one has {min(odd)}" if odd else "their order or their categories differ"
        raise InputError(
            f"model.weights = {config.model.weights}: it was trained on other columns than this "
            f"job's: {cause}"
        )


def require_same_test_set(config: Config) -> None:
    """Refuse model.weights from a run on the same data that held out another fifth of it."""
    try:
        theirs = RunFolder.existing(first_weights(config).parent).stored_config()
    except InputError:
        return
    own = config.to_dict()
    if any(theirs["data"].get(key) != own["data"][key] for key in ("name", "root")):
        return
    for key, earlier, now in (
        ("seed", theirs["seed"], config.seed),
        ("data.client_column", theirs["data"].get("client_column", ""), config.data.client_column),
    ):
        if earlier != now:
            raise InputError(
                f"model.weights = {config.model.weights}: its run held out another fifth of the "
                f"data, so it was trained on this job's test examples; give {key}={earlier!r}, or "
                "a test set"
            )


def load_first_weights(model: nn.Module, config: Config) -> None:
    """Load model.weights, as strictly as `load_state_dict` does. Tied tensors may be given once."""
    path = first_weights(config)
    try:
        with safetensors.safe_open(path, "pt") as file:
            _load(model, ((name, file.get_tensor(name)) for name in file.offset_keys()))
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"model.weights = {path}: not a readable safetensors file ({error})"
        ) from None
    except InputError as error:
        raise InputError(f"model.weights = {path}: {error}") from None


@torch.no_grad()
def _load(model: nn.Module, saved: Iterable[tuple[str, Tensor]]) -> None:
    state = model.state_dict(keep_vars=True)
    trained = {id(tensor): name for name, tensor in tensors_of(model).items()}
    missing = dict(trained)
    for name, value in saved:
        if is_personal(name):
            raise InputError("it has a model for each client; take one out with export --client")
        if name not in state:
            raise InputError(f"the model has no tensor {name}")
        own = state[name]
        if value.shape != own.shape:
            raise InputError(
                f"{name} has shape {tuple(value.shape)}, but the model's has {tuple(own.shape)}"
            )
        if id(own) in trained:
            if not all_finite([own.copy_(value)]):
                raise InputError(f"{name} holds NaN or infinity")
            missing.pop(id(own), None)
        elif not torch.equal(own, value.to(own)):
            raise InputError(
                f"{name} is frozen, and differs from the model's. Frozen values never travel, so "
                "load them where the model is built"
            )
    if missing:
        raise InputError(f"it lacks {next(iter(missing.values()))}")
