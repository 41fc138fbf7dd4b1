"""ProGraML's `GraphBatcher`, and the next-fit grouping that the builders also use."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jbatch._src.core.validation import check_choice, check_integer
from jbatch._src.packing.next_fit import iterate_next_fit
from jbatch.programl.graph_tuple import GraphTuple


class Grouper:
    """Groups graphs by next-fit. A skipped graph or dropped group does not end the iteration.

    Args:
        graphs: The graphs, in order.
        measure_graph: Returns the node count and edge count of a graph.
        limits: The maximum node, edge and graph counts of a group. 0 means no limit.
        exact: Whether to drop groups with fewer graphs than the maximum.
        handler: The action for a graph over a limit: `"error"`, `"skip"` or `"include"`.
        skipped: The list to which the id of each graph omitted by `"skip"` is appended. The id
            of a graph without an `id` attribute is its index.
        dropped: The list to which the id of each graph omitted by `exact` is appended.

    Attributes:
        pending_graph: The graph that was read ahead and starts the next group, or `None`.
    """

    def __init__(
        self,
        graphs: Iterable[Any],
        measure_graph: Callable[[Any], tuple[int, int]],
        limits: tuple[int, int, int],
        exact: bool,
        handler: str,
        skipped: list[Any],
        dropped: list[Any],
    ) -> None:
        self._measure_graph = measure_graph
        self._exact = exact
        self._handler = handler
        self._skipped = skipped
        self._dropped = dropped
        self._max_nodes = limits[0] or math.inf
        self._max_edges = limits[1] or math.inf
        self._max_graphs = limits[2] or math.inf
        self.pending_graph = None
        capacity = (self._max_nodes, self._max_edges, self._max_graphs)
        self._groups = iterate_next_fit(self._read_graphs(graphs), lambda item: item[2], capacity)

    def _read_graphs(
        self, graphs: Iterable[Any]
    ) -> Iterator[tuple[Any, Any, tuple[int, int, int]]]:
        """Yields `(graph_id, graph, sizes)` for each graph that is not skipped."""
        for index, graph in enumerate(graphs):
            graph_id = getattr(graph, "id", index)
            node_count, edge_count = self._measure_graph(graph)
            is_oversized = node_count > self._max_nodes or edge_count > self._max_edges
            if is_oversized and self._handler == "skip":
                description = self._describe_oversized(graph_id, graph)
                logging.getLogger("jbatch").warning("Skipping %s", description)
                self._skipped.append(graph_id)
            else:
                self.pending_graph = graph
                yield graph_id, graph, (node_count, edge_count, 1)
        self.pending_graph = None

    def _describe_oversized(self, graph_id: Any, graph: Any) -> str:
        node_count, edge_count = self._measure_graph(graph)
        if node_count > self._max_nodes:
            size = node_count
            limit = f"{self._max_nodes} real nodes or labels"
        else:
            size = edge_count
            limit = f"{self._max_edges} real edges"
        return f"graph {graph_id}, whose size {size} is over the limit of {limit} in a batch."

    def read_next_group(self) -> list[Any]:
        """Returns the graphs of the next group, or `[]` at the end of the input."""
        for group, fits in self._groups:
            if not fits:
                self.pending_graph = None
                if self._handler == "error":
                    graph_id, graph, _ = group[0]
                    raise ValueError(f"Cannot batch {self._describe_oversized(graph_id, graph)}")
            is_dropped = fits and self._exact and len(group) < self._max_graphs
            if not is_dropped:
                return [graph for _, graph, _ in group]
            self._dropped += [graph_id for graph_id, _, _ in group]
        return []


def check_handler(handler: str) -> str:
    """Returns `handler`, or raises if it is not a valid `max_node_count_limit_handler`."""
    return check_choice("max_node_count_limit_handler", handler, "error", "skip", "include")


def _measure_graph_tuple(graph: Any) -> tuple[int, int]:
    if not isinstance(graph, GraphTuple):
        raise TypeError(f"GraphBatcher requires GraphTuples, got {type(graph).__name__}.")
    return graph.node_count, 0


class GraphBatcher:
    """Merges consecutive graph tuples into disjoint graphs, by next-fit.

    Args:
        graphs: The graph tuples, in order.
        max_graph_count: The maximum number of graphs in a batch. 0 means no limit.
        exact_graph_count: If not 0, the required number of graphs in a batch. A batch with
            fewer is dropped, and iteration continues.
        max_node_count: The maximum number of nodes in a batch. 0 means no limit.
        max_node_count_limit_handler: The action for a graph over `max_node_count`: `"error"`,
            `"skip"`, or `"include"`, which yields it as a batch of one graph.

    Attributes:
        skipped: The indices of the graphs omitted by `"skip"` so far.
        dropped: The indices of the graphs omitted by `exact_graph_count` so far.

    Examples:
        >>> from jbatch.programl import GraphBatcher, GraphTuple
        >>> graphs = [GraphTuple([[]] * 3, [[]] * 3, np.zeros((n, 2))) for n in (4, 3, 3, 5)]
        >>> [batch.node_count for batch in GraphBatcher(iter(graphs), max_node_count=10)]
        [10, 5]
    """

    def __init__(
        self,
        graphs: Iterable[GraphTuple],
        max_graph_count: int = 0,
        exact_graph_count: int = 0,
        max_node_count: int = 0,
        max_node_count_limit_handler: str = "error",
    ) -> None:
        self.max_graph_count = check_integer("max_graph_count", max_graph_count, 0)
        self.exact_graph_count = check_integer("exact_graph_count", exact_graph_count, 0)
        self.max_node_count = check_integer("max_node_count", max_node_count, 0)
        self.max_node_count_limit_handler = check_handler(max_node_count_limit_handler)
        if 0 < max_graph_count < exact_graph_count:
            raise ValueError(
                f"exact_graph_count={exact_graph_count} must not exceed "
                f"max_graph_count={max_graph_count}."
            )
        self.skipped: list[int] = []
        self.dropped: list[int] = []
        self._grouper = Grouper(
            graphs,
            _measure_graph_tuple,
            (max_node_count, 0, exact_graph_count or max_graph_count),
            exact=bool(exact_graph_count),
            handler=max_node_count_limit_handler,
            skipped=self.skipped,
            dropped=self.dropped,
        )

    @property
    def last_graph(self) -> GraphTuple | None:
        """The graph that did not fit in the previous batch and starts the next, or `None`."""
        return self._grouper.pending_graph

    def __iter__(self) -> "GraphBatcher":
        return self

    def __next__(self) -> GraphTuple:
        group = self._grouper.read_next_group()
        if not group:
            raise StopIteration
        return GraphTuple.FromGraphTuples(group)
