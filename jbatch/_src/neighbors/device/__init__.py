"""Neighbour sampling in one compiled JAX function, on the devices that run the step."""
