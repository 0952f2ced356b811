"""A codec with state, written against the second release. Stored runs name it: never edit."""

import numpy as np

import fl_lightning


class HalfOfTheNews(fl_lightning.ModelCodec):
    """Sends how a change differs from half of the one before, in float16."""

    def init(self, spec):
        return {name: np.zeros(shape, np.float32) for name, shape in spec.shapes.items()}

    def encode(self, change, state, context):
        payload = {n: (x - state[n] / 2).astype("<f2").tobytes() for n, x in change.items()}
        return payload, self.decode(payload, state, context)[1]

    def decode(self, payload, state, context):
        change = {
            name: before / 2 + np.frombuffer(payload[name], "<f2").reshape(before.shape)
            for name, before in state.items()
        }
        return change, {name: np.array(x, np.float32) for name, x in change.items()}
