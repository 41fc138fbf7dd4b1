"""Traverses the node and edge types of any graph format. A homogeneous graph has one of each."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

from jraph import GraphsTuple

from jbatch._src.columns.columns import Columns
from jbatch._src.core.axes import ENDPOINTS, FEATURE_PARTS, GRAPHS, Axis, AxisKind, map_types
from jbatch._src.ingest.builder import Builder
from jbatch._src.ingest.leaves import Leaf


class GraphFormat(Protocol):
    """A list of graphs in one input format.

    Each returned sequence of values has one value per element, or a single `ConcatenatedRows`.

    Attributes:
        axes: The node and edge axes, from `make_graph_axes`.
    """

    axes: tuple[Axis, ...]

    def get_sizes(self, axis: Axis) -> Sequence[Any]:
        """Returns the row counts on `axis`, a node or edge axis."""

    def get_endpoints(self, axis: Axis) -> Sequence[Sequence[Any]]:
        """Returns the senders and the receivers on `axis`, an edge axis."""

    def add_features(self, builder: Builder, axis: Axis) -> Any:
        """Adds the features whose default axis is `axis`, and returns a pytree of their names."""


def read_format(graphs: GraphFormat, builder: Builder) -> Columns:
    """Adds the axes and leaves of `graphs` to `builder`, and returns the validated columns."""
    axes = graphs.axes
    for axis in axes:
        builder.add_axis(axis, graphs.get_sizes(axis))
    endpoints = {axis: graphs.get_endpoints(axis) for axis in axes if axis.kind is AxisKind.EDGE}

    def add_endpoints(endpoint_index: int, axis: Axis) -> str:
        path = axis.get_path(ENDPOINTS[endpoint_index])
        values = endpoints[axis][endpoint_index]
        target = axis.endpoint_axes[endpoint_index]
        return builder.add_leaf(Leaf(path, values, axis=axis.name, targets=(target,)))

    add_features = partial(graphs.add_features, builder)
    tree = GraphsTuple(
        n_node=map_types(axes, AxisKind.NODE, lambda axis: axis.name),
        n_edge=map_types(axes, AxisKind.EDGE, lambda axis: axis.name),
        senders=map_types(axes, AxisKind.EDGE, partial(add_endpoints, 0)),
        receivers=map_types(axes, AxisKind.EDGE, partial(add_endpoints, 1)),
        **{
            FEATURE_PARTS[axis_kind]: map_types((*axes, GRAPHS), axis_kind, add_features)
            for axis_kind in (AxisKind.NODE, AxisKind.EDGE, AxisKind.EXAMPLE)
        },
    )
    return builder.build(tree)
