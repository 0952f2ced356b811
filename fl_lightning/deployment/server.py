"""The ServerApp's work."""

from flwr.app import Context
from flwr.serverapp import Grid

from fl_lightning.cli.progress import Lines, print_result
from fl_lightning.deployment.run_config import read_job, vacant_folder
from fl_lightning.runs.runner import train


def serve(grid: Grid, context: Context) -> None:
    config = read_job(context.run_config)
    folder = vacant_folder(context.run_config, config)
    folder.path = folder.path.absolute()  # whoever reads the log is in another directory
    print_result(train(config, folder, Lines(runtime="Flower's runtime"), grid))
