"""Flower Grids that run the clients: on Ray actors, or in this process."""
