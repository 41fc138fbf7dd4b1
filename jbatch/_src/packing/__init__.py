"""Bin packing algorithms. They take sizes and capacities, and import only numpy."""
