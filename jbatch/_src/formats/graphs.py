"""Reads graphs in any supported format into columns. Every graph entry point uses this module."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jraph import GraphsTuple

from jbatch._src.columns.columns import Columns, ExampleIds
from jbatch._src.core.axes import GRAPHS, Axis, AxisKind
from jbatch._src.core.paths import Path
from jbatch._src.formats.graph_libraries import (
    convert_networkx_graph,
    convert_scipy_matrix,
    is_networkx_graph,
    is_scipy_matrix,
)
from jbatch._src.formats.jraph_tuples import (
    JRAPH_NAMES,
    JraphFormat,
    check_unpadded,
    convert_jraph_dict,
)
from jbatch._src.formats.pyg.reader import AttributeGraphs, collect_attribute_columns
from jbatch._src.ingest.builder import Builder
from jbatch._src.ingest.graph_types import read_format
from jbatch._src.ingest.leaves import is_array, is_rows
from jbatch._src.ingest.options import ReadOptions
from jbatch._src.ingest.stored import copy_strings, make_concatenated_example


class GraphReader:
    """The `Reader` for graphs.

    Args:
        options: The field options that the user passed.
        keeps_padding: Whether a `GraphsTuple` that appears to be padded is read as data, as jraph
            would, instead of raising.
        is_stateful: Whether successive calls to `read` are chunks of one dataset. If so, the axes
            inferred for PyG attributes carry over to later calls.
    """

    def __init__(
        self, options: ReadOptions, *, keeps_padding: bool = False, is_stateful: bool = True
    ) -> None:
        self.options = options
        self._keeps_padding = keeps_padding
        self._is_stateful = is_stateful
        self._is_continuation = False
        self._inferred_axes: dict[Path, str] = {}

    def _make_builder(self, example_ids: ExampleIds) -> Builder:
        builder = Builder(GRAPHS, example_ids, self.options)
        builder.is_continuation = self._is_continuation
        self._is_continuation = self._is_stateful
        return builder

    def read(self, graphs: Sequence[Any], example_ids: ExampleIds | None = None) -> Columns:
        """Returns `graphs` as columns. Errors identify them by `example_ids`, or by index."""
        if example_ids is None:
            example_ids = range(len(graphs))
        if set(map(type, graphs)) != {GraphsTuple}:
            graphs = [
                graph
                for element, example_id in zip(graphs, example_ids, strict=True)
                for graph in _extract_graphs(element, example_id, self.options)
            ]
            if graphs and len(graphs) != len(example_ids):
                example_ids = range(example_ids[0], example_ids[0] + len(graphs))
        if not graphs:
            empty = np.zeros(0, np.int32)
            return read_arrays(GraphsTuple(None, None, empty, empty, None, empty, empty), {})
        builder = self._make_builder(example_ids)
        is_jraph = [isinstance(graph, GraphsTuple) for graph in graphs]
        if not any(is_jraph):
            inferred_axes = self._inferred_axes if self._is_stateful else {}
            pyg_graphs = AttributeGraphs(
                collect_attribute_columns(graphs), graphs, builder, inferred_axes
            )
            return read_format(pyg_graphs, builder)
        if not all(is_jraph):
            mismatch_index = is_jraph.index(not is_jraph[0])
            raise TypeError(
                f"Graph {example_ids[mismatch_index]} and graph {example_ids[0]} are in different "
                "formats. Convert all graphs to one format."
            )
        columns = read_format(JraphFormat(graphs, builder), builder)
        if builder.rows_per_example and len(columns) and not self._keeps_padding:
            check_unpadded(columns, builder)
        return columns

    def read_columns(self, columns: Columns, first_example_id: int = 0) -> Columns:
        """Re-reads `columns` with `self.options` merged over the field specs in its schema.

        Error messages number the graphs from `first_example_id`.
        """
        if not len(columns):
            return columns
        options = self.options.with_inherited(columns.schema.field_specs)
        example_ids = range(first_example_id, first_example_id + len(columns))
        builder = Builder(GRAPHS, example_ids, options)
        builder.edge_layouts.update(columns.schema.edge_layouts)
        graphs = JraphFormat([make_concatenated_example(columns, options)], builder)
        return copy_strings(read_format(graphs, builder), columns, options)


def read_arrays(
    graphs: GraphsTuple, sizes: Mapping[str, Any], options: ReadOptions | None = None
) -> Columns:
    """Reads an entire dataset whose arrays are already concatenated.

    Args:
        graphs: The concatenated arrays, with indices local to each graph.
        sizes: For each extra axis, `int[G]`, the row count of each graph.
        options: The field options that the user passed.
    """

    def is_leaf(value: object) -> bool:
        return is_rows(value) if type(value) is tuple else is_array(value)

    builder = Builder(GRAPHS, [0], options, is_leaf, is_concatenated=True)
    jraph_format = JraphFormat([graphs], builder)
    for name, row_counts in sizes.items():
        builder.add_axis(Axis(name, AxisKind.EXTRA), [row_counts])
    return read_format(jraph_format, builder)


def is_graph(value: object) -> bool:
    """Returns whether `value` is a `GraphsTuple`, a `Batch`, or a PyG, networkx or scipy graph."""
    return (
        isinstance(value, GraphsTuple)
        or any(hasattr(type(value), name) for name in ("edge_stores", "real_graphs"))
        or is_networkx_graph(value)
        or is_scipy_matrix(value)
    )


def to_graph_collection(graphs: Any) -> Iterable[Any]:
    """Wraps a single graph in a list, since it may be iterable. A collection is unchanged."""
    return [graphs] if is_graph(graphs) or isinstance(graphs, Mapping) else graphs


def _extract_graphs(element: Any, example_id: int, options: ReadOptions) -> list[Any]:
    """Returns the graphs in one input element, each a `GraphsTuple`, a mapping or a PyG object."""
    if is_networkx_graph(element):
        return [convert_networkx_graph(element, example_id, options)]
    if is_scipy_matrix(element):  # Precedes `Mapping`, because the DOK format subclasses `dict`.
        return [convert_scipy_matrix(element, example_id)]
    if isinstance(element, Mapping):
        has_jraph_names = JRAPH_NAMES & element.keys()
        return [convert_jraph_dict(element, example_id) if has_jraph_names else element]
    for unbatch_method in ("to_data_list", "real_graphs"):
        if hasattr(type(element), unbatch_method):
            return getattr(element, unbatch_method)()
    if is_graph(element):
        return [element]
    if type(element) is tuple and len(element) == 2 and isinstance(element[0], Mapping):
        # OGB datasets yield (graph, label), with one label entry per task.
        graph, label = element
        if "y" in graph:
            raise ValueError(f"Graph {example_id} has both a label and the key 'y'. Keep one.")
        label = np.asarray(label)
        return [{**graph, "y": label if label.size == 1 else label[None]}]
    raise TypeError(
        f"Graph {example_id} is a {type(element).__module__}.{type(element).__name__}. Expected a "
        "jraph.GraphsTuple, a PyG Data or HeteroData, a dict, an OGB (dict, label) pair, a "
        "networkx graph or a scipy sparse matrix. For ASE Atoms, use GraphStore.from_atoms."
    )
