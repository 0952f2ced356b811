"""The `flower-simulation` command, with the flags that Flower's had."""

import logging
import os
from pathlib import Path
from typing import Annotated

import typer

from fl_lightning.cli.exits import run_command
from fl_lightning.errors import InputError
from fl_lightning.flower.simulation.backend import BackendConfig

command = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@command.command()
def simulate(
    num_supernodes: Annotated[
        int, typer.Option(min=1, max=1_000_000, metavar="N", help="How many nodes to simulate.")
    ],
    app: Annotated[
        Path, typer.Option(metavar="PATH", help="The folder with the app's pyproject.toml.")
    ] = Path(),
    run_config: Annotated[
        list[str] | None,
        typer.Option(help="Overrides of [tool.flwr.app.config]: 'a=1 b=\"x\"', or a TOML file."),
    ] = None,
    backend: Annotated[str, typer.Option(help="Only ray.")] = "ray",
    backend_config: Annotated[
        str,
        typer.Option(
            metavar="JSON",
            help='As in {"client_resources": {"num_cpus": 1, "num_gpus": 0.25}, "init_args": {}}.',
        ),
    ] = "",
    enable_tf_gpu_growth: Annotated[
        bool, typer.Option("--enable-tf-gpu-growth", help="Let TensorFlow share a GPU.")
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show Flower's debug log.")] = False,
    flwr_dir: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Sets FLWR_HOME for the app.")
    ] = None,
    run_id: Annotated[int, typer.Option(min=1, metavar="N", help="The app's run id.")] = 1,
) -> None:
    """Run a Flower app on Ray actors that each keep their nodes."""
    if backend != "ray":
        raise InputError(f"--backend {backend}: the only backend is ray")
    resources = BackendConfig.parse(backend_config)
    if enable_tf_gpu_growth:
        os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    if flwr_dir:
        os.environ["FLWR_HOME"] = str(flwr_dir.absolute())

    from fl_lightning.flower.simulation.project import Project
    from fl_lightning.flower.simulation.runner import run_app, run_ours
    from fl_lightning.wire.flower_private import update_console_handler

    if verbose:
        update_console_handler(level=logging.DEBUG, timestamps=True, colored=True)
    project = Project.read(app, run_config or [])
    if project.is_ours:
        run_ours(project, num_supernodes, resources)
    else:
        run_app(project, num_supernodes, resources, run_id)


def main() -> None:
    run_command(command, "flower-simulation")
