"""Compiled loops over raw memory. They take addresses and tables, never a schema."""
