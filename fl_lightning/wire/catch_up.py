"""Thrift's downlink, in which a client that was away costs about as much as one that was not.

Replaying k versions of a lane costs k messages. One difference from the copy that a client holds
costs little more than one, but leaves it with a copy that no other client has. The server keeps
that on disk. Lanes go on for as long as their clients miss few versions, and then stop for good.
"""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast

from fl_lightning.codecs.backend import Arrays, difference, zeros_like
from fl_lightning.codecs.payload import Payload, checksum, encode_count, plain_size, write_plain
from fl_lightning.codecs.spec import Role
from fl_lightning.codecs.stage import without_statistics
from fl_lightning.codecs.thrift import Thrift
from fl_lightning.link.meter import coding
from fl_lightning.settings.pipeline import Coding
from fl_lightning.wire.chains import chain
from fl_lightning.wire.copies import COPIES, Copy, StoredCopy
from fl_lightning.wire.downlink import Downlink
from fl_lightning.wire.noise import NoiseWatch, matrix_energy
from fl_lightning.wire.own_differences import FRESH, Own
from fl_lightning.wire.replica import DownlinkFormat

FRESH_BITS = 6
"""For a client that holds nothing. Its copy is then off by 3% of the weights' size."""
_USUAL_ABSENCE = 4
"""The versions that one difference spans at the usual rate."""
_BEARABLE_NOISE, _MOST_EXCESS = 0.02, 8
"""A share of the weights' energy, and the most by which more bits will divide the noise."""
_EAGERNESS = 0.8
"""No other lane takes this noise back, so it is nearer to the share that leaves the least."""
_ERROR_STEP = 0.8
"""Of a stored error, over its size times `Thrift.conveyed`. It adds a twentieth to the noise."""
WORTHWHILE_GAP = 1.5
"""The mean number of versions that a lane's clients may be behind, for it to be worth its bytes."""
_LONGEST_GAP, _MOST_SURPLUS = 4, 3
"""Lanes stop once the gaps, each counted up to the first, are that much too long in all."""


def open_downlink(
    format_: DownlinkFormat, settings: Coding, weights: Arrays, **options: bool
) -> Downlink:
    catches_up = isinstance(format_.codec.core, Thrift) and settings.feedback == "ef"
    return (CatchUpDownlink if catches_up else Downlink)(format_, settings, weights, **options)


class CatchUpDownlink(Downlink):
    def __init__(
        self, format_: DownlinkFormat, settings: Coding, weights: Arrays, **options: bool
    ) -> None:
        super().__init__(format_, settings, weights, **options)
        self.folder: Path | None = None
        """Where the copies go, if not to the system's temporary folder."""
        self.copies: dict[int, StoredCopy] = {}
        self._offers: dict[int, StoredCopy] = {}
        """What a client holds if its latest payload arrives."""
        self._origin, self._codec = weights, cast(Thrift, format_.codec.core)
        self._stopped_at: Arrays | None = None
        """The target that the lanes last followed, once they have stopped."""
        self._gaps: list[int] = []
        self._surplus, self._scale, self._noise = 0.0, 1.0, NoiseWatch()

    def stop_lanes(self) -> None:
        self._stopped_at = self.target

    def start_from(self, weights: Arrays) -> None:
        super().start_from(weights)
        self._origin, self._stopped_at = weights, self._stopped_at and weights

    def reaches_first(self, client: int) -> bool:
        return True

    def needs_whole_model(self, client: int) -> bool:
        """The mod cannot know that its first model is one, or that another will follow it."""
        return self._repairs and self.version == 0 and super().needs_whole_model(client)

    def _follows_lane(self, client: int) -> bool:
        ledger = self.lane_of(client).ledger
        missed = ledger.since(held := ledger.held_by(client))
        if missed is None or ledger.version < self.version:
            return self.needs_whole_model(client)
        return held > 0 or len(missed) <= 2

    def _chain_bytes(self) -> int:
        return plain_size(self.target) * FRESH_BITS // 32

    @coding()
    def payload_for(self, client: int) -> Payload:
        self._offers.pop(client, None)
        if self._follows_lane(client):
            return super().payload_for(client)
        lane = self.lane_of(client)
        held, missed = lane.ledger.held_by(client), []
        if stored := self.copies.get(client):
            opening = {"base": encode_count(stored.version)}
            if stored.version == self.version:
                return opening
            start = stored.read(self._origin)
        elif held == 0:
            opening, start = self._base_parts(client), Copy(0, self._origin, {})
        elif self._stopped_at and (replayed := lane.ledger.since(held)) is not None:
            opening, missed = self._base_parts(client), replayed
            start = self._copy_of(lane.ledger.version, lane.replica, self._stopped_at)
        else:
            return {FRESH: b""} | self._own_difference(client, None)
        return opening | chain([*missed, self._own_difference(client, start)])

    def _own_difference(self, client: int, start: Copy | None) -> Payload:
        """Send all that the target has moved since `start`, and a share of the error then."""
        format_, target = self.format, self.target
        base = start.weights if start else zeros_like(target)
        change = {name: difference(target[name], base[name]) for name in format_.coded.shapes}
        bits = self._bits_for(change, self.version - start.version) if start else FRESH_BITS
        parts = Own(self.version, client, bits / self._codec.bits).write()
        own = Own.read(parts)
        take_back = replace(self._codec.at_rate(own.scale), eagerness=_EAGERNESS).take_back
        if start:
            change |= {name: change[name] - (1 - take_back) * x for name, x in start.error.items()}
        else:  # statistics move in steps of their own size, and so cannot start from zero
            names = format_.coded.names(Role.STATISTIC)
            change |= zeros_like({name: change[name] for name in names})
            parts |= write_plain(target, names)
        repairs, context = self._repairs_for(target, base), format_.own_context(base, own)
        sent = format_.codec.at_rate(own.scale).send(repairs.blanked(change), None, context)
        parts |= sent.payload | repairs.parts
        copy = self._copy_of(self.version, format_.next_weights(base, sent.decoded, parts), target)
        self._noise.note(copy.error)
        self._offer(client, copy)
        return parts

    def _bits_for(self, change: Arrays, versions: int) -> float:
        """The changes of k versions have about k times the energy of one.

        The rate makes up for the root of that, which keeps its mean near the usual one. It rises
        further if the noise would be large beside the weights.
        """
        codec = self._codec.at_rate(self._scale)
        noise = (1 / codec.conveyed - 1) * matrix_energy(change)
        bearable = _BEARABLE_NOISE * matrix_energy(self.target)
        excess = min(noise / bearable, _MOST_EXCESS) if bearable else 1
        return codec.bits_for(max(1, excess, math.sqrt(versions / _USUAL_ABSENCE)))

    def _copy_of(self, version: int, weights: Arrays, target: Arrays) -> Copy:
        names = without_statistics(weights, self.format.coded)
        return Copy(version, weights, {n: difference(target[n], weights[n]) for n in names})

    def _offer(self, client: int, copy: Copy) -> None:
        precision = _ERROR_STEP * self._codec.conveyed
        self._offers[client] = StoredCopy.of(copy, self._origin, precision, self.folder)

    def offer_whole(self, client: int) -> Arrays:
        if self._follows_lane(client):
            return super().offer_whole(client)
        self._offer(client, Copy(self.version, self.target, {}))
        return self.target

    @coding()
    def received_by(self, client: int) -> Arrays:
        if stored := self._offers.get(client) or self.copies.get(client):
            return stored.read(self._origin, with_error=False).weights
        return super().received_by(client)

    def acknowledge(self, client: int, version: int | None = None) -> None:
        """The version must be that of the client's latest payload."""
        held = self.lane_of(client).ledger.held_by(client)
        if 0 <= held < (version := self.version if version is None else version):
            self._gaps.append(min(version - held, _LONGEST_GAP))
        if offer := self._offers.pop(client, None):
            self.copies[client] = offer
            super().forget(client)
        elif client not in self.copies:
            super().acknowledge(client, version)

    def forget(self, client: int) -> None:
        self.copies.pop(client, None)
        self._offers.pop(client, None)
        super().forget(client)

    @coding()
    def publish(self, weights: Arrays, change: Arrays, round_: int, scale: float = 1) -> None:
        if self.version and not self._stopped_at:
            gap = statistics.fmean(self._gaps or [_LONGEST_GAP])
            self._surplus = max(0, self._surplus + gap - WORTHWHILE_GAP)
            if self._surplus > _MOST_SURPLUS:
                self.stop_lanes()
        self._gaps, self._scale = [], scale
        if self._stopped_at:
            self.target, self.version = weights, self.version + 1
        else:
            super().publish(weights, change, round_, scale)
            replica = next(iter(self.lanes.values())).replica
            self._noise.note(self._copy_of(self.version, replica, weights).error)
        self._noise.end_version(without_statistics(weights, self.format.spec), self._origin)

    def best_model(self, moving: Iterable[str]) -> Arrays:
        """The errors of clients' own copies are independent, and so leave little in the target."""
        return self.target if self._stopped_at else super().best_model(moving)

    def fork(self, clients: Iterable[int]) -> Self:
        fork = super().fork(clients := list(clients))
        fork.copies = {client: self.copies[client] for client in clients if client in self.copies}
        fork._offers, fork._gaps, fork._noise = {}, [], replace(self._noise)
        return fork

    def state_dict(self) -> dict[str, Any]:
        own = {
            "version": self.version,
            "origin": self._origin,
            "stopped_at": self._stopped_at,
            "surplus": self._surplus,
            "versions": {client: stored.version for client, stored in self.copies.items()},
        }
        files = {client: stored.path for client, stored in self.copies.items()}
        return super().state_dict() | {"catch_up": own, COPIES: files}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Without its file, a client is taken to hold nothing."""
        super().load_state_dict(state)
        self._offers, self._gaps = {}, []
        if (own := state.get("catch_up")) is None:
            return self._take_over_lanes()
        self.version, self._origin = own["version"], own["origin"]
        self._stopped_at, self._surplus = own["stopped_at"], own["surplus"]
        self.copies = {
            client: StoredCopy(
                own["versions"][client],
                file if isinstance(file, bytes) else file.read_bytes(),
                self.folder,
            )
            for client, file in state.get(COPIES, {}).items()
        }
        return None

    def _take_over_lanes(self) -> None:
        """Checkpoints of format 1 have lanes alone, and only a checksum of the first model."""
        self._stopped_at = self._stopped_at and self.target
        first_checksum = checksum(self._origin)
        for ledger in (lane.ledger for lane in self.lanes.values()):
            if ledger.first_checksum != first_checksum:
                ledger.is_pretrained = True
                ledger.held = {client: held for client, held in ledger.held.items() if held}
