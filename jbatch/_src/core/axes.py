"""The axes along which examples vary in size, and their paths in a `GraphsTuple`."""

import enum
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from jbatch._src.core.paths import Path

EdgeType = str | tuple[str, ...]


class AxisKind(enum.IntEnum):
    """What the rows of an axis represent. A schema sorts its axes in this order."""

    NODE = enum.auto()
    EDGE = enum.auto()
    TOKEN = enum.auto()
    EXTRA = enum.auto()
    EXAMPLE = enum.auto()


class Axis(NamedTuple):
    """A dimension along which each example has a size.

    Attributes:
        name: The key of the axis in a budget.
        kind: What its rows represent.
        type: The node or edge type in a heterogeneous graph, else `None`.
        endpoint_axes: For an edge axis, the node axes that senders and receivers index.
        reserved: Whether a batch reserves one padding row, for padding indices to point to.
    """

    name: str
    kind: AxisKind
    type: str | None = None
    endpoint_axes: tuple[str, ...] = ()
    reserved: bool = False

    def get_path(self, part: str) -> Path:
        """Returns the path of this axis's subtree in the `GraphsTuple` attribute named `part`."""
        return (part,) if self.type is None else (part, self.type)

    def select_type(self, part: Any) -> Any:
        """Returns this axis's subtree of `part`, the value of a `GraphsTuple` attribute."""
        return part if self.type is None else part[self.type]


GRAPHS = Axis("n_graph", AxisKind.EXAMPLE)
SEQUENCES = Axis("n_sequence", AxisKind.EXAMPLE)
TOKENS = Axis("n_token", AxisKind.TOKEN)
ITEMS = Axis("n_item", AxisKind.EXAMPLE)
ENDPOINTS = ("senders", "receivers")
# The `GraphsTuple` attribute that holds the sizes of each axis kind.
SIZE_PARTS = {AxisKind.NODE: "n_node", AxisKind.EDGE: "n_edge"}
# The attribute of an example that holds the features of each axis kind.
FEATURE_PARTS = {
    AxisKind.NODE: "nodes",
    AxisKind.EDGE: "edges",
    AxisKind.TOKEN: "tokens",
    AxisKind.EXAMPLE: "globals",
}


def _make_node_axis(node_type: str | None) -> Axis:
    """Returns the axis of `node_type`, or for `None` the node axis of a homogeneous graph."""
    name = "n_node" if node_type is None else f"n_node.{node_type}"
    return Axis(name, AxisKind.NODE, node_type, reserved=True)


def format_edge_type(edge_type: EdgeType) -> str:
    """Returns `edge_type`, a triple or a string, as `sender__name__receiver`."""
    components = edge_type.split("__") if isinstance(edge_type, str) else edge_type
    if not isinstance(components, list | tuple) or len(components) < 3:
        raise ValueError(
            f"The edge type {edge_type!r} must be (sender type, name, receiver type), or those "
            "three strings joined by '__'."
        )
    return "__".join(components)


def _parse_endpoint_types(edge_type: str, node_types: Collection[str]) -> tuple[str, str]:
    """Returns the sender and receiver types of `edge_type`, by longest match in `node_types`."""
    first_component, *_, last_component = edge_type.split("__")
    prefixes = [name for name in node_types if edge_type.startswith(f"{name}__")]
    sender_type = max(prefixes, key=len, default=first_component)
    remainder = edge_type.removeprefix(f"{sender_type}__")
    suffixes = [name for name in node_types if remainder.endswith(f"__{name}")]
    return sender_type, max(suffixes, key=len, default=last_component)


@lru_cache(maxsize=256)
def make_graph_axes(
    node_types: tuple[str, ...] | None, edge_types: tuple[EdgeType, ...] = ()
) -> tuple[Axis, ...]:
    """Returns the node axes followed by the edge axes, each sorted by type.

    Args:
        node_types: The node types, or `None` for a homogeneous graph.
        edge_types: The edge types. Their endpoint types are added to `node_types`.
    """
    if node_types is None:
        edge_axis = Axis("n_edge", AxisKind.EDGE, endpoint_axes=("n_node", "n_node"))
        return _make_node_axis(None), edge_axis
    declared_endpoints = [
        (format_edge_type(edge_type), (edge_type[0], edge_type[-1]))
        for edge_type in edge_types
        if not isinstance(edge_type, str)
    ]
    known_types = set(node_types).union(*(endpoints for _, endpoints in declared_endpoints))
    parsed_endpoints = {
        name: _parse_endpoint_types(name, known_types)
        for name in sorted(map(format_edge_type, edge_types))
    }
    for name, declared in declared_endpoints:
        # Batches and stored examples keep only the name, so it must determine the endpoint types.
        parsed = parsed_endpoints[name]
        if parsed != declared:
            raise ValueError(
                f"The edge type from {declared[0]!r} to {declared[1]!r} is named {name!r}, which "
                f"parses as an edge type from {parsed[0]!r} to {parsed[1]!r}. Rename one of the "
                "node types."
            )
    all_node_types = sorted(known_types.union(*parsed_endpoints.values()))
    node_axes = {node_type: _make_node_axis(node_type) for node_type in all_node_types}
    edge_axes = [
        Axis(
            f"n_edge.{name}",
            AxisKind.EDGE,
            name,
            (node_axes[sender].name, node_axes[receiver].name),
        )
        for name, (sender, receiver) in parsed_endpoints.items()
    ]
    return *node_axes.values(), *edge_axes


def infer_graph_axes(n_node: Any, n_edge: Any) -> tuple[Axis, ...]:
    """Returns the node and edge axes of a `GraphsTuple`, from its `n_node` and `n_edge`."""
    if type(n_node) is dict:
        return make_graph_axes(tuple(n_node), tuple(n_edge))
    return make_graph_axes(None)


def map_types(axes: Iterable[Axis], kind: AxisKind, function: Callable[[Axis], Any]) -> Any:
    """Builds a `GraphsTuple` attribute by applying `function` to each of the `axes` of `kind`.

    Returns:
        The single result for a homogeneous graph, else a dict of results by node or edge type.
    """
    results = {axis.type: function(axis) for axis in axes if axis.kind is kind}
    return results.get(None, results)


def get_default_axis(path: Path, axes: Iterable[Axis]) -> Axis | None:
    """Returns the axis whose feature subtree contains `path`, such as `n_node` for `nodes.x`."""
    for axis in axes:
        if axis.kind in FEATURE_PARTS:
            prefix = axis.get_path(FEATURE_PARTS[axis.kind])
            if path[: len(prefix)] == prefix:
                return axis
    return None
