"""All that meets other Flower programs: compression, deployment and simulation."""
