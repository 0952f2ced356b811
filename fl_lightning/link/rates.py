"""How many bits each tensor gets, for a codec that has rates.

A sender shares its usual bits out by what it sees in its own change. The server's controller
measures the harm that the noise does, and sets the least that each tensor may get.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fl_lightning.codecs.backend import Array, energy, inner, to_numpy
from fl_lightning.codecs.thrift.codec import MOST_A_PASS, bits_for, conveyed, noise_at
from fl_lightning.settings.pipeline import Direction

SHARE = {"uplink": 5 / 6, "downlink": 7 / 6}
"""Of `bits`. The downlink relays the uplink's noise and adds its own, so it gets more."""
EAGERNESS = {"uplink": 0.25, "downlink": 0.6}
"""Error feedback takes back this share of `conveyed`, at which the error would be least. Taking
noise back makes new noise, which on the uplink goes into the model."""
CAREFUL_BITS = {"uplink": 2.6, "downlink": 1.8}
"""The rates where replies are not averaged. A reply's noise is then a fifth of its norm."""
_BEARABLE_NOISE = {"uplink": 0.25, "downlink": 0.05}
"""The most noise that one message may have, as a share of the weights' energy."""
_USUAL_ABSENCE = 4
"""The rounds that one difference may span at the usual rate."""
_LARGE_MODEL, _LONGEST_GAIN = 2**16, 2**13

_FREE_BITS, _MOST_FREE_RATE = 1024, 8
"""A code of this length is no longer than its message's headers, so a tiny model gets it all."""

_STIFF = 0.1
"""The echo from which a tensor counts as stiff."""
_MOST_HARM, _MOST_HARM_IF_STIFF = 0.25, 0.1
"""The share of a round's change that may be an echo of earlier noise."""
_MEMORY = 0.7
"""The weight that a round's measurements keep in the next."""
_SPREAD = 0.1
"""How far a tensor's echo is taken to lie from the whole model's, before it has been measured."""
_RATES = 0.02 * 2 ** (np.arange(135) / 16)
_SAMPLES = 64
"""The values of each tensor on which the server's step is compared with the mean reply."""
_UNEXPLAINED = 1e-6
"""The share of a step's energy that a weighted mean may leave unexplained, beyond rounding."""


class Demand(NamedTuple):
    """What a sender knows of one tensor before it codes it."""

    shape: tuple[int, ...]
    live: int
    """The values in rows that have moved."""
    energy: float
    """Of what is to be sent."""
    weight_energy: float


def share_out(
    bits: float, demands: Mapping[str, Demand], direction: Direction, rounds: int = 1
) -> dict[str, float]:
    """Return each tensor's bits a live value, for a change that spans so many `rounds`.

    Half of the bits go to the tensors by size, and half by size times root mean square times
    importance. Rows that did not move leave their bits to the others.
    """
    total = sum(math.prod(each.shape) for each in demands.values())
    moved = {name: each for name, each in demands.items() if each.live and each.energy}
    if not (live := sum(each.live for each in moved.values())):
        return {}
    free = min(_FREE_BITS / total, _MOST_FREE_RATE)
    bits = max(bits, min(bits * total / live, MOST_A_PASS), free)
    # The changes of k rounds have about k times the energy of one. The rate makes up for its root.
    noise = noise_at(bits) / math.sqrt(max(1, rounds / _USUAL_ABSENCE))
    bits = bits_for(min(noise, _bearable_noise(demands, direction)))
    claims = {
        name: _importance(each, total) * math.sqrt(each.energy / each.live)
        for name, each in moved.items()
    }
    rates, spare, order = {}, bits * live / 2, sorted(claims, key=claims.__getitem__)
    claimed = np.cumsum([moved[name].live * claims[name] for name in order])
    for name, by_the_rest in zip(order[::-1], claimed[::-1].tolist(), strict=True):
        more = min(max(1, 2 * bits) - bits / 2, spare * claims[name] / by_the_rest)
        rates[name], spare = bits / 2 + more, max(0, spare - more * moved[name].live)
    return rates


def _bearable_noise(demands: Mapping[str, Demand], direction: Direction) -> float:
    """Return the most noise, over the change's energy, that will not drown the weights.

    Short vectors are left out, since they may be gains near 1 that outweigh all else.
    """
    matrices = [d for d in demands.values() if len(d.shape) > 1 or d.live > _LONGEST_GAIN]
    counted = matrices or demands.values()
    change, weights = sum(d.energy for d in counted), sum(d.weight_energy for d in counted)
    return max(0.01, _BEARABLE_NOISE[direction] * weights / change) if change else math.inf


def _importance(demand: Demand, total: int) -> float:
    if total < _LARGE_MODEL:
        return 2 if len(demand.shape) < 2 else 1  # a bias or a gain acts on a whole channel
    # Noise does nearly as much harm in a small tensor as in a large one, and is cheap to avoid.
    return float(min(max(demand.live, 2**8), 2**20) ** -0.75)


def harm(bits: float, clients: float, lanes: int) -> float:
    """Return the noise in a client's copy over the energy of a change, once it has settled.

    The mean reply has noise of its own, and the downlink adds more, which feedback keeps bounded.
    Times the share of noise that training takes back, this is the gain of the noise's loop.
    """
    up, down = (bits * SHARE[direction] for direction in ("uplink", "downlink"))
    in_the_mean, back = noise_at(up) / clients, EAGERNESS["downlink"] * conveyed(down)
    settled = noise_at(down) / (2 * back - back**2 / conveyed(down))
    return in_the_mean + 2 * (1 / min(lanes, clients) + in_the_mean) * settled


@dataclass
class RateController:
    """Measures how much of the codec's noise does harm, and answers it with bits.

    **The echo.** The server knows the noise e in each client's copy, which is independent of the
    data. So c = −⟨reply, e⟩ / ‖e‖² is the share of it that training takes back. In a network that
    is little, since most directions are flat. In a convex problem, under strong weight decay or in
    a personal layer it is nearly all, and the noise then feeds on itself. Each tensor gets the
    lowest rate at which c · `harm` stays small.

    **Stiff tensors** are those with a large echo. Training puts their errors right by itself, so
    feedback on the uplink would do so twice, and is left out. The server adds c · e back to their
    replies, which removes most of the downlink's noise from the model.

    **The step.** Noise cancels in a mean, but not where replies are clipped, squared, ranked or
    selected. So each step of the server is compared with the mean reply. Unless a linear filter of
    the means explains it, the rates are `CAREFUL_BITS`. These do not depend on the replies, so that
    under differential privacy the rates reveal nothing.
    """

    echoes: dict[str, list[float]] = field(default_factory=dict)
    """For each tensor, the sum of the measured echoes times their precision, and of that."""
    stiff_echoes: dict[str, float] = field(default_factory=dict)
    """As they stood when the last round ended."""
    clients: float = 1.0
    """How many equal replies would average out as much noise as the last round's did."""
    gain: float = 1.0
    """The length of the server's steps over that of a steady mean reply."""
    is_careful: bool = False
    history: list[np.ndarray] = field(default_factory=list)
    """The samples of the last round's mean reply and step."""

    def __post_init__(self) -> None:
        self._sums: dict[str, list[Any]] = {}
        """For each way to weight the replies: Σ w, Σ w², and Σ w · the samples of each reply."""

    def note_echo(self, name: str, change: Array, noise: Array) -> None:
        """Take in one tensor of a reply, and the noise in the copy that it was trained from."""
        if not ((noise_energy := energy(noise)) and (change_energy := energy(change))):
            return
        precision = math.prod(noise.shape) * noise_energy / change_energy
        if math.isfinite(echo := -inner(change, noise) / noise_energy):
            total, weight = self.echoes.get(name, (0.0, 0.0))
            self.echoes[name] = [total + precision * echo, weight + precision]

    def note_reply(
        self, samples: np.ndarray, weights: Mapping[str, float], replies: float = 1
    ) -> None:
        """`samples` has a row of the model that was sent, and one of the reply's change to it.

        Any of `weights` may be the one by which the server averages. A mean stands for
        several `replies`.
        """
        for name, weight in weights.items():
            total, squares, weighted = self._sums.get(name, (0.0, 0.0, 0.0))
            squares += weight**2 / replies
            self._sums[name] = [total + weight, squares, weighted + weight * samples]

    @property
    def stiff(self) -> Mapping[str, float]:
        return {} if self.is_careful else self.stiff_echoes

    @property
    def has_replies(self) -> bool:
        return bool(self._sums)

    def note_model(self, samples: np.ndarray, precision: float, *, may_clip: bool = True) -> None:
        """End a round, given the model that the server made of its replies, and its floats' ε."""
        sums = [each for each in self._sums.values() if each[0] > 0]
        self._sums = {}
        self.echoes = {name: [_MEMORY * x for x in own] for name, own in self.echoes.items()}
        echoes = zip(self.echoes, self.echo_of([*self.echoes]).tolist(), strict=True)
        self.stiff_echoes = {name: min(echo, 2) for name, echo in echoes if echo > _STIFF}
        if not sums:
            return
        rounding = energy(samples) * (8 * precision) ** 2
        fits = [self._fit(samples, weighted / total, rounding) for total, _, weighted in sums]
        best = max(range(len(fits)), key=lambda i: fits[i][0])
        (self.gain, self.history), (total, squares, _) = fits[best], sums[best]
        # A step that is shorter than the mean may have been clipped.
        self.is_careful = self.gain < 0.98 if may_clip else self.gain <= 0
        self.clients = total**2 / squares

    def _fit(
        self, model: np.ndarray, mean_reply: np.ndarray, rounding: float
    ) -> tuple[float, list[np.ndarray]]:
        """Return the gain of the filter that explains a step, or else 0, and the next history."""
        start, mean = mean_reply
        history = [mean, step := model - start]
        if not np.isfinite(history).all():
            return 0.0, []
        allowed = _UNEXPLAINED * energy(step) + rounding
        if energy(step - mean) <= allowed:
            return 1.0, history
        # Momentum, Nesterov's rule and a server's rate are all a·mean + b·last mean + β·last step.
        inputs = np.stack([mean, *self.history], 1)
        factors = np.linalg.lstsq(inputs, step, rcond=1e-4)[0]
        if energy(step - inputs @ factors) > allowed:
            return 0.0, history
        return float(sum(factors[:2]) / max(0.01, 1 - sum(factors[2:]))), history

    def echo_of(self, names: list[str]) -> np.ndarray:
        """Return each tensor's echo. One that is poorly measured is drawn to the whole model's."""
        totals, weights = np.array([self.echoes.get(n, (0.0, 0.0)) for n in names]).reshape(-1, 2).T
        overall = totals.sum() / (weights.sum() + 1)
        return np.asarray((totals + overall / _SPREAD**2) / (weights + 1 / _SPREAD**2))

    def floors(self, names: list[str], direction: Direction, lanes: int) -> dict[str, float]:
        """Return the least bits a value that each tensor needs."""
        if self.is_careful:
            return dict.fromkeys(names, CAREFUL_BITS[direction])
        if not self.echoes:
            return {}
        harms = np.array([harm(bits, self.clients, lanes) for bits in _RATES])
        echoes = self.gain * self.echo_of(names).clip(0, 2)
        most = np.array([_MOST_HARM_IF_STIFF if n in self.stiff else _MOST_HARM for n in names])
        places = (echoes[:, None] * harms[:-1] > most[:, None]).sum(1)
        return dict(zip(names, (_RATES[places] * SHARE[direction]).tolist(), strict=True))


def samples_of(values: Array) -> np.ndarray:
    """Return the few values of a tensor that `RateController` looks at."""
    flat = to_numpy(values).reshape(-1)
    return flat[:: len(flat) // _SAMPLES + 1].astype(np.float64)
