"""The neighbour search: edges between the atoms within a cutoff, including periodic images."""
