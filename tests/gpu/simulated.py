"""A CUDA GPU for machines without one: the numbers are the CPU's, and the rules are CUDA's.

A tensor "on the GPU" is a CPU tensor whose storage carries a mark. Python sees `cuda:0` as its
device, and whatever CUDA would refuse raises CUDA's error. docs/gpus.md says what this cannot show.
"""

import weakref
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

NAME = "simulated GPU"
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)

_CpuGenerator = torch.Generator
_SEEN_FROM_PYTHON = {"device": GPU, "is_cuda": True, "is_cpu": False}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_TAKE_HOST_SCALARS = {"fill_", "masked_fill_", "index_put_", "where"}
_TAKE_HOST_INDICES = {"index", "index_put_", "_index_put_impl_"}
_WAIT_FOR_THE_GPU = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount"}
_LAUNCH_NOTHING = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "set_", "_local_scalar_dense"),
}


def _tensors(value):
    if isinstance(value, (list, tuple)):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _storage(tensor):
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _is_on_gpu(value):
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    return getattr(_storage(value), "is_on_gpu", False)


def _names_gpu(device):
    return device is not None and (isinstance(device, int) or torch.device(device).type == "cuda")


class _Generator(_CpuGenerator):
    """Stands in for `torch.Generator`. Only those made for the GPU are of this class."""

    device = GPU

    def __new__(cls, device="cpu"):
        return super().__new__(cls) if _names_gpu(device) else _CpuGenerator()

    def __init__(self, device="cpu"):
        pass


class SimulatedGpu:
    """What the two modes below share, and what they have seen."""

    def __init__(self):
        self.counts = Counter()
        """Of `launch`, `wait` (the host blocks), `to_gpu`, `to_host` and `empty_cache`."""
        self.memory = 80 * 10**9
        self.allocated = self.peak = 0
        """The bytes of its tensors, now and at most. Workspaces and caching are left out."""
        self.has_context = False
        """Whether the process has done anything for which CUDA would take memory on it."""
        self.is_creating = False
        """Whether a factory such as `torch.zeros` was asked for the GPU."""
        self.is_transferring = False
        self.backward_is_on_gpu = False

    def mark(self, result, is_on_gpu=True):
        for storage in map(_storage, _tensors(result)):
            if is_on_gpu and not getattr(storage, "is_on_gpu", False):
                if self.allocated + storage.nbytes() > self.memory:
                    raise torch.OutOfMemoryError("CUDA out of memory")
                self.allocate(storage.nbytes())
                weakref.finalize(storage, self.allocate, -storage.nbytes())
            storage.is_on_gpu = is_on_gpu
        return result

    def allocate(self, size):
        self.has_context = True
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def synchronize(self, *_):
        self.has_context = True
        self.counts["wait"] += 1

    def count_transfer(self, to_gpu, blocks=True):
        self.counts["to_gpu" if to_gpu else "to_host"] += 1
        self.counts["wait"] += blocks

    @contextmanager
    def setting(self, flag, value):
        setattr(self, flag, value)
        try:
            yield
        finally:
            setattr(self, flag, False)


class _PythonRules(TorchFunctionMode):
    """What Python sees: `.device`, `.to`, `.numpy`, factories and generators."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if function in (Tensor.to, Tensor.cpu, Tensor.cuda):
            return self._move(function, args, kwargs)
        is_on_gpu = bool(args) and _is_on_gpu(args[0])
        if is_on_gpu:
            if name == "__get__" and function.__self__.__name__ in _SEEN_FROM_PYTHON:
                return _SEEN_FROM_PYTHON[function.__self__.__name__]
            if name in ("numpy", "__array__"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            if name == "__deepcopy__":
                with torch._C._DisableTorchDispatch():
                    return self.gpu.mark(function(*args))
            if name in _RECURRENT:
                return _as_cudnn_runs(function, args)
            self.gpu.counts["wait"] += name == "tolist"

        creates = function is not torch._C._nn._parse_to and _names_gpu(kwargs.get("device"))
        if (generator := kwargs.get("generator")) is not None:
            wanted = "cuda" if creates or is_on_gpu else "cpu"
            if generator.device.type != wanted:
                raise RuntimeError(
                    f"Expected a '{wanted}' device type for generator but found "
                    f"'{generator.device.type}'"
                )
        if not creates:
            return function(*args, **kwargs)
        if name in ("tensor", "as_tensor"):
            return self._move(Tensor.cuda, [function(*args, **kwargs | {"device": None})], {})
        with self.gpu.setting("is_creating", True):
            return function(*args, **kwargs | {"device": CPU})

    def _move(self, function, args, kwargs):
        (tensor, *rest), copy = args, kwargs.pop("copy", False)
        device, dtype, non_blocking, layout = CPU if function is Tensor.cpu else GPU, None, 0, None
        if function is Tensor.to:
            device, dtype, non_blocking, layout = torch._C._nn._parse_to(*rest, **kwargs)
        was_on_gpu = _is_on_gpu(tensor)
        if rest and isinstance(rest[0], Tensor):
            to_gpu = _is_on_gpu(rest[0])
        else:
            to_gpu = was_on_gpu if device is None else _names_gpu(device)
        if crosses := to_gpu != was_on_gpu:
            self.gpu.count_transfer(to_gpu, blocks=not non_blocking)
        with self.gpu.setting("is_transferring", crosses):
            moved = tensor.to(
                device=CPU if to_gpu else device,
                dtype=dtype,
                copy=copy or crosses,
                memory_format=layout or torch.preserve_format,
            )
        return self.gpu.mark(moved, to_gpu) if crosses else moved


def _as_cudnn_runs(function, args):
    """Run a recurrent layer as cuDNN does.

    It has no backward pass in evaluation mode, and any autocast means float16.
    """

    def refuse(gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    if torch.backends.cudnn.enabled and torch.is_autocast_enabled("cpu"):
        args = tree_map_only(Tensor, lambda t: t.half() if t.is_floating_point() else t, args)
    with torch.autocast("cpu", enabled=False):
        outputs = function(*args)
    dropout_at = next(index for index, value in enumerate(args) if isinstance(value, float))
    if torch.backends.cudnn.enabled and not args[dropout_at + 1] and outputs[0].requires_grad:
        for output in outputs:
            output.register_hook(refuse)
    return outputs


class _KernelRules(TorchDispatchMode):
    """What kernels see, those of the backward pass too: all operands must be on one device."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        gpu, name = self.gpu, function.overloadpacket.__name__
        tensors = _tensors([*args, *(kwargs or {}).values()])
        places = [_is_on_gpu(tensor) for tensor in tensors]
        result = function(*args, **kwargs or {})
        # Autograd's own factories take their device from C++, where there is no mark.
        in_backward = torch._C._current_autograd_node() is not None
        creates = gpu.is_creating or (in_backward and not tensors and gpu.backward_is_on_gpu)
        if gpu.is_transferring or not (any(places) or creates):
            return result
        if name == "copy_" and places[0] != places[1]:
            gpu.count_transfer(to_gpu=places[0])
            return result
        if not (in_backward or creates):
            _require_one_device(function, tensors, places)
        is_masked = name == "index" and any(t.dtype == torch.bool for t in tensors[1:])
        gpu.counts["wait"] += name in _WAIT_FOR_THE_GPU or is_masked
        gpu.counts["launch"] += not (function.is_view or name in _LAUNCH_NOTHING)
        return self.gpu.mark(result)


def _require_one_device(function, tensors, places):
    name = function.overloadpacket.__name__
    strays = [
        t for t, is_on_gpu in zip(tensors, places, strict=True) if not is_on_gpu and t.numel()
    ]
    if torch.Tag.pointwise in function.tags or name in _TAKE_HOST_SCALARS:
        strays = [tensor for tensor in strays if tensor.dim()]
    if name in _TAKE_HOST_INDICES and places[0]:
        strays = [tensor for tensor in strays if tensor.is_floating_point()]
    writes_to_host = name.endswith("_") and not name.startswith("_") and not places[0]
    if strays or writes_to_host:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"cuda:0 and cpu! ({name})"
        )


def _with_cuda_graphs(compile_):
    """Return a `torch.compile` whose reduce-overhead mode spoils each output at the next call."""

    def compiled(model, *, mode=None, **options):
        if mode != "reduce-overhead":
            return compile_(model, mode=mode, **options)
        last = []

        def overwrite(layer, inputs, output):
            while last:
                last.pop().fill_(torch.nan)
            last.append(output.data)

        model.register_forward_hook(overwrite)
        return model

    return compiled


def _replace_the_driver(patch, gpu):
    def nothing(*_, **__):
        return None

    for name, stand_in in {
        **dict.fromkeys(["init", "_lazy_init", "set_device", "set_rng_state_all"], nothing),
        "synchronize": gpu.synchronize,
        "memory_allocated": lambda *_: gpu.allocated,
        "memory_reserved": lambda *_: gpu.allocated,
        "max_memory_allocated": lambda *_: gpu.peak,
        "reset_peak_memory_stats": lambda *_: setattr(gpu, "peak", gpu.allocated),
        "is_initialized": lambda: True,
        "empty_cache": lambda: gpu.counts.update(["empty_cache"]),
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda *_: NAME,
        "get_device_capability": lambda *_: (9, 0),
        "get_device_properties": lambda *_: SimpleNamespace(total_memory=gpu.memory),
        "get_arch_list": lambda: ["sm_90"],
        "get_rng_state_all": list,
        "is_current_stream_capturing": lambda: False,
        "default_generators": (_CpuGenerator(),),
    }.items():
        patch.setattr(torch.cuda, name, stand_in)
    patch.setattr(torch.accelerator, "current_accelerator", nothing)  # Adam asks for its stream
    patch.setattr(torch, "compile", _with_cuda_graphs(torch.compile))
    patch.setattr(torch, "Generator", _Generator)
    patch.setattr(torch.nn.RNNBase, "flatten_parameters", nothing)  # into cuDNN's layout

    autocast, run_backward = torch.autocast.__init__, torch.autograd._engine_run_backward

    def autocast_on_cpu(self, device_type, *args, **kwargs):
        autocast(self, "cpu", *args, **kwargs)

    def checked_backward(outputs, gradients, *args, **kwargs):
        is_on_gpu = _is_on_gpu(outputs[0])
        if any(each is not None and _is_on_gpu(each) != is_on_gpu for each in gradients):
            raise RuntimeError("invalid gradient at index 0 - it is on another device")
        with gpu.setting("backward_is_on_gpu", is_on_gpu):
            return run_backward(outputs, gradients, *args, **kwargs)

    group = torch._C._group_tensors_by_device_and_dtype

    def group_by_seen_device(*args):
        groups = group(*args).items()
        return {(own[0][0][0].device, dtype): own for (_, dtype), own in groups}

    patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", group_by_seen_device)
    patch.setattr(torch.autocast, "__init__", autocast_on_cpu)
    patch.setattr(torch.autograd, "_engine_run_backward", checked_backward)


@contextmanager
def simulated_gpu():
    """Give this thread one GPU, and yield its `SimulatedGpu`."""
    import torch._dynamo  # noqa: F401 (on import it lists what torch.cuda really has)

    gpu = SimulatedGpu()
    with pytest.MonkeyPatch.context() as patch:
        _replace_the_driver(patch, gpu)
        with _PythonRules(gpu), _KernelRules(gpu):
            yield gpu
