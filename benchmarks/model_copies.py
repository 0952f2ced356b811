"""Peak memory in copies of the model: python -m benchmarks.model_copies CONFIG [KEY=VALUE…].

One process trains all rounds but the last, and resumes for that. What the libraries take once
imported is not counted. Linux only.
"""

import argparse
import importlib
import resource
import tempfile
from pathlib import Path

import psutil

import fl_lightning
from fl_lightning.settings.reader import parse_overrides, read_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    job = parse_overrides(arguments.overrides) | {"engine.name": "local"}
    rounds = read_config(arguments.config, job).train.rounds
    for module in ("fl_lightning.training.runner", "transformers.modeling_utils"):
        importlib.import_module(module)
    libraries = psutil.Process().memory_info().rss
    with tempfile.TemporaryDirectory() as temporary:
        out = Path(temporary, "run")
        fl_lightning.run(arguments.config, job | {"train.rounds": rounds - 1}, out=out)
        fl_lightning.resume(out, {"train.rounds": rounds})
        model = (out / "model.safetensors").stat().st_size
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"Peak memory {peak / 1e9:.2f} GB: the libraries' {libraries / 1e9:.2f} GB, and "
        f"{(peak - libraries) / model:.1f} copies of a model of {model / 1e6:.0f} MB"
    )


if __name__ == "__main__":
    main()
