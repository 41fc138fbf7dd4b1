"""Datasets of graphs: the store, `Batch`, `collate`, the loader and the stream."""
