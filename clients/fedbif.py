"""FedBiF's client: receive m-bit codes, train the round's active bits, upload only those."""

import torch
from torch import Tensor, nn

from fl_lightning.codecs.codes import write_codes
from fl_lightning.codecs.payload import Payload, checksum, decode_count, read_plain, write_plain
from fl_lightning.data.batches import Shard
from fl_lightning.models.tensors import Tensors, bit_trained
from fl_lightning.settings.config import Config
from fl_lightning.settings.whole_model import FedBiFSettings
from fl_lightning.wire.bitplanes import CodedTensor, active_positions
from fl_lightning.wire.state import ClientState
from fl_lightning.wire.stopwatch import coding

from .base import require_finite
from .virtual_bits import STORAGE, VirtualBits, first_magnitudes, inherited_bound
from .whole_model import WholeModelClient

REDRAWN_BOUND = 0.001


class FedBiFClient(WholeModelClient[FedBiFSettings]):
    def __init__(self, config: Config, model: nn.Module, device: torch.device) -> None:
        super().__init__(config, model, device)
        self.storage = STORAGE[self.settings.virtual_dtype]
        self.quantized = bit_trained(model, last=self.settings.quantize == "all")
        self.plain = [name for name in self.tensors if name not in self.quantized]

    def respond(self, payload: Payload, round_: int, shard: Shard, state: ClientState) -> Payload:
        entropy = self.settings.entropy
        held: Tensors = {}
        if "base" in payload:
            held = state.get("codes") or {}
            if decode_count(payload["base"]) != decode_count(checksum(held)):
                return {"stale": payload["base"]}
        received = {
            name: CodedTensor.read(
                payload, name, self.tensors[name], self.settings.bits, entropy, held.get(name)
            )
            for name in self.quantized
        }
        active = active_positions(round_, self.settings.bits, self.settings.active_bits)
        generator = shard.draw("virtual bits", round_).for_torch(self.device)
        magnitudes = {
            i: state.get(f"bit{i}") or self._drawn(i, received, generator) for i in active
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
        reply = self.train(plain, round_, shard, bits=[*trained.values()])
        require_finite(virtual for bits in trained.values() for virtual in bits.virtual.values())

        if self.settings.virtual == "inherit":
            for i in active:
                state.spill_to_disk(
                    f"bit{i}", {name: bits.magnitudes(i) for name, bits in trained.items()}
                )
        if entropy:
            state.spill_to_disk(
                "codes", {name: coded.codes.cpu() for name, coded in received.items()}
            )
        with coding():
            for name, bits in trained.items():
                before = received[name].field(active) if entropy else None
                reply[f"codes/{name}"] = write_codes(bits.bits(), len(active), entropy, before)
            return reply | write_plain(self.tensors, self.plain)

    def _drawn(
        self, position: int, received: dict[str, CodedTensor], generator: torch.Generator
    ) -> Tensors:
        def draw(weight: Tensor, radius: float) -> Tensor:
            inherit = self.settings.virtual == "inherit"
            bound = inherited_bound(weight, radius) if inherit else REDRAWN_BOUND * 2**position
            drawn = first_magnitudes(weight, bound * self.storage.scale, generator)
            return self.storage.store(drawn, generator)

        return {name: draw(self.tensors[name], coded.radius) for name, coded in received.items()}
