"""Frozen, validated settings and the method table. Nothing here imports torch."""
