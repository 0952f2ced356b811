"""Who may import whom."""

import ast
import subprocess
import sys

import pytest

from tests.jobs import REPOSITORY, SMALL

GROUND = ["errors", "machine", "seeding", "settings", "data", "models", "wire"]


def imports_of(path):
    for file in path.rglob("*.py") if path.is_dir() else [path.with_suffix(".py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                assert node.level == 0
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "package", ["strategies", "clients", *(f"fl_lightning/{n}" for n in GROUND)]
)
def test_the_two_halves_and_their_ground_import_nothing_above_them(package):
    allowed = tuple(f"fl_lightning.{name}" for name in GROUND)
    ours = ("fl_lightning", "strategies", "clients")
    imported = imports_of(REPOSITORY / package)
    assert [
        name for name in imported if name.startswith(ours) and not name.startswith(allowed)
    ] == []


def loaded_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_help_and_config_errors_load_nothing_heavy():
    loaded = loaded_after(
        "from fl_lightning.cli.main import main\n"
        "for sys.argv[1:] in (['--help'], ['list'], ['run', 'train.rounds=0'],\n"
        "                     ['sweep', 'digits', '--dry-run']):\n"
        "    try: main()\n"
        "    except SystemExit: pass"
    )
    assert "fl_lightning.cli.listing" in loaded
    assert {"torch", "numpy", "ray", "flwr", "lightning"}.isdisjoint(loaded)


def test_the_local_engine_works_without_ray():
    loaded = loaded_after(f"import fl_lightning; fl_lightning.run('digits', {SMALL})")
    assert "lightning" in loaded
    assert "ray" not in loaded


def test_a_users_strategies_and_clients_and_ours_leave_each_other_alone(tmp_path):
    (tmp_path / "strategies.py").write_text("NAME = 'theirs'")
    (tmp_path / "clients").mkdir()
    (tmp_path / "clients/base.py").write_text("NAME = 'theirs'")
    loaded_after(
        f"import clients.base, fl_lightning; fl_lightning.run('digits', {SMALL})\n"
        "import strategies; assert strategies.NAME == clients.base.NAME"
    )


def test_compressing_an_app_loads_neither_ray_nor_lightning():
    loaded = loaded_after(
        "from fl_lightning import CompressedStrategy, CompressionMod\n"
        "from flwr.serverapp.strategy import FedAvg\n"
        "CompressionMod(), CompressedStrategy(FedAvg(), 'topk')"
    )
    assert "fl_lightning.flower.compression.channel" in loaded
    assert {"ray", "lightning", "pytorch_lightning", "strategies", "clients"}.isdisjoint(loaded)
