"""The loader of items: ids, pairs, labels, negatives, graphs, and heterogeneous sets of them."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.columns.columns import Columns
from jbatch._src.core.axes import ITEMS
from jbatch._src.core.dtypes import Array
from jbatch._src.core.export import export_named_tuple
from jbatch._src.core.validation import check_integer, check_seed
from jbatch._src.formats.graphs import is_graph
from jbatch._src.formats.snapshots import (
    copy_example,
    copy_examples,
    is_materialized,
    iterate_indices,
)
from jbatch._src.gather.gatherer import Gatherer
from jbatch._src.gather.outputs import make_field_outputs, make_ids_output
from jbatch._src.graphs.outputs import make_graph_gatherer
from jbatch._src.graphs.sources import StoredGraphs
from jbatch._src.graphs.store import GraphStore
from jbatch._src.ingest.builder import Builder
from jbatch._src.ingest.data_frames import convert_item_column
from jbatch._src.ingest.leaves import Leaf
from jbatch._src.loader.layouts import GatherLayout, ZippedLayout
from jbatch._src.loader.loader import Loader
from jbatch._src.loader.placement import Sharding, make_placement
from jbatch._src.loader.protocols import OutputMask, Sampler
from jbatch._src.loader.report import Report, count_rows
from jbatch._src.loader.samplers import BinLimits, SamplerPart, describe_weights
from jbatch._src.loader.sources import OutputSpans, StoredSource, ZippedSource
from jbatch._src.sampling.budget import Budget
from jbatch._src.sampling.regular_epochs import RegularEpochs


@export_named_tuple
class ItemBatch(NamedTuple):
    """`B` items of one type, real ones first.

    Attributes:
        items: The columns in the structure of the input, each `[B, ...]` and zero-padded by
            default. A column of graphs is a `Batch`, whose first `B` slots correspond to the rows.
        ids: `int32[B]`, each item's index within its type, and -1 on padding.
    """

    items: Any
    ids: Array

    @property
    def mask(self) -> Array:
        """`bool[B]`, `True` for real items."""
        return self.ids >= 0


def _is_column(value: object) -> bool:
    is_indexable = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return is_indexable and getattr(value, "ndim", 1) > 0 and not isinstance(value, Mapping)


def _read_item_columns(name: str, items: Any) -> tuple[Any, Columns, dict[str, Any]]:
    """Reads the items of one type.

    Args:
        name: The name of `items` in error messages.
        items: One column, a tuple of columns of equal length, or a list of tuples of values.

    Returns:
        The structure of the columns with a name for each, the array columns, and the unread
        graph columns by name.
    """
    items = convert_item_column(name, items)
    is_single_column = _is_column(items) and not isinstance(items, tuple)
    if is_single_column and len(items) and type(items[0]) is tuple:
        rows = list(copy_examples(items))
        tuple_lengths = set(map(len, rows))
        if len(tuple_lengths) > 1:
            raise ValueError(f"The tuples in {name} differ in length: {sorted(tuple_lengths)}.")
        items = tuple(map(list, zip(*rows, strict=True)))
    if isinstance(items, tuple):
        column_by_name = {f"{name}[{index}]": column for index, column in enumerate(items)}
        structure: Any = jax.tree.structure(items, is_leaf=lambda node: node is not items)
        name_tree = structure.unflatten(list(column_by_name))
    else:
        column_by_name = {name: items}
        name_tree = name
    for column_name, column in column_by_name.items():
        if not _is_column(column):
            raise TypeError(
                f"{column_name} must be a column with a length, not a {type(column).__name__}."
            )
    lengths = {column_name: len(column) for column_name, column in column_by_name.items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"Columns must have one length, but their lengths are {lengths}.")
    (count,) = set(lengths.values())
    builder = Builder(ITEMS, [0], is_concatenated=True)
    builder.rows_per_element[ITEMS.name] = [count]
    builder.rows_per_example[ITEMS.name] = np.ones(count, np.int32)
    graph_columns = {}
    for column_name, raw_column in column_by_name.items():
        column = convert_item_column(column_name, raw_column)
        is_store = isinstance(getattr(column, "columns", None), Columns)
        if is_store or (count and is_graph(column[0])):
            graph_columns[column_name] = column
            continue
        values = column
        is_array = hasattr(column, "__array__") or hasattr(column, "buffer_info")
        if not (is_materialized(column) or is_array):
            values = [copy_example(row) for row in iterate_indices(column, range(count))]
        builder.add_leaf(Leaf((column_name,), [values]))
    return name_tree, builder.build(None), graph_columns


def _resolve_column_fills(
    name: str, fill: Any, name_tree: Any, graph_names: list[str]
) -> dict[str, Any]:
    """Returns the padding value of each column that has one, by column name.

    Args:
        name: The name of the items in error messages.
        fill: `ItemLoader`'s `fill` for one type.
        name_tree: The name of the only column, or a tuple of the columns' names.
        graph_names: The names of the graph columns.
    """
    if fill is None:
        return {}
    if not isinstance(name_tree, tuple):
        return {name_tree: fill}
    if not isinstance(fill, tuple):
        array_names = [column_name for column_name in name_tree if column_name not in graph_names]
        if isinstance(fill, Mapping) or np.ndim(fill) or not array_names:
            raise TypeError(
                f"fill must be a tuple with an entry for each column of {name}, or a scalar for "
                f"its array columns, got {fill!r}."
            )
        return dict.fromkeys(array_names, fill)
    if len(fill) != len(name_tree):
        raise ValueError(
            f"fill has {len(fill)} entries, but {name} has {len(name_tree)} columns. Use None for "
            "a column that is padded with zeros."
        )
    return {key: value for key, value in zip(name_tree, fill, strict=True) if value is not None}


def _resolve_type_fills(fill: Any, keys: list[Hashable]) -> Mapping[Hashable, Any]:
    """Returns `fill` by type. `keys` is `[None]` unless the item set is heterogeneous."""
    if keys == [None] or not isinstance(fill, Mapping):
        return dict.fromkeys(keys, fill)
    unknown_keys = [key for key in fill if key not in keys]
    if unknown_keys:
        raise ValueError(f"fill has the unknown type {unknown_keys[0]!r}. Use one of {keys}.")
    return fill


class _ItemType:
    """The items of one type, with a source and a layout that zip its array and graph columns.

    Args:
        name: The name of `items` in error messages.
        items: One column, a tuple of columns of equal length, or a list of tuples of values.
        batch_size: The number of rows in a batch.
        leading_shape: The dimensions that the placement adds in front of each array.
        may_repeat: Whether a batch may hold an item more than once.
        fill: `ItemLoader`'s `fill` for this type.

    Attributes:
        graph_sizes: `int32[G]` for each ragged axis of the graph columns, by `"<column>.<axis>"`.
        graph_budget: The padded length of each of those axes.
    """

    def __init__(
        self,
        name: str,
        items: Any,
        batch_size: int,
        leading_shape: tuple[int, ...],
        may_repeat: bool,
        fill: Any,
    ) -> None:
        self._name_tree, self.columns, graph_columns = _read_item_columns(name, items)
        self._graph_names = list(graph_columns)
        schema = self.columns.schema
        fill_by_name = _resolve_column_fills(name, fill, self._name_tree, self._graph_names)
        outputs = make_field_outputs(schema)
        for column_name in outputs.keys() & fill_by_name.keys():
            fill_value = fill_by_name[column_name]
            outputs[column_name] = outputs[column_name].with_fill(
                fill_value, f"fill for {column_name}"
            )
        # A graph column is `None` until `_combine_blocks` inserts its batch.
        batch_spec = ItemBatch(jax.tree.map(outputs.get, self._name_tree), make_ids_output(schema))
        gatherers: list[Gatherer[Any]] = [
            Gatherer(schema, batch_spec, {ITEMS.name: batch_size}, leading_shape)
        ]
        sources = [StoredSource(self, self._get_output_spans, self.columns.__len__)]
        self.graph_sizes: dict[str, np.ndarray] = {}
        self.graph_budget: dict[str, int] = {}
        for column_name, column in graph_columns.items():
            store = GraphStore.from_graphs(column)
            sizes = store.sizes
            if may_repeat:
                sizes = {axis: np.full(batch_size, sizes[axis].max(initial=0)) for axis in sizes}
            budget = Budget.fit(sizes, batch_size=batch_size, exact=True)
            for axis, axis_sizes in store.sizes.items():
                self.graph_sizes[f"{column_name}.{axis}"] = axis_sizes
                self.graph_budget[f"{column_name}.{axis}"] = budget[axis]
            graph_fill = fill_by_name.get(column_name)
            gatherers.append(
                make_graph_gatherer(store.columns.schema, budget, leading_shape, graph_fill)
            )
            sources.append(StoredGraphs(store).make_source((), 0))
        self.source = ZippedSource(sources, _select_first_source, description=self.columns.__len__)
        layouts = [GatherLayout([gatherer], _get_output_mask) for gatherer in gatherers]
        self.layout = ZippedLayout(layouts, self._combine_blocks, _get_output_mask)

    def _get_output_spans(self, per: object) -> OutputSpans:
        return OutputSpans.from_counts(self.columns.counts[:, 0])

    def _combine_blocks(self, blocks: tuple[Any, ...]) -> ItemBatch:
        batch = blocks[0]
        graphs_by_name = dict(zip(self._graph_names, blocks[1:], strict=True))
        return batch._replace(items=jax.tree.map(graphs_by_name.get, self._name_tree, batch.items))


@dataclass(frozen=True)
class _TypeKey:
    """Wraps a type's key, so that an edge type is one leaf of `per` although it is a tuple."""

    key: Hashable


def _select_first_source(per: object) -> tuple[int, Hashable]:
    return 0, None


def _select_type_source(keys: list[Hashable], per: Any) -> tuple[int, Hashable]:
    key = getattr(per, "key", per)
    if key not in keys:
        raise ValueError(f"Unknown per={key!r}. Use one of {keys}.")
    return keys.index(key), None


def _get_output_mask(batch: Any, per: Any) -> OutputMask:
    item_batch = batch[per.key] if isinstance(batch, dict) else batch
    return OutputMask(item_batch.mask)


def _combine_types(keys: list[Hashable], blocks: tuple[ItemBatch, ...]) -> Any:
    # JAX sorts the keys of a plain dict, and cannot compare strings with tuples.
    return blocks[0] if keys == [None] else OrderedDict(zip(keys, blocks, strict=True))


class ItemLoader[B = ItemBatch](Loader[B]):
    """Yields batches of `batch_size` items in one static shape.

    In a heterogeneous item set, `weights` and `sampler` number the `G` items of all types
    consecutively, in the order of the dict. They and `epoch_size` may repeat an item within a
    batch, so the budget of a graph column then holds `B` copies of its largest graph.

    The type parameter is the batch type: `ItemLoader[dict[str, ItemBatch]]` for a dict of items.

    Args:
        items: One column, a tuple of columns of equal length, or a list of tuples. A column is
            an array, a list or range of numbers, a pandas or Polars series, a `GraphStore` or a
            list of graphs. A data frame with one kind of dtype is one `[G, C]` column. A dict of
            these is a heterogeneous item set: `batch_size` then counts all types together, and
            each batch is a dict, in the same order, with an `ItemBatch` for every type.
        batch_size: `B`, the items on one device. The last batch is filled with masked rows.
        shuffle: Whether each epoch is a new permutation of all items, derived from `seed` and the
            epoch number.
        seed: The random seed, a non-negative integer.
        weights: `float[G]`, the relative sampling frequency of each item. See `GraphLoader`.
        epoch_size: The number of items sampled in an epoch. The default is `G`.
        sampler: A `jbatch.extend.Sampler` that chooses each epoch instead of `shuffle` and
            `weights`. It returns item ids, or a bin of at most `B` ids for each batch.
        fill: The padding value of all array columns, or a tuple with an entry for each column: a
            scalar or a row for an array, a dict by field for graphs, or `None` for zeros. For a
            heterogeneous item set, it may be a dict of these by type.
        sharding: The devices to transfer each batch to. See `GraphLoader`.
        merge_device_axis: Whether arrays are `[devices * B, ...]`, not `[devices, B, ...]`.
            `sharding` may then have any spec, which also applies to the axes after the first.
        stack: The number of steps to stack on a leading axis, for `lax.scan`.
        prefetch: The number of blocks of steps that a thread keeps ready, or 0 for no thread.

    Examples:
        >>> first, last = jbatch.ItemLoader((range(3), range(10, 13)), batch_size=2)
        >>> last.items, last.mask
        ((array([2, 0]), array([12,  0])), array([ True, False]))
    """

    def __init__(
        self,
        items: Any,
        *,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        weights: ArrayLike | None = None,
        epoch_size: int | None = None,
        sampler: Sampler | None = None,
        fill: Any = None,
        sharding: Sharding = None,
        merge_device_axis: bool = False,
        stack: int | None = None,
        prefetch: int = 0,
    ) -> None:
        placement = make_placement(sharding, stack, merge_device_axis)
        batch_size = check_integer("batch_size", batch_size)
        order: dict[str, Any] = {"shuffle": bool(shuffle), "seed": check_seed(seed)}
        items_by_type = dict(items) if isinstance(items, Mapping) else {None: items}
        keys = list(items_by_type)
        if not keys:
            raise ValueError("items is an empty dict, but needs at least one type.")
        may_repeat = any(option is not None for option in (weights, epoch_size, sampler))
        fill_by_type = _resolve_type_fills(fill, keys)
        leading_shape = placement.leading_shape
        item_types = []
        for key, type_items in items_by_type.items():
            name = "items" if key is None else f"items[{key!r}]"
            item_types.append(
                _ItemType(
                    name, type_items, batch_size, leading_shape, may_repeat, fill_by_type.get(key)
                )
            )
        has_graphs = any(item_type.graph_budget for item_type in item_types)
        if merge_device_axis and has_graphs:
            raise ValueError(
                "merge_device_axis=True cannot apply to a column of graphs, whose indices are "
                "local to one device's batch. Remove merge_device_axis=."
            )
        offsets = np.cumsum([0, *(len(item_type.columns) for item_type in item_types)]).tolist()
        id_ranges = list(map(range, offsets, offsets[1:])) if len(keys) > 1 else None
        epoch_sampler = RegularEpochs(
            offsets[-1], batch_size, weights=weights, epoch_size=epoch_size, **order
        )
        order |= describe_weights(epoch_sampler.weights, epoch_sampler.epoch_size)
        planned_sampler = SamplerPart(epoch_sampler, {"batch_size": batch_size}, order)
        get_limits = partial(BinLimits.from_count, offsets[-1], batch_size)
        planned_sampler = planned_sampler.with_user_sampler(sampler, get_limits)
        sources = [item_type.source for item_type in item_types]
        source = ZippedSource(sources, partial(_select_type_source, keys), id_ranges)
        layouts = [item_type.layout for item_type in item_types]
        layout = ZippedLayout(layouts, partial(_combine_types, keys), _get_output_mask)
        self._item_types = item_types
        self._offsets = offsets
        self._batch_size = batch_size
        super().__init__(source, planned_sampler, layout, placement, prefetch)

    def report(self) -> Report:
        """Returns the padding statistics of epoch 0, for the items and for each graph column.

        In a heterogeneous item set, the budget of the items is `batch_size` for each type.

        Examples:
            >>> jbatch.ItemLoader(range(3), batch_size=2).report().fill
            {'n_item': 0.75}
        """
        item_count = self._offsets[-1]
        sizes = {ITEMS.name: np.ones(item_count, np.int32)}
        budget: dict[str, int] = {}
        sizes_by_id = []
        for item_type, start in zip(self._item_types, self._offsets, strict=False):
            sizes |= item_type.graph_sizes
            budget |= item_type.graph_budget
            pad_widths = (start, item_count - start - len(item_type.columns))
            sizes_by_id += [np.pad(counts, pad_widths) for counts in item_type.graph_sizes.values()]
        budget[ITEMS.name] = self._batch_size * len(self._item_types)
        return Report._from_counts(
            count_rows(self.epoch(0).schedule, np.array(sizes_by_id), [budget]),
            sizes=sizes,
            budgets=[budget],
            skipped=np.zeros(0, np.int64),
            noun="item",
        )

    def predict(self, fn: Callable[[B], Any], per: Any = None, *, missing: Any = None) -> Any:
        """Calls `fn` on every batch, and returns its outputs in the items' order, unpadded.

        Args:
            fn: Takes a batch, and returns a pytree of `[B, ...]`.
            per: For a heterogeneous item set, the type whose rows `fn` returns.
            missing: Unused, since no item is skipped.
        """
        return super().predict(fn, _TypeKey(per))
