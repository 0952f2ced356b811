"""Any Flower app on our pinned Ray actors. Nothing here imports torch."""
