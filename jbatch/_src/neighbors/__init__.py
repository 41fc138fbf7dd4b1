"""Neighbour sampling in one large graph."""
