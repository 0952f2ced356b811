"""The two ways a job can go wrong."""

DIVERGED = "training diverged to NaN or infinity; try a smaller train.lr"


class InputError(ValueError):
    """A setting, file or folder cannot be used. Nothing was trained. The command exits with 2."""


class ShareableError(InputError):
    """A node's error with a text that says nothing of its data, so that the server may be told."""

    def __init__(self, shared: str, own: str = "") -> None:
        super().__init__(own or shared)
        self.shared = shared


class RunError(RuntimeError):
    """A run started and could not finish. The command exits with 1."""


class WorkerLostError(RunError):
    """A worker died or hung, and the state of its clients is gone."""
