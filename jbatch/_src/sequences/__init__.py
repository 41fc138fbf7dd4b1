"""Datasets of sequences: the store, the batch types, the loaders and `pad_sequences`."""
