"""A drop-in replacement for `jraph.dynamically_batch`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

import jax
import numpy as np
from jraph import GraphsTuple

from jbatch._src.core.schema import Schema
from jbatch._src.formats.graphs import GraphReader
from jbatch._src.gather.cached_reader import CachedReader
from jbatch._src.gather.gatherer import Gatherer
from jbatch._src.graphs.outputs import make_graph_outputs
from jbatch._src.ingest.options import ReadOptions
from jbatch._src.kernel.program import PaddingMode
from jbatch._src.packing.next_fit import iterate_next_fit
from jbatch._src.sampling.budget import Budget

_READER = CachedReader(GraphReader(ReadOptions(), keeps_padding=True), for_jax=False)


def _make_axes_error(cause: str) -> ValueError:
    return ValueError(
        f"dynamically_batch does not support heterogeneous graphs or extra axes, but {cause}. "
        "Use GraphStream or GraphLoader."
    )


@lru_cache(maxsize=64)
def _get_gatherer(schema: Schema, budget: Budget) -> Gatherer[GraphsTuple]:
    """Returns a gatherer that, like jraph, points all padding edges at the first padding node."""
    if len(schema.axes) != len(budget) or schema.axes[0].type is not None:
        raise _make_axes_error(f"the axes are {[axis.name for axis in schema.axes]}")
    outputs = make_graph_outputs(schema)
    for name, output in outputs.items():
        if output.padding_mode is PaddingMode.SPREAD:
            outputs[name] = replace(output, padding_mode=PaddingMode.FIRST)
    return Gatherer(schema, jax.tree.map(outputs.__getitem__, schema.tree), budget)


def _pad_graphs(graphs: list[GraphsTuple], first_id: int, budget: Budget) -> GraphsTuple:
    table = _READER.read(graphs, range(first_id, first_id + len(graphs)))
    return _get_gatherer(table.schema, budget).gather_batch(table)


def _measure_graph(graph: GraphsTuple) -> tuple[int, int, int]:
    """Returns the node, edge and graph counts of a tuple."""
    if not isinstance(graph, GraphsTuple):
        # jraph raises this exception type here.
        raise RuntimeError(f"Expected a jraph.GraphsTuple, but got a {type(graph).__name__}.")
    n_node = graph.n_node
    edge_count = 0 if graph.senders is None else len(graph.senders)
    if type(n_node) is np.ndarray and n_node.size == 1:
        return n_node.item(), edge_count, 1
    if isinstance(n_node, dict):
        raise _make_axes_error(f"n_node has the types {list(n_node)}")
    n_node = np.asarray(n_node)
    return n_node.sum().item(), edge_count, n_node.size


def dynamically_batch(
    graphs_tuple_iterator: Iterable[GraphsTuple], n_node: int, n_edge: int, n_graph: int
) -> Iterator[GraphsTuple]:
    """Batches and pads graphs in order, with the same values as jraph's function.

    Like jraph's, it reads one graph ahead, keeps a tuple of several graphs together, and
    points all padding edges at the first padding node. Endpoints and counts are int32.

    Args:
        graphs_tuple_iterator: The graphs, as `jraph.GraphsTuple`s of one or more graphs each.
        n_node: The padded node count of a batch, including at least one padding node.
        n_edge: The padded edge count of a batch.
        n_graph: The padded graph count of a batch, including at least one padding graph.

    Raises:
        RuntimeError: If a graph exceeds the batch size. The graphs before it are yielded first.

    Examples:
        >>> store = jbatch.GraphStore.from_graphs({"num_nodes": n} for n in [4, 3, 3, 5])
        >>> [batch.n_node.tolist() for batch in jbatch.dynamically_batch(iter(store), 11, 1, 4)]
        [[4, 3, 3, 1], [5, 6, 0, 0]]
    """
    budget = Budget(n_node=n_node, n_edge=n_edge, n_graph=n_graph)
    capacity = (budget.n_node - 1, budget.n_edge, budget.n_graph - 1)
    first_id = 0
    for graphs, fits in iterate_next_fit(graphs_tuple_iterator, _measure_graph, capacity):
        if not fits:
            raise RuntimeError(
                f"Found graph bigger than batch size. Graph {first_id} has (nodes, edges, graphs) "
                f"= {_measure_graph(graphs[0])}, but a batch holds at most {capacity}."
            )
        yield _pad_graphs(graphs, first_id, budget)
        first_id += len(graphs)
