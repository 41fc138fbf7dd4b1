"""Readers of PyG's and OGB's graphs and datasets."""
