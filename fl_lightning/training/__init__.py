"""Training one run: the round loop, its checkpoints, and restoring and evaluating it."""
