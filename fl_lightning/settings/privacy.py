"""The table `[privacy]`."""

from importlib.util import find_spec
from typing import Annotated, Literal

from pydantic import Field

from fl_lightning.errors import InputError
from fl_lightning.settings.fields import Positive, Section

FEWEST_CLIENTS = 3
"""Of a masked sum. With two, each could take its own change from the sum and have the other's."""


class PrivacySettings(Section):
    secure_aggregation: bool = False
    """The server sees only the sum of the clients' changes and training losses. Both directions are
    then compressed, with `fedavg` as with `thrift`. See [Privacy](privacy.md)."""
    epsilon: Annotated[float, Field(ge=0.05, le=1000)] | Literal["off"] = "off"
    """Train with DP-SGD, with the noise at which the whole run spends this ε of each example."""
    delta: Annotated[float, Field(ge=1e-12, lt=1)] = 1e-5
    """DP-SGD's δ. Keep it well below 1 over a client's examples."""
    clip_norm: Positive = 1.0
    """DP-SGD clips each example's gradient to this L2 norm."""

    @property
    def has_budget(self) -> bool:
        return self.epsilon != "off"

    @property
    def scaled_by(self) -> str:
        """The split that decides all scaling. Only noisy steps may depend on a private example."""
        return "test" if self.has_budget else "train"

    @property
    def summary(self) -> str:
        """What is turned on, in words."""
        budget = f"DP-SGD at ε = {self.epsilon} and δ = {self.delta:g}" if self.has_budget else ""
        return ", and ".join(filter(None, ["secure aggregation" * self.secure_aggregation, budget]))

    def require_installed(self) -> None:
        if self.has_budget and not find_spec("opacus"):
            raise InputError(
                "privacy.epsilon needs opacus: in fl-lightning's folder, run "
                "pip install '.[privacy]'"
            )
