"""A user's codec and method, written against release 0.2.0. Stored runs name them: never edit."""

import struct

import torch

import fl_lightning
from fl_lightning import average_replies, read_plain, write_plain


class Dithered(fl_lightning.Codec):
    def __init__(self, bits: int = 2):
        self.bits = bits

    def encode(self, tensor, generator):
        scale, top = float(tensor.abs().max()) or 1.0, 2**self.bits - 1
        noise = torch.rand(tensor.shape, generator=generator)
        codes = ((tensor / scale + 1) / 2 * top + noise).floor().clamp(0, top)
        return struct.pack("<f", scale) + fl_lightning.pack(codes, self.bits)

    def decode(self, data, shape):
        codes = fl_lightning.unpack(data[4:], shape.numel(), self.bits).float().view(shape)
        return (2 * codes / (2**self.bits - 1) - 1) * struct.unpack("<f", data[:4])[0]


class Server(fl_lightning.Strategy):
    last = None

    def downlink(self, round_, clients):
        return dict.fromkeys(clients, write_plain(self.weights))

    def aggregate(self, round_, replies):
        mean, metrics = average_replies(
            replies, lambda _, payload: read_plain(payload, self.weights), self.weights
        )
        bias, self.last = self.last, mean["classifier.bias"]
        self.weights |= mean | ({} if bias is None else {"classifier.bias": (bias + self.last) / 2})
        return metrics

    def state_dict(self):
        return super().state_dict() | {"ledger": self.last}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.last = state["ledger"]


class Client(fl_lightning.Client):
    """Its slot has the name of one of ours, as the server's state has."""

    def respond(self, payload, round_, shard, state):
        reply = self.train(read_plain(payload, self.tensors), round_, shard)
        bias, before = self.tensors["classifier.bias"].detach().clone(), state.get("error")
        state.keep("error", bias)
        sent = {"classifier.bias": bias if before is None else (bias + before) / 2}
        return reply | write_plain(self.tensors | sent)


smoothed = fl_lightning.Method(Server, Client)
