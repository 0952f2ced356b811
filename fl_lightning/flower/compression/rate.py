"""When a compressed app needs more than the usual bits, and what its user is told of that."""

import logging

from fl_lightning.codecs.backend import Arrays
from fl_lightning.codecs.spec import ModelSpec, Role
from fl_lightning.flower.compression.options import CAREFUL_BITS, Options
from fl_lightning.flower.compression.records import change_energy, energy

log = logging.getLogger("flwr")

_VOLATILE_CHANGE = 0.7
"""An array is volatile if its change is at least this share of its norm."""
_VOLATILE_VALUES = 0.2
"""The share of a record's values that must be in such arrays for it to matter."""
_COARSE_BELOW_BITS = 2.0
_NOT_A_MEAN = "the strategy takes no plain mean of the replies"
_VOLATILE = "some arrays change by their own size each round, as control variates do"


def is_volatile(trained: Arrays, received: Arrays, spec: ModelSpec) -> bool:
    """Noise is in proportion to a change, so it would swamp such arrays, and they pass it on."""
    volatile = [
        trained[name].size
        for name in spec.names(Role.PARAMETER)
        if received[name].any()
        and change_energy({name: trained[name]}, received)
        > _VOLATILE_CHANGE**2 * energy([trained[name]])
    ]
    return sum(volatile) > _VOLATILE_VALUES * sum(values.size for values in trained.values())


class Rate:
    """The server's choice between the usual rate and the careful one."""

    def __init__(self, options: Options, *, takes_mean: bool) -> None:
        self._careful_scale, self._takes_mean = options.careful_scale, takes_mean
        self._volatile_rounds, self._has_volatile_reply = 0, False
        self._bits = 32.0
        self._told: set[str] = set()

    @property
    def scale(self) -> float:
        return self._careful_scale if self._volatile_rounds or not self._takes_mean else 1

    def note_volatile(self) -> None:
        self._has_volatile_reply = True

    def note_reply(self, size: int, arrays: Arrays) -> None:
        self._bits = 8 * size / sum(values.size for values in arrays.values())

    def note_aggregation(self, is_mean: bool | None) -> None:
        """Take in the verdict on a new model, which ends a round."""
        if is_mean is None:
            return
        self._takes_mean = is_mean
        self._volatile_rounds = self._volatile_rounds + 1 if self._has_volatile_reply else 0
        self._has_volatile_reply = False
        # A fresh model's first round or two are volatile too, which is nothing to tell.
        reason = _NOT_A_MEAN if not is_mean else _VOLATILE if self._volatile_rounds > 2 else ""
        if reason and reason not in self._told:
            self._told.add(reason)
            self._tell(reason)

    def _tell(self, reason: str) -> None:
        if self._careful_scale > 1:
            log.info("Compression uses %g bits a value, because %s", CAREFUL_BITS, reason)
        elif self._bits < _COARSE_BELOW_BITS:
            log.warning(
                "Replies have %.2g bits a value, which may keep training from converging, because "
                "%s. Give both sides the default codec without `bits`, or list arrays that must "
                "not be coded in `exact`",
                self._bits,
                reason,
            )
