"""Reads fields with a value per pair of nodes, which are stored as one row per pair."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from jbatch._src.core.paths import Path
from jbatch._src.core.validation import INT32_MAX
from jbatch._src.ingest.axis_collector import AxisCollector
from jbatch._src.ingest.concatenation import concatenate_leaf, to_arrays
from jbatch._src.ingest.leaves import ABSENT, ConcatenatedRows, Leaf, LeafCollector
from jbatch._src.ingest.values import ensure_owned, fill_masked, read_array


def to_pair_leaf(collector: AxisCollector, leaf: Leaf, paths: Iterable[Path]) -> Leaf | None:
    """Returns a copy of `leaf` with both axes set, if one of `paths` is declared to have two."""
    collector.inherit_field_specs(leaf.values[:1])
    for path in paths:
        axes = collector.options.get_pair_axes(path)
        if axes is not None:
            return replace(leaf, axis=axes[0], second_axis=axes[1])
    return None


def concatenate_pairs(collector: AxisCollector, leaf: Leaf) -> ConcatenatedRows:
    """Concatenates the values of `leaf`, flattening each from `[n, m, ...]` to `[n * m, ...]`."""
    assert leaf.second_axis is not None
    example_sizes = collector.rows_per_example or collector.rows_per_element
    shapes = np.array([example_sizes[leaf.axis], example_sizes[leaf.second_axis]], np.int64).T
    max_pair_count = shapes.prod(axis=1).max(initial=0)
    if max_pair_count > INT32_MAX:
        raise ValueError(
            f"{leaf.name} would have {max_pair_count} pairs in one graph. The maximum is "
            f"{INT32_MAX}."
        )
    if collector.is_concatenated:
        return _read_dataset_pairs(collector, leaf, shapes)
    if collector.rows_per_example:
        raise ValueError(
            f"A GraphsTuple of several graphs cannot hold the pair field {leaf.name}. Pass each "
            "graph separately."
        )
    first_value = leaf.values[0]
    if type(first_value) is ConcatenatedRows:
        if first_value.is_pairwise:
            return first_value
        leaf = replace(leaf, values=first_value.split_rows())
    return _flatten_pairs(collector, leaf, shapes)


def _flatten_pairs(collector: LeafCollector, leaf: Leaf, shapes: np.ndarray) -> ConcatenatedRows:
    """Flattens and concatenates one array per graph. `shapes`, `int64[G, 2]`, has each `(n, m)`."""
    arrays = to_arrays(collector, leaf)
    for index, (array, (height, width)) in enumerate(zip(arrays, shapes.tolist(), strict=True)):
        if array is None or (array.shape == (0,) and not height * width):
            continue
        if array.shape[:2] != (height, width):
            raise ValueError(
                f"{collector.format_example_id(index)} has {leaf.name} of shape {array.shape}, but "
                f"a value for each pair of its nodes needs a shape that starts with "
                f"{(height, width)}."
            )
        arrays[index] = array.reshape(height * width, *array.shape[2:])
    return concatenate_leaf(collector, replace(leaf, values=arrays))


def _read_dataset_pairs(
    collector: LeafCollector, leaf: Leaf, shapes: np.ndarray
) -> ConcatenatedRows:
    """Reads the only value of `leaf`: an array per graph, or one array with a row per pair."""
    (value,) = leaf.values
    graph_count = len(shapes)
    pair_count = int(shapes.prod(axis=1).sum())
    is_list_per_graph = (
        isinstance(value, list | tuple)
        and len(value) == graph_count > 0
        and (graph_count != pair_count or np.ndim(value[0]) > 1)
    )
    if not is_list_per_graph:
        value, is_missing = fill_masked(value) if leaf.optional else (value, None)
        value = read_array(leaf.name, value)
        if value.shape[:1] == (pair_count,):
            return ConcatenatedRows(ensure_owned(value), [pair_count], is_missing=is_missing)
        if value.shape[:1] != (graph_count,):
            raise ValueError(
                f"{leaf.name} has shape {value.shape}, but needs a row for each of the "
                f"{pair_count} pairs of nodes, or an array for each of the {graph_count} graphs."
            )
    graph_collector = LeafCollector(collector.example_type_name, range(graph_count))
    flattened = _flatten_pairs(graph_collector, replace(leaf, values=list(value)), shapes)
    if ABSENT in flattened.lengths:
        raise TypeError(
            f"Graph {flattened.lengths.index(ABSENT)} has None in {leaf.name}. To mark an optional "
            "field as absent here, make it all NaN."
        )
    return ConcatenatedRows(flattened.rows, [pair_count])
