"""FedBiF's client: receive m-bit codes, train the round's active bits, upload only those."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fl_lightning.codecs.codes import write_codes
from fl_lightning.codecs.payload import Payload, checksum, decode_count, read_plain, write_plain
from fl_lightning.data.batches import Shard
from fl_lightning.data.lazy import examples_an_epoch
from fl_lightning.link.meter import coding
from fl_lightning.link.store import Store
from fl_lightning.models.build import build_model
from fl_lightning.models.custom import lightning_package
from fl_lightning.models.tensors import Tensors, bit_trained, copy_of, tensors_of
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.settings.whole_model import FedBiFSettings
from fl_lightning.wire.bitplanes import CodedTensor, active_positions

from .base import require_finite
from .training import StepHook
from .virtual_bits import (
    STORAGE,
    LentBits,
    Received,
    SgdOnBits,
    VirtualBits,
    first_magnitudes,
    inherited_bound,
)
from .whole_model import WholeModelClient

REDRAWN_BOUND = 0.001
_Decoded = tuple[dict[str, CodedTensor], dict[str, Received]]


class FedBiFClient(WholeModelClient[FedBiFSettings]):
    def __init__(self, config: Config, model: nn.Module, device: torch.device) -> None:
        super().__init__(config, model, device)
        self.storage = STORAGE[self.settings.virtual_dtype]
        self.quantized = [
            name for name in bit_trained(model, self.settings.quantize) if name in self.tensors
        ]
        self.plain = [name for name in self.tensors if name not in self.quantized]
        self._last: tuple[tuple[Payload, range], _Decoded] | None = None
        self._built: Tensors = {}

    def respond(self, payload: Payload, round_: int, shard: Shard, state: Store) -> Payload:
        entropy = self.settings.entropy
        held: Tensors = {}
        if "base" in payload:
            held = state.get("codes") or {}
            if decode_count(payload["base"]) != decode_count(checksum(held)):
                return {"stale": payload["base"]}
        origin = self._origin(payload, shard, state) if "origin" in payload else {}
        if origin is None:
            return {"stale": payload["origin"]}
        inherits = self.settings.virtual == "inherit" and not origin
        active = active_positions(self.settings, self.config.seed, round_)
        coded, received = self._read(payload, active, held, origin)
        generator = shard.draw("virtual bits", round_).for_torch(self.device)
        source = generator
        if self.settings.virtual == "shared":
            source = Draw(self.config.seed, "virtual bits", round_).for_torch(self.device)
        magnitudes = {
            i: state.get(f"bit{i}") or self._drawn(i, coded, source, is_change=bool(origin))
            for i in active
        }
        trained = {
            name: VirtualBits(
                self.tensors[name],
                received[name],
                {i: magnitudes[i][name] for i in active},
                self.storage,
                generator,
            )
            for name in self.quantized
        }
        del magnitudes

        plain = read_plain(payload, self.tensors, self.plain)
        reply = self.train(plain, round_, shard, hooks=[self._hook(trained, round_, shard)])
        require_finite(virtual for bits in trained.values() for virtual in bits.virtual.values())

        finished = {name: bits.finish() for name, bits in trained.items()}
        if inherits:
            for i in active:
                state.put(f"bit{i}", {name: own[i] for name, (_, own) in finished.items()})
        if entropy:
            state.put("codes", {name: each.codes.cpu() for name, each in coded.items()})
        with coding():
            for name, (bits, _) in finished.items():
                before = coded[name].field(active) if entropy else None
                reply[f"codes/{name}"] = write_codes(bits, len(active), entropy, before)
            return reply | write_plain(self.tensors, self.plain)

    def _origin(self, payload: Payload, shard: Shard, state: Store) -> Mapping[str, Tensor] | None:
        """Return the pretrained weights that the codes add to, if the client holds them."""
        if f"plain/{self.quantized[0]}" in payload:
            state.put("origin", copy_of(read_plain(payload, self.tensors, self.quantized)))
        if not (origin := state.get("origin")):
            if not self._built:
                tensors = tensors_of(build_model(self.config, shard.task))
                self._built = {name: tensors[name].detach() for name in self.quantized}
            origin = self._built
        return origin if checksum(origin) == bytes(payload["origin"]) else None

    def _hook(self, bits: dict[str, VirtualBits], round_: int, shard: Shard) -> StepHook:
        train = self.config.train
        is_plain_sgd = train.optimizer == "sgd" and not lightning_package(self.model)
        if is_plain_sgd and not train.optimizer_copies(self.config.data.clients):
            steps = train.steps(examples_an_epoch(shard.examples.inputs, train.batch_size))
            return SgdOnBits(bits, train.rates(round_, steps), train)
        return LentBits(bits)

    def _read(
        self, payload: Payload, active: range, held: Tensors, origin: Mapping[str, Tensor]
    ) -> _Decoded:
        """A worker's clients are mostly sent the same codes, which it then decodes once."""
        if self._last is None or self._last[0] != (payload, active):
            self._last, bits, entropy = None, self.settings.bits, self.settings.entropy
            coded = {
                n: CodedTensor.read(payload, n, self.tensors[n], bits, entropy, held.get(n))
                for n in self.quantized
            }
            received = {
                n: Received.of(coded[n], active, self.tensors[n], origin.get(n)) for n in coded
            }
            self._last = (payload, active), (coded, received)
        return self._last[1]

    def _drawn(
        self,
        position: int,
        received: dict[str, CodedTensor],
        generator: torch.Generator,
        *,
        is_change: bool,
    ) -> Tensors:
        def draw(weight: Tensor, coded: CodedTensor) -> Tensor:
            if is_change:  # a flip is then as likely as it must be to match the step on average
                bound = coded.step * 2**position
            elif self.settings.virtual == "inherit":
                bound = inherited_bound(weight, coded.radius)
            else:
                bound = REDRAWN_BOUND * 2**position
            drawn = first_magnitudes(weight, bound * self.storage.scale, generator)
            return self.storage.store(drawn, generator)

        return {name: draw(self.tensors[name], coded) for name, coded in received.items()}
