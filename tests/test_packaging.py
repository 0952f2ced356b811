import os
import subprocess
import sys
import tomllib
import zipfile

import pytest

import fl_lightning
from tests.jobs import REPOSITORY, SMALL, words


@pytest.mark.slow
def test_the_wheel_runs_a_shipped_config_from_another_folder(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=REPOSITORY, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        shipped = {name for name in wheel.namelist() if name.endswith(".toml")}
        tops = {name.split("/")[0] for name in wheel.namelist()}
    assert tops == {"fl_lightning", f"fl_lightning-{fl_lightning.__version__}.dist-info"}
    configs = [path.relative_to(REPOSITORY) for path in REPOSITORY.glob("configs/**/*.toml")]
    assert shipped == {f"fl_lightning/{path.as_posix()}" for path in configs}

    script = "import fl_lightning.cli.main as cli; print(cli.__file__); cli.main()"
    output = subprocess.check_output(
        [sys.executable, "-c", script, "run", "digits", *words(SMALL)],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        text=True,
    )
    assert output.startswith(str(tmp_path / "site"))
    assert "round 3/3" in output


def test_the_version_that_flower_reads_is_the_packages():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert project["version"] == fl_lightning.__version__


def test_the_small_install_has_the_projects_own_versions():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    whole = {line.replace("[simulation]", "") for line in project["dependencies"]}
    assert set((REPOSITORY / "requirements-mod.txt").read_text().splitlines()[1:]) < whole
