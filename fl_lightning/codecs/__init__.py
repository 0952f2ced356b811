"""Changes to a model as bytes, and back. Only `torch_backend` imports torch."""
