"""Two ways to make up, in later messages, for what a codec leaves out of one."""

from typing import Any

from fl_lightning.codecs.backend import Arrays, plus_into
from fl_lightning.codecs.base import Context
from fl_lightning.codecs.payload import Payload
from fl_lightning.codecs.stage import Sent, Stage, Wrapper, without_statistics


def send_with_error(
    codec: Stage, change: Arrays, error: Arrays, state: Any, context: Context
) -> tuple[Sent, Arrays]:
    """Send a change together with the codec's share of a past error. Also return what was coded."""
    usual, shares, wanted = codec.take_back, codec.take_backs(state), dict(change)
    for name, past in error.items():
        past, share = context.backend.array(past), shares.get(name, usual)
        wanted[name] = change[name] + past if share == 1 else plus_into(share * past, change[name])
    return codec.send_closest(wanted, state, context), wanted


class ErrorFeedback(Wrapper):
    """Seide et al., 2014: send c = C(Δ + λe), and keep e ← e + Δ − c. Usually λ is 1."""

    def receiver_state(self, state: Any) -> Any:
        return self.inner.receiver_state(state and state["inner"])

    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[Payload, Any]:
        error, inner = (state["error"], state["inner"]) if state else ({}, None)
        sent, wanted = send_with_error(self.inner, change, error, inner, context)
        error = {
            name: wanted[name] - decoded
            if self.take_back == 1
            else plus_into(change[name] - decoded, error.get(name))
            for name, decoded in without_statistics(sent.decoded, context.spec).items()
        }
        return sent.payload, {"error": error, "inner": sent.state}

    def decode(self, payload: Payload, state: Any, context: Context) -> tuple[Arrays, Any]:
        return self.inner.decode(payload, state, context)


class EF21(Wrapper):
    """Richtárik et al., 2021: send c = C(Δ − g). Both sides add c to g, which stands for Δ."""

    def receiver_state(self, state: Any) -> Any:
        return state and state | {"inner": self.inner.receiver_state(state["inner"])}

    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[Payload, Any]:
        payload, _, state = self.send(change, state, context)
        return payload, state

    def send(self, change: Arrays, state: Any, context: Context) -> Sent:
        estimate = self._estimate(state, context)
        news = change | {name: change[name] - past for name, past in estimate.items()}
        sent = self.inner.send_closest(news, state and state["inner"], context)
        return Sent(sent.payload, *self._updated(estimate, sent.decoded, sent.state, context))

    def decode(self, payload: Payload, state: Any, context: Context) -> tuple[Arrays, Any]:
        news, inner = self.inner.decode(payload, state and state["inner"], context)
        return self._updated(self._estimate(state, context), news, inner, context)

    @staticmethod
    def _estimate(state: Any, context: Context) -> Arrays:
        return {n: context.backend.array(g) for n, g in state["estimate"].items()} if state else {}

    @staticmethod
    def _updated(
        estimate: Arrays, news: Arrays, inner: Any, context: Context
    ) -> tuple[Arrays, Any]:
        change = news | {name: past + news[name] for name, past in estimate.items()}
        return change, {"estimate": without_statistics(change, context.spec), "inner": inner}
