"""This project as a Flower app. Any `pyproject.toml` may name these two as its components."""

from flwr.serverapp import ServerApp

from fl_lightning.deployment.node import node_for
from fl_lightning.deployment.server import serve
from fl_lightning.engines.node import client_app

server = ServerApp()
server.main()(serve)

client = client_app(node_for)
