"""The protocol between a server and its clients. Nothing here imports torch or Flower."""
