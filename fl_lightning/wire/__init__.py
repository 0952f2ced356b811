"""Tensors to bytes and back: all that a strategy and a client share."""
