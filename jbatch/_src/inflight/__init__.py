"""In-flight batching of atomic structures, for relaxation and dynamics."""
