"""The ServerApp's work."""

from functools import partial

from flwr.app import Context
from flwr.serverapp import Grid

from fl_lightning.flower.deployment.engine import FlowerEngine
from fl_lightning.flower.deployment.run_config import read_job, vacant_folder
from fl_lightning.settings.no_effect import ON_FLOWERS_RUNTIME, warn_of_no_effect
from fl_lightning.training.progress import Lines, print_result
from fl_lightning.training.runner import train


def serve(grid: Grid, context: Context) -> None:
    config = read_job(context.run_config, is_new=True)
    warn_of_no_effect([config], ON_FLOWERS_RUNTIME)
    folder = vacant_folder(context.run_config, config)
    folder.path = folder.path.absolute()  # whoever reads the log is in another directory
    observer, opener = Lines(runtime="Flower's runtime"), partial(FlowerEngine, grid=grid)
    print_result(train(config, folder, observer, opener=opener, is_deployed=True))
