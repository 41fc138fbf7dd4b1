"""Converts networkx graphs and scipy sparse matrices, without importing either library."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jraph import GraphsTuple

from jbatch._src.core.validation import INT32_MAX
from jbatch._src.ingest.metadata import to_global_value
from jbatch._src.ingest.options import ReadOptions
from jbatch._src.ingest.values import is_text, to_numpy

# The graph attributes in which networkx stores GraphML's default node and edge attributes.
_GRAPHML_DEFAULT_KEYS = {"nodes": "node_default", "edges": "edge_default"}


def is_networkx_graph(value: object) -> bool:
    """Returns whether `value` is a networkx graph of any class."""
    return isinstance(value, getattr(sys.modules.get("networkx"), "Graph", ()))


def convert_networkx_graph(graph: Any, example_id: int, options: ReadOptions) -> GraphsTuple:
    """Returns a networkx graph as a `GraphsTuple` whose features are dicts of its attributes.

    Nodes are numbered in iteration order, and edges are in the order of `graph.adjacency()`. An
    undirected edge becomes two directed edges, unless it is a self-loop.

    Args:
        graph: The networkx graph.
        example_id: Its id, for error messages.
        options: Names the node and edge attributes to exclude.
    """
    nodes = list(graph)
    index_by_node = {node: index for index, node in enumerate(nodes)}
    edges = [
        (sender, receiver, data)
        for sender, neighbors in graph.adjacency()
        for receiver, data in neighbors.items()
    ]
    if graph.is_multigraph():
        edges = [
            (sender, receiver, data)
            for sender, receiver, parallel_edges in edges
            for data in parallel_edges.values()
        ]

    def read_features(
        part_name: str, rows: list[Any], get_row_key: Callable[[int], object]
    ) -> dict[str, Any]:
        defaults = graph.graph.get(_GRAPHML_DEFAULT_KEYS[part_name], {})
        features = {}
        for key in dict.fromkeys(key for row in (defaults, *rows) for key in row):
            path = (part_name, str(key))
            if options.is_excluded(path) or not options.is_included(path):
                continue
            values = [row.get(key, defaults.get(key)) for row in rows]
            try:
                features[str(key)] = _stack_attribute(values, get_row_key)
            except ValueError as error:
                raise ValueError(
                    f"Graph {example_id} has an invalid {part_name}.{key}: {error}. Give all its "
                    f"{part_name} a value of the same shape, or pass "
                    f"exclude_keys=['{part_name}.{key}']."
                ) from None
        return features

    return GraphsTuple(
        nodes=read_features("nodes", [data for _, data in graph.nodes.data()], nodes.__getitem__),
        edges=read_features("edges", [data for _, _, data in edges], lambda row: edges[row][:2]),
        senders=np.array([index_by_node[sender] for sender, _, _ in edges], np.int32),
        receivers=np.array([index_by_node[receiver] for _, receiver, _ in edges], np.int32),
        globals=_read_globals(graph.graph),
        n_node=np.array([len(nodes)]),
        n_edge=np.array([len(edges)]),
    )


def _stack_attribute(
    values: Sequence[Any], get_row_key: Callable[[int], object]
) -> np.ndarray | None:
    """Returns one attribute of all nodes or edges as an array, or `None` if none has a value.

    Args:
        values: The attribute of each node or edge. Only a text attribute may be partly `None`.
        get_row_key: Maps an index in `values` to the networkx node or edge, for error messages.
    """
    missing_rows = [row for row, value in enumerate(values) if value is None]
    if len(missing_rows) == len(values):
        return None
    if is_text(next(value for value in values if value is not None)):
        return np.fromiter(values, object)
    if missing_rows:
        raise ValueError(f"it is missing from {get_row_key(missing_rows[0])!r}")
    return to_numpy(values)


def _read_globals(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns networkx graph attributes as global features, without GraphML's defaults."""
    return {
        str(key): to_global_value(value)
        for key, value in attributes.items()
        if key not in _GRAPHML_DEFAULT_KEYS.values()
    }


def is_scipy_matrix(value: object) -> bool:
    """Returns whether `value` is a scipy sparse array or matrix of any format."""
    # The attribute is missing while another thread is still importing the module.
    is_sparse = getattr(sys.modules.get("scipy.sparse"), "issparse", None)
    return is_sparse is not None and is_sparse(value)


def convert_scipy_matrix(matrix: Any, example_id: int) -> GraphsTuple:
    """Returns a sparse adjacency matrix as a `GraphsTuple`.

    Each stored entry becomes an edge from its row to its column, in row-major order, with its
    value in `edges["weight"]`. As in scipy, duplicate entries are summed.

    Args:
        matrix: A scipy sparse array or matrix of shape `[N, N]`.
        example_id: Its id, for error messages.
    """
    n_node = matrix.shape[0]
    if matrix.shape != (n_node, n_node) or n_node > INT32_MAX:
        raise ValueError(
            f"Graph {example_id} is a sparse matrix of shape {matrix.shape}, but an adjacency "
            f"matrix is square, with at most {INT32_MAX} rows. For a bipartite graph, use a "
            "heterogeneous graph with two node types."
        )
    csr_matrix = matrix.tocsr(copy=True)
    csr_matrix.sum_duplicates()
    if matrix.format == "bsr":  # Its explicit zeros are only block padding.
        csr_matrix.eliminate_zeros()
    return GraphsTuple(
        nodes=None,
        edges={"weight": csr_matrix.data},
        senders=np.arange(n_node, dtype=np.int32).repeat(np.diff(csr_matrix.indptr)),
        receivers=csr_matrix.indices,
        globals=None,
        n_node=np.array([n_node]),
        n_edge=np.array([csr_matrix.nnz]),
    )
