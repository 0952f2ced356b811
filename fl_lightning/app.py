"""This project as a Flower app. Any `pyproject.toml` may name these two as its components."""

from flwr.serverapp import ServerApp

from fl_lightning.engines.node import client_app
from fl_lightning.flower.deployment.node import node_for
from fl_lightning.flower.deployment.server import serve

server = ServerApp()
server.main()(serve)

client = client_app(node_for, is_private=True)
