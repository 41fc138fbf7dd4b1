"""Validates examples of any input format and converts them to columns.

The input is a list of *elements*. An element is usually one example, but may hold several, as a
batched `GraphsTuple` does. In *concatenated* input, a single element holds the entire dataset.
"""
