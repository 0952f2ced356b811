"""The format of a run folder: its files, and how they are read and written."""
