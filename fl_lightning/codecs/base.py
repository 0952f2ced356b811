"""`ModelCodec`, which the link works with, and `Codec`, which `adapters` turns into one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from fl_lightning.codecs.backend import NUMPY, Array, Arrays, Backend
from fl_lightning.codecs.spec import ModelSpec

if TYPE_CHECKING:
    import torch


class Codec(ABC):
    """A way to compress one tensor. Its constructor's arguments are its settings.

    It keeps nothing between calls: many clients share one, and the server has another. A codec that
    needs state, names or shared randomness is a `ModelCodec`.

    Example:
        class Half(fl_lightning.Codec):
            def encode(self, tensor, generator):
                return tensor.half().numpy().tobytes()

            def decode(self, data, shape):
                return torch.frombuffer(bytearray(data), dtype=torch.half).float().view(shape)
    """

    @abstractmethod
    def encode(self, tensor: "torch.Tensor", generator: "torch.Generator") -> bytes:
        """Return all that `decode` needs but the shape. Draw any randomness from `generator`.

        The tensor and the generator are on the CPU, wherever the client trains.
        """

    @abstractmethod
    def decode(self, data: bytes, shape: Sequence[int]) -> "torch.Tensor":
        """Return a float32 tensor on the CPU."""


class ArrayCodec(Codec):
    """One of our own, which takes NumPy arrays as well as tensors on any device."""

    @abstractmethod
    def encode(self, tensor: Array, generator: Any) -> bytes:
        """`generator` is of the tensor's own backend."""

    @abstractmethod
    def decode(self, data: bytes, shape: Sequence[int], backend: Backend = NUMPY) -> Array:
        """Return float32 values. Only the packed bytes cross to a device."""


@dataclass(frozen=True)
class Context:
    """What the sender and the receiver of one message both know. None of it travels."""

    key: int
    """A seed for shared randomness, below 2^63. It is new for each message."""
    spec: ModelSpec
    """`spec.shapes` has the name and shape of each array of the change."""
    backend: Backend = NUMPY
    """For a codec that works `on_device`: where the arrays are, or are wanted."""
    rates: Mapping[str, float] = field(default_factory=dict)
    """For the encoder of a codec that `has_rates`: the bits a value to spend on each array."""


class ModelCodec(ABC):
    """A way to compress a change to a whole model. Its constructor's arguments are its settings.

    A change is a dict of float32 NumPy arrays, one for each trained parameter. A payload is
    `bytes`, or a dict with `bytes` for each of those names.

    Keep nothing on `self`. Whatever must last goes into the state, which each call takes and
    returns: dicts and lists of NumPy arrays, bytes, numbers and strings. Each sender has a state of
    its own, and each receiver has one for each sender. Both start from `init`, and are
    checkpointed.

    Example:
        class Half(fl_lightning.ModelCodec):
            def encode(self, change, state, context):
                return {name: x.astype("<f2").tobytes() for name, x in change.items()}, state

            def decode(self, payload, state, context):
                shapes = context.spec.shapes.items()
                return {n: np.frombuffer(payload[n], "<f2").reshape(s) for n, s in shapes}, state
    """

    # The built-in codecs declare what the link may do with them.
    is_separable: ClassVar[bool] = False
    """Whether it takes any subset of the arrays, and changes none of its arguments in place."""
    has_rates: ClassVar[bool] = False
    """Whether it is unbiased, has a usual rate `bits`, and follows `context.rates`."""
    may_shrink: ClassVar[bool] = True
    """Whether feedback may scale a change down, to keep the codec's error below it."""

    @property
    def on_device(self) -> bool:
        return False

    def init(self, spec: ModelSpec) -> Any:
        """Return the state before the first message, given `spec.shapes`. By default it is None."""
        return None

    @abstractmethod
    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[Any, Any]:
        """Return the payload, and the sender's next state. Seed any draws with `context.key`."""

    @abstractmethod
    def decode(self, payload: Any, state: Any, context: Context) -> tuple[Arrays, Any]:
        """Return the change, and the receiver's next state. Raise if the payload is damaged."""
