"""FedProx (Li et al., 2020), which adds μ/2 · ‖w − w_received‖² to a client's loss."""

from collections.abc import Iterable

import torch
from torch import Tensor


class ProximalTerm:
    """Remembers the parameters as they are now. With μ = 0 it holds and does nothing."""

    def __init__(self, parameters: Iterable[Tensor], mu: float) -> None:
        self._mu = mu
        self._received = {id(p): p.detach().clone() for p in parameters if mu and p.requires_grad}

    @torch.no_grad()
    def add_gradient(self, parameters: Iterable[Tensor]) -> None:
        """Add μ · (w − w_received) to the gradient of each, just before its optimizer steps."""
        for parameter in parameters if self._received else ():
            if (received := self._received.get(id(parameter))) is not None:
                pull = (parameter - received).mul_(self._mu)
                parameter.grad = pull if parameter.grad is None else pull.add_(parameter.grad)
