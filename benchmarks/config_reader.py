"""Time the reading of the worst configs and sweeps that fit the size limit.

python benchmarks/config_reader.py. Exits with 1 if any takes over a second.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from fl_lightning.errors import InputError
from fl_lightning.settings.files import MAX_CONFIG_BYTES
from fl_lightning.settings.reader import parse_overrides, read_config
from fl_lightning.sweeps.file import read_sweep
from fl_lightning.sweeps.plan import plan

SWEEP = 'base = "digits"\n'


def filled(start: str, unit: str, end: str = "") -> str:
    """Repeat `unit` up to the size limit, with a new number each time in place of its @."""
    room = MAX_CONFIG_BYTES - len(start + end)
    count = room // len(unit.replace("@", "00000").encode())
    return start + "".join(unit.replace("@", f"{n:05x}") for n in range(count)) + end


CASES = {
    "unterminated quotes": filled("a = ", '"\\'),
    "unterminated long strings": filled("a = ", '\\"""'),
    "dotted key": filled("a", ".a", " = 1"),
    "quoted dotted key": filled("a", '."a"', " = 1"),
    "many deep keys": filled(f"[{'a.' * 15}a]\n", f"@{'.a' * 15}=1\n"),
    "many deep tables": filled("", f"[@{'.a' * 15}]\n"),
    "deep arrays": filled("seed = ", "["),
    "deep inline tables": filled("seed = ", "{a="),
    "many keys": filled("", "@=1\n"),
    "many tables": filled("", "[@]\n"),
    "many presets": filled("[presets.fedbif]\n", "@=1\n"),
    "long key": filled("", "a", " = 1"),
    "long table with many keys": filled(f"[{'a' * 500_000}]\n", "@=1\n"),
    "long hex integer": filled("seed = 0x", "f"),
    "long list": filled("model.widths = [", "1,", "]"),
    "list of lists": filled("seed = [", "[],", "]"),
    "list of tables": filled("seed = [", "{a=1},", "]"),
    "list of .5": filled("seed = [", ".5,", "]"),
    "list of strings": filled("seed = [", "'',", "]"),
    "list of dates": filled("seed = [", "2000-01-01,", "]"),
    "long path": filled('data.root = "', "a/", '"'),
    "long module": filled('model.name = "', "a.", 'a:b"'),
    "all that the limits allow": "".join(f"[{n}{'.a' * 14}]\n" for n in range(1900))
    + f"a = [{'True,' * 149_000}]\n",
    "comments": filled("seed = 1\n", "#\n"),
    "blank lines": filled("seed = 1\n", "\n"),
    "no-break spaces": filled("seed = 1\n", "\xa0 "),
    "sweep: long base": filled('base = "', "a/", '"'),
    "sweep: many grid keys": filled(SWEEP + "[grid]\n", "@=[1]\n"),
    "sweep: long grid": filled(SWEEP + "grid.seed = [", "1,", "]"),
    "sweep: longest grid": f"{SWEEP}grid.seed = [{'1,' * 100_000}]",
    "sweep: many axes": filled(SWEEP + "[cases]\n", "@={a={},b={}}\n"),
    "sweep: many cases": filled(SWEEP + "[cases.x]\n", "@={a=1}\n"),
    "sweep: many bases": filled(SWEEP + "[cases.x]\n", "@={a=1,base='digits'}\n"),
}


def timed(name: str, read: Callable[..., object], source: object) -> float:
    began, result = time.perf_counter(), "read"
    try:
        read(source)
    except InputError as error:
        result = f"refused: ...{str(error)[-60:]}"
    print(f"{(seconds := time.perf_counter() - began):5.2f} s  {name}: {result}")
    return seconds


def read_file(path: Path) -> object:
    return plan(read_sweep(path), {}) if path.stem == "sweep" else read_config(path)


def read_override(word: str) -> object:
    return read_config("digits", parse_overrides([word]))


def main() -> int:
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for name, text in CASES.items():
            path = Path(folder, "sweep.toml" if name.startswith("sweep") else "job.toml")
            path.write_bytes(text.encode())
            seconds.append(timed(name, read_file, path))
            if text.count("\n") == 0:
                seconds.append(timed(f"{name}, as an override", read_override, text))
    print(f"slowest: {max(seconds):.2f} s")
    return int(max(seconds) > 1)


if __name__ == "__main__":
    sys.exit(main())
