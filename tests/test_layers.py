"""Who may import whom."""

import ast
import graphlib
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.jobs import REPOSITORY, SMALL

LAYERS = [
    ["errors", "locations", "offline", "seeding", "units"],
    ["machine", "plugins"],
    ["settings"],
    ["codecs", "tasks"],
    ["link", "data"],
    ["privacy"],
    ["models"],
    ["wire"],
    ["strategies", "clients"],
    ["engines", "runs"],
    ["training"],
    ["flower", "sweeps"],
    ["reports", "api", "app"],
    ["cli"],
]
EXCEPTIONS = {
    # Imported only once a user names a codec, to check its base class.
    "settings": ("fl_lightning.codecs.base",),
}


def imports_of(path):
    for file in path.rglob("*.py") if path.is_dir() else [path.with_suffix(".py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                assert node.level == 0
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", [name for layer in LAYERS for name in layer])
def test_no_package_imports_one_beside_or_above_it(package):
    level = next(number for number, layer in enumerate(LAYERS) if package in layer)
    below = [package, *(name for layer in LAYERS[:level] for name in layer)]
    allowed = (*(f"fl_lightning.{name}." for name in below), *EXCEPTIONS.get(package, ()))
    is_half = package in ("strategies", "clients")
    imported = imports_of(REPOSITORY / ("" if is_half else "fl_lightning") / package)
    ours = [name for name in imported if name.startswith("fl_lightning.")]
    assert [name for name in ours if not name.startswith(allowed)] == []


def test_no_modules_import_each_other_in_a_circle():
    files = {
        ".".join(file.relative_to(REPOSITORY).with_suffix("").parts): file
        for file in REPOSITORY.glob("fl_lightning/*/**/*.py")
    }
    graph = {
        module: {each for name in imports_of(file) for each in (name, name.rpartition(".")[0])}
        for module, file in files.items()
    }
    assert "fl_lightning.link.coder" in graph["fl_lightning.link.server"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_link_needs_neither_torch_nor_flower():
    loaded = loaded_after("import fl_lightning.link.client")
    assert {"torch", "flwr", "ray"}.isdisjoint(loaded)


def test_each_private_api_is_used_in_one_file():
    public = ("flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.server.", "flwr.common.")
    users = {"flwr": set(), "ray": set(), "unittest": set()}
    for folder in ("fl_lightning", "strategies", "clients"):
        for file in (REPOSITORY / folder).rglob("*.py"):
            for name in imports_of(file):
                is_exported = name.startswith(public) and name.count(".") <= 2 + ("server" in name)
                is_private = {"flwr": not is_exported, "ray": "._" in name, "unittest": True}
                if is_private.get(library := name.partition(".")[0]):
                    users[library].add(file.name)
    assert users == {"flwr": {"flower_private.py"}, "ray": {"ray_private.py"}, "unittest": set()}


def test_the_commands_print_in_one_place_which_makes_text_harmless():
    files = [
        file
        for name in ("cli", "reports", "sweeps", "training")
        for file in REPOSITORY.glob(f"fl_lightning/{name}/*.py")
    ]
    calls = [
        file.name
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Name) and node.id == "print"
    ]
    assert calls == ["progress.py"]


def loaded_after(code):
    script = f"import sys\nsys.path.append({str(REPOSITORY)!r})\n{code}\nprint(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_help_and_config_errors_load_nothing_heavy():
    loaded = loaded_after(
        "from fl_lightning.cli.main import main\n"
        "for sys.argv[1:] in (['--help'], ['list'], ['run', 'train.rounds=0'],\n"
        "                     ['sweep', 'digits', '--dry-run']):\n"
        "    try: main()\n"
        "    except SystemExit: pass"
    )
    assert "fl_lightning.cli.main" in loaded
    assert {"torch", "numpy", "ray", "flwr", "lightning"}.isdisjoint(loaded)


def test_a_server_whose_clients_are_elsewhere_starts_without_lightning():
    loaded = loaded_after("import fl_lightning.training.runner, fl_lightning.strategies.heterosfl")
    assert "torch" in loaded
    assert {"lightning", "torchmetrics"}.isdisjoint(loaded)


@pytest.mark.slow
def test_the_local_engine_works_without_ray():
    loaded = loaded_after(f"import fl_lightning; fl_lightning.run('digits', {SMALL})")
    assert "lightning" in loaded
    assert "ray" not in loaded


@pytest.mark.slow
def test_a_users_strategies_and_clients_and_ours_leave_each_other_alone(tmp_path):
    (tmp_path / "strategies.py").write_text("NAME = 'theirs'")
    (tmp_path / "clients").mkdir()
    (tmp_path / "clients/base.py").write_text("NAME = 'theirs'")
    loaded_after(
        f"import clients.base, fl_lightning; fl_lightning.run('digits', {SMALL})\n"
        "import strategies; assert strategies.NAME == clients.base.NAME"
    )


def small_install():
    """Return the packages that requirements-mod.txt brings."""
    lines = (REPOSITORY / "requirements-mod.txt").read_text().splitlines()
    wanted, found = [Requirement(line) for line in lines if not line.startswith("#")], set()
    while wanted:
        requirement = wanted.pop()
        for extra in ["", *requirement.extras]:
            if (key := (canonicalize_name(requirement.name), extra)) not in found:
                found.add(key)
                needs = map(Requirement, metadata.requires(requirement.name) or [])
                wanted += [r for r in needs if not r.marker or r.marker.evaluate({"extra": extra})]
    return {name for name, _ in found} | {"fl-lightning"}


@pytest.mark.parametrize("more", [set(), {"numba", "llvmlite"}], ids=["alone", "with numba"])
@pytest.mark.slow
def test_compressing_an_app_needs_only_the_small_install(more):
    small = small_install() | more
    absent = [
        module
        for module, packages in metadata.packages_distributions().items()
        if small.isdisjoint(map(canonicalize_name, packages)) and module != "tests"
    ]
    assert {"torch", "ray", "lightning", "scipy"} < set(absent)
    loaded_after(
        f"sys.modules.update(dict.fromkeys({absent}))\n"
        "from fl_lightning.settings.pipeline import CODECS\n"
        "from tests.flower.compression.apps import Walk\n"
        "for codec in list(CODECS)[1:]:\n"
        "    assert Walk.of(w=(40, 40)).run(codec=codec, rounds=3).traffic.saving > 1\n"
        "assert Walk.of(w=(300, 300)).run(rounds=3).missed() < 0.4"
    )
