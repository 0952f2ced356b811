"""The round loop, the byte meter and the run folder."""
