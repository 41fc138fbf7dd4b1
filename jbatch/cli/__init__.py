"""The `jbatch` command."""
