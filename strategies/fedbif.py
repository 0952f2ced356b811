"""FedBiF: send m-bit codes down, and average the bits that clients trained.

w = frozen + α · Σ_i 2^i · Σ_k p_k · bit_(k,i), over the round's active positions i.

A few bits cannot hold a pretrained model. There the codes are of the change since that `origin`,
and the server adds the mean of the clients' flips to its exact weights.
"""

import logging
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fl_lightning.codecs.backend import TORCH
from fl_lightning.codecs.codes import read_codes
from fl_lightning.codecs.payload import Payload, checksum, part, read_plain, size_of, write_plain
from fl_lightning.link.meter import Traffic, coding
from fl_lightning.models.build import build_model, is_pretrained
from fl_lightning.models.tensors import Tensors, bit_trained, share_equal
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.settings.whole_model import FedBiFSettings
from fl_lightning.tasks.spec import TaskSpec
from fl_lightning.wire.bitplanes import CodedTensor, active_positions, is_learnt
from fl_lightning.wire.messages import Roster

from .averaging import average_replies
from .base import DifferenceStrategy, Metrics, Replies

log = logging.getLogger("fl_lightning")


class FedBiF(DifferenceStrategy[FedBiFSettings]):
    columns = ("sparsity",)

    def __init__(self, config: Config, task: TaskSpec, model: nn.Module, roster: Roster) -> None:
        super().__init__(config, task, model, roster)
        # The clients choose by the model that they build, which lacks model.weights.
        built = build_model(config, task) if config.model.weights else model
        self.quantized = [
            name for name in bit_trained(built, self.settings.quantize) if name in self.weights
        ]
        if not self.quantized:
            log.warning("FedBiF has no weight to quantize here; try method.quantize=all")
        self.plain = [name for name in self.weights if name not in self.quantized]
        is_tuned = self.settings.fine_tune
        if is_tuned == "auto":
            may_be = config.model.is_external or config.model.weights
            is_tuned = bool(may_be) and any(is_learnt(self.weights[n]) for n in self.quantized)
        self.origin = {name: self.weights[name] for name in self.quantized if is_tuned}
        is_sent = self.origin and is_pretrained(config, task, model)
        self.lack_origin = set(range(config.data.clients) if is_sent else ())
        self.sent: dict[str, CodedTensor] = {}
        self.last_codes: Tensors = {}
        """With entropy coding, the latest codes that any client answered."""
        self.holders: set[int] = set()
        self._last_quantized: tuple[int, list[Tensor], dict[str, CodedTensor]] = -1, [], {}
        self.initial_sparsity = self.sparsity(self.weights, round_=0)

    def quantize(self, weights: Tensors, round_: int) -> dict[str, CodedTensor]:
        """Return the codes of a model as they go down in a round, the same for all.

        The last result is kept: a round's `sparsity` and the next one's downlink need the same.
        """
        tensors = [weights[name] for name in self.quantized]
        last_round, last_tensors, coded = self._last_quantized
        if last_round != round_ or not all(map(operator.is_, tensors, last_tensors)):
            generator = Draw(self.config.seed, "downlink", round_).for_torch()
            bits = self.settings.bits
            coded = {
                name: CodedTensor.quantize_change(weights[name], self.origin[name], bits, generator)
                if self.origin
                else CodedTensor.quantize(weights[name], bits, generator)
                for name in self.quantized
            }
            self._last_quantized = round_, tensors, coded
        return coded

    @coding()
    def downlink(self, round_: int, clients: Sequence[int]) -> Mapping[int, Payload]:
        payloads = self._codes_for(round_, clients)
        if self.origin and (lacking := self.lack_origin.intersection(clients)):
            origin = write_plain(self.origin)
            payloads |= {client: payloads[client] | origin for client in lacking}
        return payloads

    def _codes_for(self, round_: int, clients: Sequence[int]) -> dict[int, Payload]:
        self.sent = self.quantize(self.weights, round_)
        plain, entropy = write_plain(self.weights, self.plain), self.settings.entropy
        plain |= {"origin": checksum(self.origin)} if self.origin else {}
        alone = dict(plain)
        for name, coded in self.sent.items():
            alone |= coded.write(name, entropy)
        holders = self.holders.intersection(clients)
        if not holders:
            return dict.fromkeys(clients, alone)
        relative = plain | {"base": checksum(self.last_codes)}
        for name, coded in self.sent.items():
            relative |= coded.write(name, entropy, self.last_codes[name])
        shorter = min(alone, relative, key=size_of)
        return {client: shorter if client in holders else alone for client in clients}

    def forget(self, client: int) -> None:
        self.holders.discard(client)
        self.lack_origin.add(client)

    def aggregate(self, round_: int, replies: Replies) -> Metrics:
        active = active_positions(self.settings, self.config.seed, round_)
        entropy, answered = self.settings.entropy, set()
        received = {name: coded.field(active) for name, coded in self.sent.items() if entropy}

        @coding()
        def decode(client: int, payload: Payload) -> Tensors:
            """Return the plain tensors, and each weight's active bits as one small number."""
            answered.add(client)
            tensors = read_plain(payload, self.weights, self.plain)
            for name in self.quantized:
                data, like = part(payload, f"codes/{name}"), self.weights[name]
                bits = read_codes(
                    data, like.numel(), len(active), entropy, received.get(name), backend=TORCH
                )
                tensors[name] = bits.view(like.shape)
            return tensors

        mean, metrics = average_replies(self.without_stale(replies), decode, self.weights)
        for name, value in mean.items():
            if (coded := self.sent.get(name)) and self.origin:
                flips = value - coded.field(active)
                value = self.weights[name].add(flips, alpha=coded.step * 2**active.start)
            elif coded:
                value = coded.frozen(active).add_(value, alpha=coded.step * 2**active.start)
            self.weights[name] = value
        self.lack_origin -= answered
        if entropy and answered:
            self.holders = answered
            self.last_codes = {name: coded.codes for name, coded in self.sent.items()}
        return metrics | {"sparsity": self.sparsity(self.weights, round_)}

    def sparsity(self, weights: Tensors, round_: int) -> float:
        """Return the share of codes that mean exactly zero, as the next round would send them."""
        if self.origin:
            return super().sparsity(weights, round_)
        codes = [coded.codes for coded in self.quantize(weights, round_ + 1).values()]
        return share_equal(codes, 2 ** (self.settings.bits - 1))

    def summarise(self, traffic: Traffic) -> dict[str, Any]:
        return super().summarise(traffic) | {"initial_sparsity": self.initial_sparsity}

    def state_dict(self) -> dict[str, Any]:
        held = {"last_codes": self.last_codes, "holders": sorted(self.holders)}
        tuning = {"origin": self.origin, "lack_origin": sorted(self.lack_origin)}
        return super().state_dict() | held | (tuning if self.origin else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.last_codes, self.holders = dict(state["last_codes"]), set(state["holders"])
        self.origin = dict(state.get("origin", {}))
        self.lack_origin = set(state.get("lack_origin", ()))
        self._last_quantized = -1, [], {}
