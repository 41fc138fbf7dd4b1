"""Reads Arrow tables with one graph or sequence per row, one column at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jraph import GraphsTuple

from jbatch._src.columns.columns import Columns
from jbatch._src.core.axes import ENDPOINTS, GRAPHS
from jbatch._src.core.paths import Path, format_path
from jbatch._src.formats.arrow.columns import Column, make_string_records
from jbatch._src.formats.arrow.sources import iterate_tables
from jbatch._src.formats.graphs import GraphReader
from jbatch._src.formats.jraph_tuples import JRAPH_NAMES, convert_jraph_dict
from jbatch._src.formats.pyg.attribute_names import NODE_KEYS
from jbatch._src.formats.pyg.axis_assignment import STRUCTURE_KEYS, AttributeColumns
from jbatch._src.formats.pyg.offsets import is_index_name
from jbatch._src.formats.pyg.reader import AttributeGraphs
from jbatch._src.formats.sequence_sides import SideOptions
from jbatch._src.formats.sequences import SequenceExample
from jbatch._src.ingest.builder import Builder
from jbatch._src.ingest.graph_types import read_format
from jbatch._src.ingest.leaves import ABSENT, ConcatenatedRows, LeafCollector
from jbatch._src.ingest.options import ReadOptions
from jbatch._src.ingest.reader import Reader

if TYPE_CHECKING:
    import pyarrow as pa

# The parts to which a column with a PyG attribute name can be assigned.
_GRAPH_PARTS = ("nodes", "edges", "globals")
_JRAPH_STRUCTURE = ("n_node", "n_edge", *ENDPOINTS)


def read_tables(reader: Reader, source: Any, bounded: bool) -> Iterator[Columns]:
    """Yields the validated columns of an Arrow source.

    Args:
        reader: The graph or sequence reader, with the read options.
        source: An input for which `is_table` is true.
        bounded: Whether to yield chunks of bounded size. Otherwise one chunk has all examples.
    """
    has_graphs = isinstance(reader, GraphReader)
    example_type_name = "Graph" if has_graphs else "Sequence"
    select_columns = partial(_select_columns, reader.options, has_graphs)
    inferred_layouts: dict[Path, str] = {}
    example_count = 0
    paths_with_values: set[Path] = set()
    tables = iterate_tables(source, select_columns, bounded)
    for table, next_table in pairwise(chain(tables, [None])):
        assert table is not None
        example_ids = range(example_count, example_count + len(table))
        example_count += len(table)
        collector = LeafCollector(example_type_name, example_ids, reader.options)
        converter = _TableConverter(table, collector, paths_with_values, next_table is None)
        if not has_graphs:
            columns = reader.read([converter.to_sequences()], example_ids)
        elif JRAPH_NAMES.intersection(table.column_names):
            columns = reader.read([converter.to_graphs_tuple()], example_ids)
        else:
            builder = Builder(GRAPHS, example_ids, reader.options)
            builder.is_continuation = example_ids.start > 0
            attribute_columns = {None: converter.to_attribute_columns(inferred_layouts)}
            # The empty dicts select the rules for dict examples.
            attributes = AttributeGraphs(
                attribute_columns, [{}] * len(table), builder, inferred_layouts
            )
            columns = read_format(attributes, builder)
        yield converter.attach_strings(columns)
    if not example_count:
        yield reader.read([])


def _select_columns(options: ReadOptions, has_graphs: bool, names: list[str]) -> list[str]:
    """Returns the `names` that `options` does not exclude or that determine graph sizes."""
    if len(set(names)) < len(names):
        raise ValueError(f"Two columns are named {max(names, key=names.count)}. Rename one.")
    required_names: set[str] = set()
    if has_graphs:
        required_names = {*STRUCTURE_KEYS, *_JRAPH_STRUCTURE}
        if "num_nodes" not in names:
            required_names.update(NODE_KEYS)
    # pandas saves the index of a filtered dataframe as columns.
    names = [name for name in names if not name.startswith("__index_level_")]
    return [name for name in names if name in required_names or not options.is_excluded((name,))]


class _TableConverter:
    """Converts a table to the input of another format, with `ConcatenatedRows` as leaves.

    Text columns are collected separately, for `attach_strings`.

    Args:
        table: One example per row.
        collector: Provides the example ids and the read options.
        paths_with_values: The columns that have had a value in any chunk. Updated in place.
        is_last: Whether `table` is the last chunk of the dataset.
    """

    def __init__(
        self, table: pa.Table, collector: LeafCollector, paths_with_values: set[Path], is_last: bool
    ) -> None:
        self._paths_with_values = paths_with_values
        self._is_last = is_last
        self._collector = collector
        self._options = collector.options
        self._columns = {
            name: Column(table[name], (name,), collector) for name in table.column_names
        }
        self._text_columns: dict[str, Column] = {}

    def to_sequences(self) -> SequenceExample:
        """Returns the table as sequences: numeric scalars are globals, the rest token fields."""
        tokens_tree: dict[str, Any] = {}
        globals_tree: dict[str, Any] = {}
        has_sides = bool(isinstance(self._options, SideOptions) and self._options.sides)
        has_tokens = any(
            column.depth and not (column.is_text or column.has_untyped_lists)
            for column in self._columns.values()
        )
        for name, column in self._columns.items():
            if has_tokens and not has_sides and column.has_untyped_lists:
                self._collect_text(column, ("tokens", name))  # Records such as tool calls.
                continue
            is_scalar = not (column.depth or column.is_text or column.get_struct_fields())
            tree = self._read_tree(column, ("tokens", "globals") if is_scalar else ("tokens",))
            if tree is not None:
                destination = globals_tree if is_scalar else tokens_tree
                destination[name] = tree
        return SequenceExample(tokens_tree, globals_tree or None)

    def to_attribute_columns(self, inferred_layouts: dict[Path, str]) -> AttributeColumns:
        """Returns the table as PyG attributes.

        Args:
            inferred_layouts: By field path, the layout inferred from earlier chunks of the
                dataset. Updated in place.
        """
        attributes: AttributeColumns = {}
        for name, column in self._columns.items():
            gives_node_count = name in NODE_KEYS and "num_nodes" not in self._columns
            if name == "edge_index":
                self._check_structure_nulls(column)
                attributes[name] = [column.read_edge_index(inferred_layouts)]
            elif name == "num_nodes":
                self._check_structure_nulls(column)
                has_nulls = column.values.null_count > 0
                attributes[name] = column.to_list() if has_nulls else [column.read_rows()]
            elif gives_node_count and column.is_text:
                self._read_tree(column, _GRAPH_PARTS)
                attributes[name] = column.to_list()  # A list of strings also has one per node.
            elif gives_node_count and column.depth and self._options.is_excluded(("nodes", name)):
                attributes[name] = [column.read_rows()]
            elif _requires_row_values(column):
                attributes[name] = column.to_list()
            elif name not in STRUCTURE_KEYS:
                tree = self._read_tree(column, _GRAPH_PARTS)
                if tree is not None:
                    attributes[name] = [tree]
        return attributes

    def to_graphs_tuple(self) -> GraphsTuple:
        """Returns a table with jraph's column names as a `GraphsTuple`.

        A missing `n_edge` is inferred from `senders`, and missing endpoints are empty.
        """
        parts = {}
        for name, column in self._columns.items():
            if name in _JRAPH_STRUCTURE:
                parts[name] = self._read_structure(column)
            else:
                parts[name] = self._read_tree(column, ())
        graph_count = len(self._collector.example_ids)
        no_edges = ConcatenatedRows(np.zeros(0, np.int32), [0] * graph_count)
        graphs = convert_jraph_dict({"n_edge": 0} | parts, self._collector.example_ids[0])
        is_heterogeneous = isinstance(graphs.n_node, Mapping)
        if "n_edge" in parts:
            n_edge = graphs.n_edge
        else:
            senders = parts.get("senders", {} if is_heterogeneous else no_edges)
            n_edge = jax.tree.map(
                lambda leaf: ConcatenatedRows(np.array(leaf.lengths), [1] * graph_count), senders
            )
        for name in ENDPOINTS:
            defaults = jax.tree.map(lambda _: no_edges, n_edge)
            endpoints = parts.get(name, defaults)
            if is_heterogeneous:
                endpoints = defaults | endpoints
            graphs = graphs._replace(**{name: endpoints})
        return graphs._replace(n_edge=n_edge)

    def attach_strings(self, columns: Columns) -> Columns:
        """Returns `columns` with the text columns that the conversion collected."""
        if not self._text_columns:
            return columns
        (part,) = columns.parts
        strings = make_string_records(self._text_columns)
        return replace(columns, parts=(replace(part, strings=strings),))

    def _read_tree(self, column: Column, candidate_parts: tuple[str, ...]) -> Any:
        """Returns the numeric values of `column`, and collects its text in `_text_columns`.

        Args:
            column: The column to read.
            candidate_parts: The parts to which it can be assigned; text goes to the last.
                Empty if `column.path` already starts with its part.

        Returns:
            `ConcatenatedRows`, a dict of trees for a struct, or `None` if the column is text,
            excluded or absent.
        """
        paths = [(part, *column.path) for part in candidate_parts] or [column.path]
        excludes = self._options.is_excluded
        fields = column.get_struct_fields()
        if fields is not None:
            trees = {
                name: self._read_tree(field, candidate_parts) for name, field in fields.items()
            }
            return {name: tree for name, tree in trees.items() if tree is not None}
        if column.is_text:
            self._collect_text(column, paths[-1])
            return None
        # The exclusion of an entire part cannot be applied until the column's axis is known.
        is_excluded = any(
            excludes(path) and not (candidate_parts and excludes(path[:1])) for path in paths
        )
        if is_excluded:
            return None
        if column.is_all_null and any(map(self._options.is_optional, paths)):
            # Values determine the axis and the row shape, so any chunk with values defines them.
            is_never_present = self._is_last and column.path not in self._paths_with_values
            return column.read_rows() if is_never_present else None
        if column.is_untyped:
            return None
        self._paths_with_values.add(column.path)
        return column.read_rows()

    def _collect_text(self, column: Column, path: Path) -> None:
        """Keeps `column` as the string field at `path`, unless that is excluded."""
        self._paths_with_values.add(column.path)
        if not self._options.is_excluded(path):
            self._text_columns[format_path(path)] = column

    def _check_structure_nulls(self, column: Column) -> None:
        """Raises for a null size or edge list, unless `optional=` allows reading it as empty."""
        if not self._options.is_optional(column.path):
            column.check_no_nulls()

    def _read_structure(self, column: Column) -> Any:
        """Returns a jraph size or endpoint column, as a dict by type if it is a struct."""
        fields = column.get_struct_fields()
        if fields is not None:
            return {name: self._read_structure(field) for name, field in fields.items()}
        if column.path[0] in ENDPOINTS:
            self._check_structure_nulls(column)
            endpoints = column.read_rows()
            return ConcatenatedRows(endpoints.rows, np.maximum(endpoints.lengths, 0).tolist())
        is_struct_field = len(column.path) > 1
        if not is_struct_field:
            self._check_structure_nulls(column)
        sizes = column.read_rows()
        lengths = np.array(sizes.lengths)
        is_invalid = (lengths != 1) & (lengths != ABSENT)
        if is_invalid.any():
            row = int(is_invalid.argmax())
            raise ValueError(
                f"{self._collector.format_example_id(row)} has {lengths[row]} entries in the "
                f"column {format_path(column.path)}, but each row must be one graph."
            )
        if not is_struct_field:
            return sizes
        # A struct has every type in every row, with null for a type that a graph does not have.
        filled_sizes = np.zeros(len(lengths), sizes.rows.dtype)
        filled_sizes[lengths == 1] = sizes.rows
        return ConcatenatedRows(filled_sizes, [1] * len(filled_sizes))


def _requires_row_values(column: Column) -> bool:
    """Returns whether PyG's rule for the column's name depends on the shape of each row's value."""
    if column.is_text or column.is_all_null:
        return False
    name = column.path[-1]
    return (is_index_name(name) and column.depth > 1) or ("batch" in name and not column.depth)
