"""The built-in architectures, and a uniform view of any model's tensors."""
