"""Reads one graph from a table with a row per edge, and an optional table with a row per node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jraph import GraphsTuple

from jbatch._src.columns.columns import Columns
from jbatch._src.core.paths import format_path
from jbatch._src.formats.arrow.columns import Column
from jbatch._src.formats.arrow.node_ids import encode_node_ids, number_nodes
from jbatch._src.formats.arrow.sources import is_pandas_dataframe, iterate_tables, to_table_source
from jbatch._src.formats.graphs import read_arrays
from jbatch._src.ingest.leaves import LeafCollector
from jbatch._src.ingest.options import ReadOptions
from jbatch._src.ingest.stored import add_strings

if TYPE_CHECKING:
    import pyarrow as pa


def read_edge_table(
    edges: Any,
    nodes: Any,
    *,
    source: str,
    target: str,
    node_id: str,
    undirected: bool,
    options: ReadOptions,
) -> Columns:
    """Returns the columns of `GraphStore.from_edge_table`, which describes the arguments."""
    if source == target:
        raise ValueError(f"source= and target= both name {source!r}. Name two different columns.")
    edge_table = _Table(edges, "edges", {"source": source, "target": target}, options)
    node_table = None if nodes is None else _Table(nodes, "nodes", {"node_id": node_id}, options)
    node_ids, senders, receivers = number_nodes(
        edge_table.id_columns, node_table.id_columns if node_table else {}
    )
    edge_rows = None
    if undirected:
        reversed_rows = (senders != receivers).nonzero()[0]
        edge_rows = np.concatenate([np.arange(len(senders)), reversed_rows])
        reversed_senders = receivers[reversed_rows]
        receivers = np.concatenate([receivers, senders[reversed_rows]])
        senders = np.concatenate([senders, reversed_senders])
    strings = encode_node_ids(node_ids, format_path(("nodes", node_id)))
    graph = GraphsTuple(
        nodes=node_table.read_fields(None, strings) if node_table else None,
        edges=edge_table.read_fields(edge_rows, strings),
        senders=senders,
        receivers=receivers,
        globals=None,
        n_node=np.array([len(node_ids)]),
        n_edge=np.array([len(senders)]),
    )
    options.check_spelling()
    return add_strings(read_arrays(graph, {}).narrow_dtypes(), [strings])


class _Table:
    """The edge table or the node table.

    Args:
        source: Any input of `from_arrow`.
        part: `"edges"` or `"nodes"`.
        id_names: The names of the id columns, by the option that gives each.
        options: Names the columns to exclude.

    Attributes:
        id_columns: The id columns by name, in the order of `id_names`.
    """

    def __init__(
        self, source: Any, part: str, id_names: dict[str, str], options: ReadOptions
    ) -> None:
        self._part = part
        self._options = options
        self._id_names = list(id_names.values())
        self._all_names: list[str] = []
        table = self._read_table(source)
        for option, name in id_names.items():
            if name not in table.column_names:
                raise ValueError(
                    f"{option}={name!r} is not a column of {part}, which has {self._all_names}. "
                    f"Pass the name of the id column as {option}=."
                )
        self.id_columns = {name: table[name] for name in self._id_names}
        self._collector = LeafCollector(part.removesuffix("s").title(), range(len(table)), options)
        self._columns = {
            name: Column(table[name], (name,), self._collector)
            for name in self._select_columns(table.column_names)
            if name not in self._id_names
        }

    def _select_columns(self, names: Sequence[str]) -> list[str]:
        if len(set(names)) < len(names):
            raise ValueError(f"Two columns are named {max(names, key=names.count)}. Rename one.")
        # pandas saves the index of a filtered dataframe as columns.
        names = [name for name in names if not name.startswith("__index_level_")]
        self._all_names = self._all_names or names
        return [
            name
            for name in names
            if name in self._id_names or not self._options.is_excluded((self._part, name))
        ]

    def _read_table(self, source: Any) -> pa.Table:
        if is_pandas_dataframe(source):
            index_names = set(source.index.names) & set(self._id_names) - set(source.columns)
            source = source.reset_index(sorted(index_names)) if index_names else source
        source = to_table_source(source, "from_edge_table")
        import pyarrow as pa

        for table in iterate_tables(source, self._select_columns, bounded=False):
            return table
        return pa.table({name: pa.nulls(0) for name in self._all_names})

    def read_fields(self, rows: np.ndarray | None, strings: dict[str, Any]) -> Any:
        """Returns the numeric columns as a dict of arrays, or `None` if there are none.

        Args:
            rows: `int[N]`, the table row of each row of the fields, or `None` for all in order.
            strings: Receives each text column as a list, by dotted path.
        """
        return self._read_columns(self._columns, rows, strings) or None

    def _read_columns(
        self, columns: dict[str, Column], rows: np.ndarray | None, strings: dict[str, Any]
    ) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for name, column in columns.items():
            path = (self._part, *column.path)
            struct_fields = column.get_struct_fields()
            if column.is_untyped or self._options.is_excluded(path):
                continue
            if struct_fields is not None:
                fields[name] = self._read_columns(struct_fields, rows, strings)
            elif column.is_text:
                values = column.values if rows is None else column.values.take(rows)
                strings[format_path(path)] = Column(values, path, self._collector).to_list()
            else:
                array = self._read_array(column)
                fields[name] = array if rows is None else array[rows]
        return fields

    def _read_array(self, column: Column) -> np.ndarray:
        """Returns a row for each cell of `column`, which has numbers, lists of them, or times."""
        import pyarrow as pa

        values = column.values
        name = format_path(column.path)
        format_row = self._collector.format_example_id
        if values.null_count:
            raise ValueError(
                f"{format_row(values.is_null().to_numpy().argmax())} has a null in the column "
                f"{name}. Fill the nulls, or exclude the column with exclude_keys=[{name!r}]."
            )
        types = pa.types
        predicates = (types.is_integer, types.is_floating, types.is_timestamp, types.is_date)
        if any(predicate(values.type) for predicate in predicates):
            return values.to_numpy()
        cells = column.read_rows()
        if not column.depth:
            return cells.rows
        lengths = np.array(cells.lengths)
        is_mismatched = lengths != lengths[0]
        if is_mismatched.any():
            row = int(is_mismatched.argmax())
            raise ValueError(
                f"{format_row(row)} has {lengths[row]} values in the column {name}, but "
                f"{format_row(0).lower()} has {lengths[0]}. Pad the lists to one length, or "
                f"exclude the column with exclude_keys=[{name!r}]."
            )
        return cells.rows.reshape(len(lengths), lengths[0], *cells.rows.shape[1:])
