"""The error for fields of one sequence that differ in length."""

import numpy as np

from jbatch._src.ingest.axis_collector import AxisCollector
from jbatch._src.ingest.concatenation import concatenate_leaf
from jbatch._src.ingest.leaves import ABSENT, Leaf


def make_token_count_error(collector: AxisCollector, axis: str, index: int) -> ValueError | None:
    """Returns the error for the fields on `axis`, or `None` if their lengths agree at `index`.

    The message describes the other fields relative to `input_ids`, or else to the longest field.
    """
    leaves = [leaf for leaf in collector.get_numeric_leaves() if leaf.axis == axis]
    lengths = {leaf.name: np.array(concatenate_leaf(collector, leaf).lengths) for leaf in leaves}
    leaves = [leaf for leaf in leaves if lengths[leaf.name][index] != ABSENT]
    reference = max(
        leaves, key=lambda leaf: (leaf.path[-1] == "input_ids", lengths[leaf.name][index])
    )
    expected = lengths[reference.name]
    mismatched = [leaf for leaf in leaves if lengths[leaf.name][index] != expected[index]]
    if not mismatched:
        return None
    names = [_get_option_name(leaf) for leaf in mismatched]
    remedies = f"Align it with the tokens, or omit it with exclude_keys={names}."
    if all(len(set(lengths[leaf.name].tolist()) - {ABSENT}) == 1 for leaf in mismatched):
        axes = dict.fromkeys(names, collector.example_axis.name)
        remedies += f" For one vector per sequence, pass axes={axes}."
    name = mismatched[0].name
    return ValueError(
        f"{collector.format_example_id(index)} has {lengths[name][index]} rows in {name}, but "
        f"{expected[index]} in {reference.name}. {remedies} Fields with independent lengths are "
        "sides: put the fields of each length under one key, and name these keys in a store's "
        "sides= or in a loader's dict of lengths."
    )


def _get_option_name(leaf: Leaf) -> str:
    return ".".join(leaf.path[1:])
