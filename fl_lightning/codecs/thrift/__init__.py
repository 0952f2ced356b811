"""Thrift's codec, with its rotations, its trellis code and their compiled kernels."""
