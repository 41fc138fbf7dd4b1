"""Schemas, axes, paths, dtypes, argument validation, ragged arrays and worker pools."""
