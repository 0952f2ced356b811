"""Record what small jobs send and learn: python -m tests.release.record OUT.json

It uses only the public API, so that it runs on any release that is first on the import path.
"""

import hashlib
import json
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.clientapp import ClientApp
from torch import nn

import fl_lightning

STORED = Path(__file__).parents[1] / "stored"
CODEC = "tests.stored.parts:Dithered"
UPDATES = ("signsgd", "fedpaq", "feddq", "dadaquant", "topk", "qsgd")
SPLIT = ("sfl", "sample-reduce", "split-topk", "idbl", "hetbl", "heterosfl")
BASE = {
    "data": {"clients": 4, "train_size": 100, "test_size": 40, "partition": "dirichlet"},
    "model": {"widths": [16, 4]},
    "train": {"rounds": 5, "clients_per_round": 3, "momentum": 0.5},
    "network": {"dropout": 0.15},
    "engine": {"name": "local", "device": "cpu"},
}


class Centred(nn.Module):
    """Has a float buffer that is not BatchNorm's, a tied weight, and weights that never move."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(64))
        self.first, self.second, self.unused = (nn.Linear(64, 64) for _ in range(3))
        self.second.weight, self.head = self.first.weight, nn.Linear(64, 10)

    def forward(self, images):
        x = images.flatten(1)
        if self.training:
            self.centre.lerp_(x.mean(0), 0.1)
        return self.head(self.second(self.first(x - self.centre).tanh()))


def pretrained():
    torch.manual_seed(0)
    return Centred()


def _job(method, model="cnn", **settings):
    own = {f"method.{key}": value for key, value in settings.items()}
    return {"method.name": method, "model.name": model, **own}


# Thrift has since changed what it sends to a client that was away, or that holds nothing.
PRESENT = {"train.clients_per_round": 4, "network.dropout": 0}
CODED_ANEW = "format-1/thrift-sampled"
JOBS = {
    **{name: _job(name) for name in ("fedavg", *UPDATES, "fedbif", *SPLIT)},
    **{f"{name}, options": _job(name, error_feedback=True, entropy=True) for name in UPDATES},
    **{f"{name}, own model": _job(name, Centred) for name in ("fedavg", "signsgd")},
    "topk, own model": _job("topk", Centred, entropy=True),
    "fedavg, pretrained": _job("fedavg", pretrained),
    "thrift": _job("thrift") | PRESENT,
    "thrift, own model": _job("thrift", Centred) | PRESENT,
    "thrift, 8 bits": _job("thrift", bits=8, lanes=2, entropy=False) | PRESENT,
    "fedpaq, 1 bit": _job("fedpaq", bits=1, error_feedback=True),
    "fedpaq, 11 bits": _job("fedpaq", bits=11, entropy=True),
    "qsgd, one norm": _job("qsgd", bits=2, bucket="tensor", error_feedback=True),
    "topk, mask": _job("topk", fraction=0.5),
    "fedbif, entropy": _job("fedbif", entropy=True, quantize="all", active_bits=2),
    "fedbif, float8": _job("fedbif", bits=3, virtual_dtype="float8"),
    "fedbif, redraw": _job("fedbif", virtual="redraw"),
    "heterosfl, 6 bits": _job("heterosfl", activation_bits=6, entropy=True),
    "split-topk, 12 bits": _job("split-topk", activation_bits=12),
    "own codec": _job(CODEC),
    "own codec, feedback": _job(CODEC, bits=1, error_feedback=True),
}


def machine():
    """Name all that decides how floats are rounded."""
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    cpu = sorted({line for line in cpuinfo if line.startswith(("model", "flags"))})
    facts = [platform.machine(), cpu, torch.__version__, np.__version__]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _recorded(train):
    payloads, answer = hashlib.sha256(), ClientApp.__call__

    def recording(app, message, context):
        reply = answer(app, message, context)
        for each in (message, reply):
            parts = each.content["payload"].items()
            payloads.update(repr(sorted((n.split("/")[0], a.data) for n, a in parts)).encode())
        return reply

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ClientApp, "__call__", recording)
        result = train()
    rows = [{**row, "wall_seconds": None} for row in result.metrics]
    models = b"".join(path.read_bytes() for path in sorted(result.folder.glob("*.safetensors")))
    return {
        "payloads": payloads.hexdigest()[:16],
        "metrics": hashlib.sha256(repr(rows).encode()).hexdigest()[:16],
        "models": hashlib.sha256(models).hexdigest()[:16],
        **{key: result.summary[key] for key in ("uplink_bytes", "downlink_bytes", "saving")},
    }


def record(name):
    """Train one of `JOBS`, or extend a stored run by three rounds."""
    with tempfile.TemporaryDirectory() as folder:
        if name in JOBS:
            return _recorded(lambda: fl_lightning.run("digits", BASE | JOBS[name], out=folder))
        run = shutil.copytree(STORED / name, Path(folder, "run"))
        rounds = json.loads((run / "summary.json").read_text())["rounds"] + 3
        return _recorded(lambda: fl_lightning.resume(run, {"train.rounds": rounds}))


NAMES = [*JOBS, *sorted(f"format-1/{path.name}" for path in STORED.glob("format-1/*"))]
NAMES.remove(CODED_ANEW)

if __name__ == "__main__":
    results = {name: record(name) for name in NAMES}
    document = {"version": fl_lightning.__version__, "machine": machine(), "results": results}
    Path(sys.argv[1]).write_text(json.dumps(document, indent=1) + "\n")
