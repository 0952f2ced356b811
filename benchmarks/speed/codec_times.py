"""Encode and decode ResNet-18's parameters with each codec in turn. Prints the seconds as JSON."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from fl_lightning.codecs.backend import TorchBackend
from fl_lightning.codecs.base import ArrayCodec
from fl_lightning.codecs.qsgd import QSGD
from fl_lightning.codecs.quantizers import FixedWidth
from fl_lightning.codecs.signs import Signs
from fl_lightning.codecs.topk import TopK
from fl_lightning.machine import keep_freed_memory
from fl_lightning.models.architectures import resnet
from fl_lightning.tasks.spec import TaskSpec


def main(device: torch.device, repeats: int = 7) -> None:
    torch.set_num_threads(1)
    keep_freed_memory()
    model = resnet(TaskSpec(32, 32, tuple("0123456789"), (0.5,) * 3, (0.5,) * 3), (2, 2, 2, 2))
    tensors = [torch.randn(p.shape, device=device) for p in model.parameters()]
    copies, generator = [tensor.clone() for tensor in tensors], torch.Generator(device)

    def copy() -> None:
        for target, tensor in zip(copies, tensors, strict=True):
            target.copy_(tensor)

    def there_and_back(codec: ArrayCodec) -> None:
        for tensor in tensors:
            codec.decode(codec.encode(tensor, generator), tensor.shape, TorchBackend(device))

    codecs = {f"{bits}-bit quantizer": FixedWidth(bits) for bits in (1, 3, 4, 8)}
    codecs |= {"signs": Signs(), "QSGD, 4 bits": QSGD(4, 512), "top 5%": TopK(0.05)}
    cases: dict[str, Callable[[], None]] = {"plain copy": copy}
    cases |= {name: partial(there_and_back, codec) for name, codec in codecs.items()}
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(repeats):
        for name, case in cases.items():
            began = time.perf_counter()
            case()
            if device.type == "cuda":
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - began)
    print(json.dumps({"bytes": sum(tensor.nbytes for tensor in tensors), "seconds": seconds}))


if __name__ == "__main__":
    main(torch.device(sys.argv[1]))
