"""ProGraML's graph with control, data and call edges, and its conversions."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jraph import GraphsTuple
from numpy.typing import ArrayLike

from jbatch._src.core.axes import GRAPHS, make_graph_axes
from jbatch._src.core.extras import require_extra
from jbatch._src.core.ragged import compute_starts
from jbatch._src.ingest.builder import Builder
from jbatch._src.ingest.values import read_array, read_counts

if TYPE_CHECKING:
    from networkx import MultiDiGraph


class Flows(NamedTuple):
    """One array for each edge flow."""

    control: np.ndarray
    data: np.ndarray
    call: np.ndarray

    @property
    def shape(self) -> tuple[int]:
        """`(3,)`, the shape of the array of arrays that ProGraML uses."""
        return (len(self),)


FLOWS = Flows._fields
_FEATURE_NAMES = ("node_x", "node_y", "graph_x", "graph_y")


@dataclass(eq=False)
class GraphTuple:
    """One program graph, or several merged into one disjoint graph. Dtypes are preserved.

    Attributes:
        adjacencies: For the control, data and call flows, `int32[E_f, 2]`: source, target.
        edge_positions: For each flow, `int32[E_f]`: each edge's position, such as operand order.
        node_x: `[N, Dx]`: a vocabulary id, then a 0/1 selector.
        node_y: `[N, Dy]`, the node labels, or `None`.
        graph_x: `[Dx]`, or `[G, Dx]` when merged: the graph features, or `None`.
        graph_y: `[Dy]`, or `[G, Dy]` when merged: the graph labels, or `None`.
        disjoint_graph_count: `G`, the number of merged graphs.
        disjoint_nodes_list: `int32[N]`, the graph index of each node, or `None` unless merged.

    Examples:
        >>> graph = jbatch.programl.GraphTuple([[[0, 1]], [], []], [[0], [], []], [[5, 0], [6, 1]])
        >>> merged = jbatch.programl.GraphTuple.FromGraphTuples([graph, graph])
        >>> merged.adjacencies[0].tolist(), merged.node_count
        ([[0, 1], [2, 3]], 4)
    """

    adjacencies: Any
    edge_positions: Any
    node_x: Any
    node_y: Any = None
    graph_x: Any = None
    graph_y: Any = None
    disjoint_graph_count: int = 1
    disjoint_nodes_list: Any = None

    def __post_init__(self) -> None:
        for name in _FEATURE_NAMES:
            value = getattr(self, name)
            if value is not None:
                setattr(self, name, read_array(name, value))
        if self.node_y is not None and len(self.node_y) != self.node_count:
            raise ValueError(
                f"node_y has {len(self.node_y)} rows, but node_x has {self.node_count}."
            )
        if any(
            part is None or len(part) != len(FLOWS)
            for part in (self.adjacencies, self.edge_positions)
        ):
            raise ValueError(
                f"adjacencies and edge_positions must have one array for each of {FLOWS}."
            )
        edge_positions = [read_counts("edge_positions", values) for values in self.edge_positions]
        self.edge_positions = Flows(*edge_positions)
        adjacencies = map(self._read_adjacency, FLOWS, self.adjacencies, edge_positions)
        self.adjacencies = Flows(*adjacencies)

    def _read_adjacency(self, flow: str, pairs: Any, positions: np.ndarray) -> np.ndarray:
        """Returns `pairs` as `int32[E, 2]`, validated against `positions` and the node count."""
        pairs = read_array(f"the {flow} adjacency", pairs)
        pairs = pairs if pairs.size else np.zeros((0, 2), np.int32)
        if pairs.shape != (len(positions), 2) or pairs.dtype.kind not in "iu":
            raise ValueError(
                f"The {flow} adjacency must be integers of shape ({len(positions)}, 2), to match "
                f"its edge_positions, not {pairs.dtype} of shape {pairs.shape}."
            )
        is_out_of_range = (pairs < 0) | (pairs >= self.node_count)
        if is_out_of_range.any():
            raise ValueError(
                f"The {flow} adjacency has {pairs[is_out_of_range][0]}, "
                f"but there are {self.node_count} nodes."
            )
        return pairs.astype(np.int32, copy=False)

    @property
    def is_disjoint_graph(self) -> bool:
        """Whether this is the result of a merge."""
        return self.disjoint_nodes_list is not None

    @property
    def node_count(self) -> int:
        """The number of nodes."""
        return len(self.node_x)

    @property
    def edge_count(self) -> int:
        """The number of edges in all flows."""
        return sum(map(len, self.adjacencies))

    @property
    def edge_position_max(self) -> int:
        """The largest edge position, or 0 without edges."""
        return max(int(positions.max(initial=0)) for positions in self.edge_positions)

    control_edge_count = property(lambda self: len(self.adjacencies[0]))
    data_edge_count = property(lambda self: len(self.adjacencies[1]))
    call_edge_count = property(lambda self: len(self.adjacencies[2]))

    has_node_y = property(lambda self: self.node_y is not None)
    has_graph_x = property(lambda self: self.graph_x is not None)
    has_graph_y = property(lambda self: self.graph_y is not None)

    node_x_dimensionality = property(lambda self: _get_row_size(self.node_x))
    node_y_dimensionality = property(lambda self: _get_row_size(self.node_y))
    graph_x_dimensionality = property(
        lambda self: _get_row_size(self.graph_x, self.is_disjoint_graph)
    )
    graph_y_dimensionality = property(
        lambda self: _get_row_size(self.graph_y, self.is_disjoint_graph)
    )

    def SetFeaturesAndLabels(
        self,
        node_x: ArrayLike | None = None,
        node_y: ArrayLike | None = None,
        graph_x: ArrayLike | None = None,
        graph_y: ArrayLike | None = None,
        copy: bool = True,
    ) -> GraphTuple:
        """Returns a new graph tuple with the features that are not `None` replaced.

        Args:
            node_x: `[N, Dx]`, the new node features.
            node_y: `[N, Dy]`, the new node labels.
            graph_x: `[Dx]`, or `[G, Dx]` when merged, the new graph features.
            graph_y: `[Dy]`, or `[G, Dy]` when merged, the new graph labels.
            copy: Whether to copy the other arrays. Otherwise they are shared with `self`.

        Examples:
            >>> graph = jbatch.programl.GraphTuple([[]] * 3, [[]] * 3, [[5, 0]])
            >>> graph.SetFeaturesAndLabels(graph_y=[0.2, 0.8]).has_graph_y, graph.has_graph_y
            (True, False)
        """
        arguments = zip(_FEATURE_NAMES, (node_x, node_y, graph_x, graph_y), strict=True)
        updates: dict[str, Any] = {
            name: read_array(name, value) for name, value in arguments if value is not None
        }
        for name, value in updates.items():
            is_node_feature = name.startswith("node")
            row_count = self.node_count if is_node_feature else self.disjoint_graph_count
            if (is_node_feature or self.is_disjoint_graph) and value.shape[:1] != (row_count,):
                raise ValueError(f"{name} needs {row_count} rows, but has shape {value.shape}.")
        return replace(deepcopy(self) if copy else self, **updates)

    @classmethod
    def CreateFromNetworkX(cls, g: MultiDiGraph) -> GraphTuple:
        """Reads a directed networkx graph.

        Args:
            g: The graph. Each edge has a `flow` (0 control, 1 data, 2 call) and a `position`,
                and each node an `x`. A node's `y` and the graph's `x` and `y` may be absent or
                empty. If the nodes are named `0` to `N - 1`, those are their indices; otherwise
                they are indexed in iteration order.

        Examples:
            >>> graph = jbatch.programl.GraphTuple([[], [[1, 0]], []], [[], [2], []], [[5], [6]])
            >>> restored = jbatch.programl.GraphTuple.CreateFromNetworkX(graph.ToNetworkx())
            >>> restored.data_edge_count, restored.edge_position_max, restored.has_node_y
            (1, 2, False)
        """
        return cls(**_read_networkx(g))

    def ToNetworkx(self) -> MultiDiGraph:
        """Returns the graph in the format that `CreateFromNetworkX` reads.

        Features are lists, which are empty if the feature is `None`.
        An edge's key is its flow, plus 3 for each earlier edge of that flow between its nodes.
        """
        with require_extra("networkx", "ToNetworkx"):
            import networkx
        graph = networkx.MultiDiGraph(
            x=self.graph_x.tolist() if self.has_graph_x else [],
            y=self.graph_y.tolist() if self.has_graph_y else [],
        )
        for node, x in enumerate(self.node_x.tolist()):
            graph.add_node(node, x=x, y=self.node_y[node].tolist() if self.has_node_y else [])
        for flow, pairs in enumerate(self.adjacencies):
            positions = self.edge_positions[flow].tolist()
            for (source, target), position in zip(pairs.tolist(), positions, strict=True):
                key = flow
                while graph.has_edge(source, target, key):
                    key += len(FLOWS)
                graph.add_edge(source, target, key, flow=flow, position=position)
        return graph

    @classmethod
    def FromGraphTuples(cls, graph_tuples: Iterable[GraphTuple]) -> GraphTuple:
        """Merges `graph_tuples`, which must all have the same fields, into one disjoint graph."""
        graphs = [graph for merged in graph_tuples for graph in merged.ToGraphTuples()]
        if not graphs:
            raise ValueError("graph_tuples is empty. Pass at least one GraphTuple.")
        builder = Builder(GRAPHS, range(len(graphs)))
        node_axis = builder.add_axis(make_graph_axes(None)[0])
        tree = builder.add_subtree((), [graph._get_feature_rows() for graph in graphs])
        for leaf in builder.get_numeric_leaves():
            leaf.axis = node_axis if leaf.name.startswith("node") else GRAPHS.name
        node_counts = np.array([graph.node_count for graph in graphs], np.int32)
        node_offsets = compute_starts(node_counts)
        adjacencies = []
        edge_positions = []
        for flow in range(len(FLOWS)):
            shifted_adjacencies = [
                graph.adjacencies[flow] + offset
                for graph, offset in zip(graphs, node_offsets.tolist(), strict=True)
            ]
            adjacencies.append(np.concatenate(shifted_adjacencies))
            edge_positions.append(np.concatenate([graph.edge_positions[flow] for graph in graphs]))
        return cls(
            adjacencies,
            edge_positions,
            **builder.build(tree).data,
            disjoint_graph_count=len(graphs),
            disjoint_nodes_list=np.arange(len(graphs), dtype=np.int32).repeat(node_counts),
        )

    def _get_feature_rows(self) -> dict[str, Any]:
        """Returns the features of a single graph, with a leading axis added to graph features."""
        features = {name: getattr(self, name) for name in _FEATURE_NAMES}
        for name in ("graph_x", "graph_y"):
            if features[name] is not None:
                features[name] = features[name][None]
        return features

    def ToGraphTuples(self) -> Iterator[GraphTuple]:
        """Yields the graphs of a disjoint graph, or `self` if it is a single graph."""
        if not self.is_disjoint_graph:
            yield self
            return
        graph_indices = np.arange(self.disjoint_graph_count + 1)
        graph_by_node = np.asarray(self.disjoint_nodes_list)
        node_offsets = graph_by_node.searchsorted(graph_indices)
        edge_offsets = [
            graph_by_node[pairs[:, 0]].searchsorted(graph_indices) for pairs in self.adjacencies
        ]
        for index in range(self.disjoint_graph_count):
            node_rows = slice(node_offsets[index], node_offsets[index + 1])
            adjacencies = []
            edge_positions = []
            for flow, offsets in enumerate(edge_offsets):
                edge_rows = slice(offsets[index], offsets[index + 1])
                adjacencies.append(self.adjacencies[flow][edge_rows] - node_offsets[index])
                edge_positions.append(self.edge_positions[flow][edge_rows])
            features = {}
            for name in _FEATURE_NAMES:
                values = getattr(self, name)
                if values is not None:
                    features[name] = values[node_rows if name.startswith("node") else index]
            yield GraphTuple(adjacencies, edge_positions, **features)

    def to_jraph(self) -> GraphsTuple:
        """Converts a single graph to jraph, with each edge's flow as the feature `"flow"`.

        The features are `nodes["x"]`, `nodes["y"]`, `edges["flow"]`, `edges["position"]`,
        `globals["x"]` and `globals["y"]`. Those that are `None` are omitted.
        """
        if self.is_disjoint_graph:
            raise ValueError(
                "to_jraph requires a single graph, got a disjoint graph. Split it with "
                "ToGraphTuples."
            )
        parts: dict[str, dict[str, Any]] = {"node": {}, "graph": {}}
        for name, value in self._get_feature_rows().items():
            if value is not None:
                part, _, key = name.partition("_")
                parts[part][key] = value
        senders, receivers = np.concatenate(self.adjacencies).T.copy()
        edge_counts = list(map(len, self.adjacencies))
        flows = np.arange(len(FLOWS), dtype=np.int32).repeat(edge_counts)
        return GraphsTuple(
            nodes=parts["node"],
            edges={"flow": flows, "position": np.concatenate(self.edge_positions)},
            senders=senders,
            receivers=receivers,
            globals=parts["graph"],
            n_node=np.array([self.node_count], np.int32),
            n_edge=np.array([len(flows)], np.int32),
        )


class GraphRecord(NamedTuple):
    """The input of the builders. They accept any object with these attributes.

    Attributes:
        id: The graph's id, which is reported in `Data.graph_ids`.
        tuple: The graph.
    """

    id: Any
    tuple: GraphTuple

    @property
    def node_count(self) -> int:
        """The number of nodes."""
        return self.tuple.node_count


def _get_row_size(feature: np.ndarray | None, has_row_axis: bool = True) -> int:
    """Returns the number of elements of `feature` per node or graph, or 0 for `None`."""
    if feature is None:
        return 0
    return math.prod(feature.shape[1:] if has_row_axis else feature.shape)


def _normalize_feature(value: Any) -> Any:
    """Returns `value`, or `None` for the empty list by which ProGraML marks an absent feature."""
    return None if value is None or 0 in np.shape(value) else value


def _read_node_feature(
    graph: MultiDiGraph, nodes: Sequence[Hashable], name: str
) -> list[Any] | None:
    """Returns the attribute `name` of each of `nodes`. `"y"` is `None` if no node has it."""
    rows = [_normalize_feature(graph.nodes[node].get(name)) for node in nodes]
    if name == "y" and all(row is None for row in rows):
        return None
    for node, row in zip(nodes, rows, strict=True):
        if row is None:
            raise ValueError(f"Node {node!r} has no {name!r}. Set it on every node.")
        if np.shape(row) != np.shape(rows[0]):
            raise ValueError(
                f"Node {node!r} has {name!r} of shape {np.shape(row)}, "
                f"but node {nodes[0]!r} has shape {np.shape(rows[0])}."
            )
    return [np.atleast_1d(row) for row in rows]


def _read_networkx(graph: MultiDiGraph) -> dict[str, Any]:
    """Returns the keyword arguments of the `GraphTuple` that represents `graph`."""
    if not hasattr(graph, "is_directed") or not graph.is_directed():
        raise TypeError(f"Expected a directed networkx graph, got {type(graph).__name__}.")
    has_index_names = set(graph) == set(range(len(graph)))
    nodes = sorted(graph) if has_index_names else list(graph)
    index_by_node = {node: index for index, node in enumerate(nodes)}
    adjacencies: list[list[tuple[int, int]]] = [[] for _ in FLOWS]
    edge_positions: list[list[int]] = [[] for _ in FLOWS]
    for source, target, attributes in graph.edges(data=True):
        if attributes.get("flow") not in range(len(FLOWS)) or "position" not in attributes:
            raise ValueError(
                f"The edge from {source!r} to {target!r} has the attributes {attributes}, but "
                f"must have a 'position' and a 'flow' that is a key of {dict(enumerate(FLOWS))}."
            )
        flow = int(attributes["flow"])
        adjacencies[flow].append((index_by_node[source], index_by_node[target]))
        edge_positions[flow].append(attributes["position"])
    return {
        "adjacencies": adjacencies,
        "edge_positions": edge_positions,
        "node_x": _read_node_feature(graph, nodes, "x") or np.zeros((0, 0), np.int64),
        "node_y": _read_node_feature(graph, nodes, "y"),
        "graph_x": _normalize_feature(graph.graph.get("x")),
        "graph_y": _normalize_feature(graph.graph.get("y")),
    }
