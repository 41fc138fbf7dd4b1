"""Atomic structures: ASE input and neighbour lists."""
