r"""A codec with state, names and shared randomness: rand-k that visits every value in turn.

fl-lightning run digits method.name=fedavg \
    uplink.codec=examples/stateful_codec.py:TakeTurns uplink.turns=8 uplink.feedback=ef
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import fl_lightning

State = dict[str, int]


@dataclass
class TakeTurns(fl_lightning.ModelCodec):
    """Each message holds one of `turns` random shares of each weight, and every bias, as float16.

    No position travels. Both sides draw the shares from the key of the first message, and count
    the messages since.
    """

    turns: int = 4

    def init(self, spec: Any) -> State:
        return {"messages": 0}

    def encode(
        self, change: dict[str, np.ndarray], state: State, context: Any
    ) -> tuple[Any, State]:
        places, state = self._next_places(state, context)
        return {n: x.flat[places[n]].astype("<f2").tobytes() for n, x in change.items()}, state

    def decode(self, payload: dict[str, bytes], state: State, context: Any) -> tuple[Any, State]:
        places, state = self._next_places(state, context)
        change = {name: np.zeros(shape, np.float32) for name, shape in context.spec.shapes.items()}
        for name, values in change.items():
            values.flat[places[name]] = np.frombuffer(payload[name], "<f2").reshape(
                len(places[name])
            )
        return change, state

    def _next_places(self, state: State, context: Any) -> tuple[dict[str, np.ndarray], State]:
        seed, turn = state.get("seed", context.key), state["messages"] % self.turns
        rng, places = np.random.default_rng(seed), {}
        for name, shape in context.spec.shapes.items():
            order = rng.permutation(math.prod(shape))
            places[name] = order if name.endswith("bias") else order[turn :: self.turns]
        return places, {"seed": seed, "messages": state["messages"] + 1}
