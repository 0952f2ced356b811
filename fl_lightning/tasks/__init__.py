"""What a job is to learn: one file for each task, with its loss and its metrics."""
