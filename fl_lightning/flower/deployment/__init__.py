"""A job under Flower's own runtimes: its simulation, or a SuperLink with SuperNodes."""
