"""Loading, calling and fingerprinting the code that users bring. Nothing here imports torch."""
