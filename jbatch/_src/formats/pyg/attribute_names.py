"""Infers the axis of an attribute of a PyG or OGB graph that `axes=` does not declare.

Lengths determine the axis when they vary between graphs. A match with a size that is constant
may be a coincidence, such as a dipole vector in molecules of three atoms. In that case only the
attribute name determines the axis.
"""

import re
from collections.abc import Collection, Mapping

# Attributes whose length is the node count, and the code that uses them for that purpose.
# "pyg" marks exactly PyG's `N_KEYS`, since `jbatch.torch` must reproduce `Data.num_nodes`.
# "reader" marks those that the readers try, in this order. They add the names of OGB and of
# molecular datasets, and omit `batch`, which may be a scalar, and `tf`, which is not an array.
_NODE_KEY_USERS = {
    "x": ("pyg", "reader"),
    "feat": ("pyg", "reader"),
    "pos": ("pyg", "reader"),
    "node_feat": ("reader",),
    "z": ("reader",),
    "node_type": ("pyg", "reader"),
    "n_id": ("pyg", "reader"),
    "node_id": ("reader",),
    "batch": ("pyg",),
    "tf": ("pyg",),
}
NODE_KEYS = tuple(key for key, users in _NODE_KEY_USERS.items() if "reader" in users)
PYG_NODE_KEYS = frozenset(key for key, users in _NODE_KEY_USERS.items() if "pyg" in users)

# The attributes of a link prediction split. Group 1 is their axis name without the `n_` prefix.
LINK_ATTRIBUTE_PATTERN = re.compile(r"((?:pos_|neg_)?edge_label)(?:_index|_time)?")
_STANDARD_AXES = {
    **dict.fromkeys((*NODE_KEYS, "node_attr"), "n_node"),
    **dict.fromkeys(("edge_attr", "edge_weight", "edge_type", "edge_feat", "e_id"), "n_edge"),
    **dict.fromkeys(("cell", "pbc", "batch_size"), "n_graph"),
}
# By PyG's convention, an attribute with one of these prefixes is never on the other axis.
_AXIS_BY_PREFIX = {"node": "n_node", "nodes": "n_node", "edge": "n_edge", "edges": "n_edge"}
_WORDS_BY_AXIS = {
    "n_graph": "graph global globals total dipole quadrupole stress virial virials energy "
    "energies polarizability lattice cell input sampled",
    "n_node": "atom atoms atomic force forces position positions pos coords coordinates "
    "velocity velocities vel charges species numbers masses tags fixed normal pe x h batch",
    "n_edge": "bond bonds shift shifts offsets",
}
_AXIS_BY_WORD = {word: axis for axis, words in _WORDS_BY_AXIS.items() for word in words.split()}
_SPLIT_MASK_PATTERN = re.compile(r"(train|val|valid|test)_mask")
# From this length on, a match with the node count or edge count is not a coincidence.
_MIN_UNAMBIGUOUS_LENGTH = 1000


class UnknownAxisError(ValueError):
    """The graphs read so far do not determine the axis of an attribute."""


def get_standard_axis(key: str) -> str | None:
    """Returns the axis of an attribute that PyG or OGB defines, or `None` for any other."""
    return _STANDARD_AXES.get(key)


def _infer_axis_from_name(key: str, all_keys: Collection[str]) -> str | None:
    if key == "y" or _SPLIT_MASK_PATTERN.fullmatch(key):  # Split masks select node labels.
        return "n_node" if any(map(_SPLIT_MASK_PATTERN.fullmatch, all_keys)) else None
    axes = {_AXIS_BY_WORD.get(word) for word in re.split(r"[_.]", key.lower())}
    axes.discard(None)
    return axes.pop() if len(axes) == 1 else None


def infer_axis(
    key: str, lengths: list[int], sizes: Mapping[str, list[int]], all_keys: Collection[str]
) -> str | None:
    """Returns `"n_node"`, `"n_edge"` or `"n_graph"`, or `None` if no axis matches.

    Args:
        key: The dotted name of the attribute.
        lengths: The first dimension of the attribute in each graph that has it.
        sizes: The node counts and edge counts of the same graphs, by axis name.
        all_keys: The names of all attributes.

    Raises:
        UnknownAxisError: If several axes match.
    """
    candidates = [axis for axis in ("n_node", "n_edge") if sizes[axis] == lengths]
    is_constant = len(set(lengths)) == 1
    prefix_axis = _AXIS_BY_PREFIX.get(key.partition("_")[0]) if "_" in key else None
    if prefix_axis:
        if prefix_axis in candidates:
            return prefix_axis
        return "n_graph" if set(lengths) == {1} else None
    if not candidates:
        return "n_graph" if is_constant else None
    if is_constant and 0 < lengths[0] < _MIN_UNAMBIGUOUS_LENGTH:
        candidates.append("n_graph")
    elif len(candidates) == 1:
        return candidates[0]
    elif key == "y":
        return "n_node"
    is_graph_label = key == "y" and lengths[0] == 1
    name_axis = "n_graph" if is_graph_label else _infer_axis_from_name(key, all_keys)
    if name_axis in candidates:
        return name_axis
    raise UnknownAxisError(
        f"The attribute {key} matches the axes {candidates[:2]} in every graph. Pass "
        f"axes={{{key!r}: {candidates[0]!r}}} or axes={{{key!r}: {candidates[-1]!r}}}."
    )
