"""Compression for an existing Flower app. Nothing here imports Ray or Lightning."""
