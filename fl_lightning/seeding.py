"""Every random draw of a run, named by (seed, purpose, round, step, client).

No generator outlives its use, so a result cannot depend on which process made a draw or in what
order, and a checkpoint holds no random state.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # the mod draws keys too, and must work without torch
    import torch


@dataclass(frozen=True)
class Draw:
    """The name of one stream of random numbers. The server is client -1."""

    seed: int
    purpose: str
    round: int = 0
    step: int = 0
    client: int = -1

    @property
    def key(self) -> int:
        name = f"{self.seed}/{self.purpose}/{self.round}/{self.step}/{self.client}"
        return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "big") >> 1

    def for_numpy(self) -> np.random.Generator:
        return np.random.default_rng(self.key)

    def for_torch(self, device: "torch.device | str" = "cpu") -> "torch.Generator":
        import torch

        return torch.Generator(device).manual_seed(self.key)

    @contextmanager
    def as_default(self, device: "torch.device | None" = None) -> Iterator[None]:
        """Stand in for torch's global generator, which dropout and initialisers draw from."""
        import torch

        generators = [torch.default_generator]
        if device is not None and device.type == "cuda":
            torch.cuda.init()
            generators.append(torch.cuda.default_generators[device.index or 0])
        saved = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(self.key)
        try:
            yield
        finally:
            for generator, state in zip(generators, saved, strict=True):
                generator.set_state(state)

    @contextmanager
    def as_every_default(self, device: "torch.device | None" = None) -> Iterator[None]:
        """Stand in for Python's and NumPy's too, which a user's code may draw from."""
        pythons, numpys = random.getstate(), np.random.get_state()
        random.seed(self.key)
        np.random.seed(divmod(self.key, 2**32))
        try:
            with self.as_default(device):
                yield
        finally:
            random.setstate(pythons)
            np.random.set_state(numpys)


def turn_order(seed: int, round_: int, clients: int) -> list[int]:
    """Return the clients in the order in which a round draws them."""
    return list(Draw(seed, "participants", round_).for_numpy().permutation(clients).tolist())


def default_states() -> tuple[object, ...]:
    """Return something that changes with each draw from a global generator of the CPU."""
    import torch

    _, keys, position, *_ = np.random.get_state()
    torchs = torch.get_rng_state().numpy().tobytes()
    return random.getstate(), np.asarray(keys).tobytes(), position, torchs
