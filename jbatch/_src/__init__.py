"""The private implementation. Import public names from `jbatch` and `jbatch.extend`."""
