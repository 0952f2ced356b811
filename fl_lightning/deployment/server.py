"""The ServerApp's work."""

from flwr.app import Context
from flwr.serverapp import Grid

from fl_lightning.cli.progress import Lines, print_result
from fl_lightning.deployment.run_config import read_job, vacant_folder
from fl_lightning.runs.runner import train
from fl_lightning.settings.no_effect import ON_FLOWERS_RUNTIME, warn_of_no_effect


def serve(grid: Grid, context: Context) -> None:
    config = read_job(context.run_config, is_new=True)
    warn_of_no_effect([config], ON_FLOWERS_RUNTIME)
    folder = vacant_folder(context.run_config, config)
    folder.path = folder.path.absolute()  # whoever reads the log is in another directory
    print_result(train(config, folder, Lines(runtime="Flower's runtime"), grid))
