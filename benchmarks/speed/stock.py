"""Flower's own simulation: of a usual app for FedAvg, and of our two apps for another method."""

import os
from dataclasses import replace

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation
from plain import CLIENTS, DEVICE, JOB, WORKERS

RUN_CONFIG = {"config": os.environ["BENCHMARK_JOB"]}


def our_apps() -> tuple[ServerApp, ClientApp]:
    """`run_simulation` takes no run config, so these two hand it on."""
    server, client = ServerApp(), ClientApp()

    @server.main()
    def serve(grid: Grid, context: Context) -> None:
        from fl_lightning import app

        app.server(grid, replace(context, run_config=RUN_CONFIG))

    @client.query()
    @client.train()
    def answer(message: Message, context: Context) -> Message:
        from fl_lightning import app

        return app.client(message, replace(context, run_config=RUN_CONFIG))

    return server, client


if __name__ == "__main__":
    if JOB["method"]["name"] == "fedavg":
        from usual_app import client, server
    else:
        server, client = our_apps()
    gpus = int(DEVICE == "cuda")
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": gpus / WORKERS},
        "init_args": {
            "address": "local",
            "num_cpus": WORKERS,
            "num_gpus": gpus,
            "resources": {"TPU": 0},
            "_temp_dir": os.environ["TMPDIR"],
        },
    }
    run_simulation(server, client, CLIENTS, backend_config=backend)
