"""Make the mod's small install in a new venv, and measure it: python benchmarks/small_install.py.

It downloads the packages, and runs on Linux.
"""

import subprocess
import tempfile
import venv
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
APP = """
import logging, resource, runpy, sys
Walk = runpy.run_path(sys.argv[1])["Walk"]
logging.disable()
Walk.of(w=(200, 500)).run(3)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        python = Path(folder, "bin/python")
        install = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run([*install, "-r", REPOSITORY / "requirements-mod.txt"], check=True)
        subprocess.run([*install, "--no-deps", REPOSITORY], check=True)
        size = sum(file.lstat().st_size for file in Path(folder).rglob("*"))
        app = REPOSITORY / "tests/flower/compression/apps.py"
        memory = int(subprocess.check_output([python, "-c", APP, app], cwd=folder))
    print(f"On disk, with Flower and pip: {size / 1e6:.0f} MB")
    print(f"Peak memory of a server and four nodes, at 100,000 parameters: {memory / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
