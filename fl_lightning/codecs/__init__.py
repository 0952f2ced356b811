"""Changes to a model as bytes, and back. Torch is loaded only for a caller that has tensors."""
