"""`collate`, which pads a list of graphs into one batch, and its budget checks."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any, Unpack

import jax
import numpy as np

from jbatch._src.columns.columns import Columns, get_sizes_by_axis
from jbatch._src.columns.rounding import MAX_SAFE_SAMPLE_MAGNITUDE, check_float_rounding
from jbatch._src.core.paths import matches_path
from jbatch._src.core.schema import Schema
from jbatch._src.formats.graphs import GraphReader, to_graph_collection
from jbatch._src.formats.snapshots import copy_examples
from jbatch._src.gather.address_table import AddressTable
from jbatch._src.gather.cached_reader import CachedReader
from jbatch._src.gather.gatherer import copy_to_columns
from jbatch._src.gather.outputs import Fill
from jbatch._src.graphs.batch import Batch
from jbatch._src.graphs.outputs import make_graph_gatherer
from jbatch._src.ingest.options import ReadKeywords, ReadOptions, to_name_tuple
from jbatch._src.sampling.buckets import check_budgets
from jbatch._src.sampling.budget import Budget
from jbatch._src.sampling.sizes import MAX_NODES, SizeTable
from jbatch._src.sampling.standard_lengths import BudgetError, round_up_budget

_CACHE_SIZE = 64
# The keys of a graph that become endpoints and counts, which every batch has.
_STRUCTURAL_KEYS = ("edge_index", "num_nodes", "senders", "receivers", "n_node", "n_edge")


@lru_cache(maxsize=_CACHE_SIZE)
def compute_capacity(schema: Schema, budget: Budget) -> np.ndarray:
    """Returns `int64[A]`, the maximum number of real rows on each axis under `budget`."""
    empty_sizes = get_sizes_by_axis(schema, Columns.create_empty(schema).counts)
    ragged_capacity = SizeTable.from_mapping(empty_sizes).get_capacity(budget)
    return np.append(ragged_capacity, budget.n_graph - 1)


def _expand_budget(minimum: Mapping[str, int], table: AddressTable) -> Budget:
    """Returns `minimum`, with each axis that `table` overflows rounded up to a standard length."""
    *ragged_axes, graph_axis = table.schema.axes
    *row_counts, graph_count = table.counts.sum(axis=0).tolist()
    required = {
        axis.name: row_count + axis.reserved
        for axis, row_count in zip(ragged_axes, row_counts, strict=True)
    }
    if table.schema.pair_fields or MAX_NODES in minimum:
        required[MAX_NODES] = int(table.count_nodes().max(initial=1))
    required[graph_axis.name] = graph_count + 1
    return round_up_budget(minimum, required)


def check_fits_budget(
    table: AddressTable, budget: Budget, other_tables: Iterable[AddressTable] = ()
) -> None:
    """Checks that a set of graphs fits in one batch.

    Args:
        table: The graphs to check.
        budget: The padded lengths.
        other_tables: Further sets of graphs that the suggested budget must also fit.

    Raises:
        BudgetError: If `table` exceeds `budget`. The error carries a sufficient budget.
    """

    def make_error(message: str) -> BudgetError:
        sufficient = reduce(_expand_budget, (table, *other_tables), budget)
        return BudgetError(f"{message} {sufficient} is sufficient.", sufficient)

    totals = table.counts.sum(axis=0)
    capacity = compute_capacity(table.schema, budget)
    is_exceeded = totals > capacity
    if is_exceeded.any():
        index = is_exceeded.argmax()
        axis = table.schema.axes[index].name
        required = totals[index] + budget[axis] - capacity[index]
        raise make_error(
            f"These {totals[-1]} graphs have {totals[index]} rows on {axis}, but {axis}="
            f"{budget[axis]} holds at most {capacity[index]}. Use {axis} >= {required}, or pass "
            "fewer graphs."
        )
    if MAX_NODES in budget:
        node_counts = table.count_nodes()
        max_count = node_counts.max(initial=0)
        if max_count > budget[MAX_NODES]:
            raise make_error(
                f"Graph {node_counts.argmax()} has {max_count} nodes, but {MAX_NODES}="
                f"{budget[MAX_NODES]}. Use {MAX_NODES} >= {max_count}."
            )


# Keyed by the `repr` of the read options, which may contain unhashable values.
_READER_CACHE: dict[str, CachedReader] = {}
_get_cached_gatherer = lru_cache(maxsize=_CACHE_SIZE)(make_graph_gatherer)


def _count_slots(budget: Budget) -> int:
    """Returns the rows of all axes of `budget`, plus its pairs of nodes if it has `max_nodes`."""
    return sum(budget.values()) + budget.n_graph * budget.get(MAX_NODES, 0) ** 2


def _select_budget(table: AddressTable, budgets: Sequence[Budget]) -> Budget:
    """Returns the smallest of `budgets` that holds `table`, or raises the largest one's error."""
    if len(budgets) > 1:
        budgets = sorted(budgets, key=_count_slots)
    *smaller_budgets, largest_budget = budgets
    for budget in smaller_budgets:
        with suppress(BudgetError):
            check_fits_budget(table, budget)
            return budget
    check_fits_budget(table, largest_budget)
    return largest_budget


@lru_cache(maxsize=_CACHE_SIZE)
def _check_included_fields(schema: Schema, included: tuple[str, ...]) -> None:
    """Raises unless each name in `included` is structural or matches a field of `schema`."""
    for name in included:
        is_field = any(matches_path(name, field.path) for field in schema.fields)
        if not is_field and name not in _STRUCTURAL_KEYS:
            raise ValueError(
                f"include_keys names {name!r}, but no graph has such a numeric field. Add it to "
                "the graphs, or remove it from include_keys."
            )


def _make_read_options(options: ReadKeywords, included: tuple[str, ...] | None) -> ReadOptions:
    return replace(ReadOptions.from_keywords(**options), included=included)


def _read_graphs(
    graphs: Iterable[Any], options: ReadKeywords, included: tuple[str, ...] | None
) -> AddressTable:
    """Returns the address table of a store or of any iterable of graphs."""
    columns = getattr(graphs, "columns", None)
    if isinstance(columns, Columns):
        read_options = _make_read_options(options, included)
        if read_options:
            columns = GraphReader(read_options).read_columns(columns)
        columns.check_device_values()
        return AddressTable.from_columns(columns)
    key = repr((options, included))
    reader = _READER_CACHE.get(key)
    if reader is None:
        if len(_READER_CACHE) > _CACHE_SIZE:
            _READER_CACHE.clear()
        reader = CachedReader(GraphReader(_make_read_options(options, included), is_stateful=False))
        _READER_CACHE[key] = reader
    if type(graphs) is list:
        return reader.read(graphs)
    return reader.read(list(copy_examples(to_graph_collection(graphs))))


@lru_cache(maxsize=_CACHE_SIZE)
def _has_float64_field(schema: Schema) -> bool:
    return any(field.dtype == np.float64 for field in schema.fields)


def _check_label_rounding(batch: Batch, table: AddressTable) -> None:
    """Raises if float32 cannot distinguish the float64 labels of the graphs in `table`."""
    if (
        len(table.counts) > 1
        and _has_float64_field(table.schema)
        and any(
            leaf.dtype == np.float64 and (abs(leaf) > MAX_SAFE_SAMPLE_MAGNITUDE).any()
            for leaf in jax.tree.leaves(batch.graph.globals)
        )
    ):
        check_float_rounding(copy_to_columns(table), is_sample=True)


def collate(
    graphs: Iterable[Any],
    budget: Budget | Sequence[Budget] | None = None,
    *,
    fill: Fill | None = None,
    include_keys: Sequence[str] | None = None,
    **options: Unpack[ReadKeywords],
) -> Batch:
    """Pads a list of graphs into one batch. Its `ids` are indices into the list.

    Dtypes and tree structure are inferred from these graphs alone. `StaticCollater` and
    `GraphLoader` determine them once for a whole dataset.

    Args:
        graphs: Graphs in any format that `GraphStore.from_graphs` accepts.
        budget: The padded lengths. By default, each axis is rounded up to a standard length, which
            limits how often a jitted function recompiles: 32, 64, 128 and so on for nodes; 256,
            384, 512, 768 and so on for edges and extra axes; and a power of two of real graphs.
            Of a list of budgets, the one with the fewest rows that holds the graphs is used.
        fill: Padding values by field name, each a scalar or a row. Other fields are padded with 0.
        include_keys: The names of the only features to keep, so that other fields of a graph do
            not change the tree structure. Each must match a field. Structural keys, such as
            `edge_index` and `num_nodes`, are always kept and may be listed.
        **options: The read options of `GraphStore.from_graphs`: `axes`, `index_fields`,
            `exclude_keys` and `optional`.

    Raises:
        BudgetError: If the graphs exceed every budget. The error carries a sufficient budget.

    Examples:
        >>> graph = {"num_nodes": 2, "edge_index": [[0], [1]]}
        >>> batch = jbatch.collate([graph, graph], jbatch.Budget(n_node=6, n_edge=4, n_graph=4))
        >>> batch.graph.n_node, batch.graph.receivers
        (array([2, 2, 2, 0], dtype=int32), array([1, 3, 4, 5], dtype=int32))
        >>> jbatch.collate([graph, graph]).graph.n_node
        array([ 2,  2, 28], dtype=int32)
    """
    budgets = None if budget is None else check_budgets(budget)
    included = None if include_keys is None else to_name_tuple(include_keys)
    table = _read_graphs(graphs, options, included)
    if included:
        _check_included_fields(table.schema, included)
    budget = _expand_budget({}, table) if budgets is None else _select_budget(table, budgets)
    if fill is None:
        gatherer = _get_cached_gatherer(table.schema, budget)
    else:
        gatherer = make_graph_gatherer(table.schema, budget, fill=fill)
    batch = gatherer.gather_batch(table)
    _check_label_rounding(batch, table)
    return batch
