"""Collates nested examples into one static shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

import jax
import numpy as np

from jbatch._src.columns.columns import Columns, ExampleIds
from jbatch._src.columns.combining import conform_to_schema
from jbatch._src.columns.rounding import check_float_rounding
from jbatch._src.core.axes import GRAPHS, ITEMS
from jbatch._src.core.dtypes import Array
from jbatch._src.core.export import export_pytree_node
from jbatch._src.core.paths import Path, format_path, matches_path, resolve_path
from jbatch._src.core.schema import Schema
from jbatch._src.core.validation import check_integer
from jbatch._src.formats.graphs import GraphReader, is_graph
from jbatch._src.formats.snapshots import copy_examples, iterate_indices, select_spaced_ids
from jbatch._src.gather.address_table import AddressTable
from jbatch._src.gather.cached_reader import CachedReader
from jbatch._src.gather.gatherer import Gatherer
from jbatch._src.gather.outputs import Fill, make_field_outputs
from jbatch._src.graphs.batch import Batch
from jbatch._src.graphs.collate import check_fits_budget
from jbatch._src.graphs.outputs import make_graph_gatherer
from jbatch._src.ingest.builder import Builder
from jbatch._src.ingest.concatenation import concatenate_converted, to_single_row
from jbatch._src.ingest.null_fields import extend_schema
from jbatch._src.ingest.options import ReadKeywords, ReadOptions, to_name_tuple
from jbatch._src.ingest.reader import read_single_examples
from jbatch._src.sampling.budget import Budget, check_budget
from jbatch._src.sampling.standard_lengths import BudgetError, round_up_budget

_MAX_SCHEMA_EXAMPLES = 256


def _is_dict_graph(tree: object, is_root: bool = False) -> bool:
    """Returns whether `tree` is a dict with a graph's keys. `is_root` marks a whole example."""
    if not isinstance(tree, Mapping):
        return False
    has_graph_key = any(
        key in ("edge_index", "senders", "n_node", "num_nodes")
        or (key == "pos" and is_root)
        or (isinstance(key, tuple) and _is_dict_graph(value))
        for key, value in tree.items()
    )
    return has_graph_key and not any(map(is_graph, tree.values()))


class _NestedBuilder(Builder):
    """A `Builder` for examples that nest fixed-shape arrays and graphs. It leaves graphs unread.

    Args:
        example_ids: The id of each example in error messages.
        detects_dict_graphs: Whether a dict with a graph's keys is a graph, or only its arrays.

    Attributes:
        graphs: By dotted path, the path and the graph that each example has there.
    """

    def __init__(self, example_ids: ExampleIds, detects_dict_graphs: bool) -> None:
        super().__init__(ITEMS, example_ids)
        self._detects_dict_graphs = detects_dict_graphs
        self.graphs: dict[str, tuple[Path, Sequence[Any]]] = {}

    def add_subtree(
        self, path: Path, trees: Sequence[Any], parents: Sequence[Any] | None = None
    ) -> Any:
        first = trees[0]
        if is_graph(first) or (self._detects_dict_graphs and _is_dict_graph(first, not path)):
            self.graphs[format_path(path)] = path, trees
            return format_path(path)
        if isinstance(first, Mapping) and type(first) is not dict:
            trees = [dict(tree) if isinstance(tree, Mapping) else tree for tree in trees]
        elif type(first) is list and len({isinstance(item, str) for item in first}) > 1:
            return self.add_pytree_node(path, first, trees)
        return super().add_subtree(path, trees, parents)

    def pop_strings(self) -> dict[str, list[Any]]:
        """Removes the leaves that hold text, and returns their values."""
        names = [name for name, leaf in self.leaf_by_name.items() if leaf.is_text]
        return {name: list(self.leaf_by_name.pop(name).values) for name in names}

    def stack_arrays(self) -> Columns:
        """Returns the arrays as columns with one row per example."""
        for leaf in self.get_numeric_leaves():
            leaf.values = [concatenate_converted(self, leaf, to_single_row)]
        columns = self.build({leaf.name: leaf.name for leaf in self.get_numeric_leaves()})
        columns.check_device_values(self.example_ids)
        return columns


@export_pytree_node
@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Collated:
    """Nested examples as one pytree of fixed shape.

    Attributes:
        data: The structure of one example. An array gains a leading axis of `B` rows,
            a graph becomes a `Batch`, and a string is omitted.
        mask: `bool[B]`, `True` for real examples.
        strings: The strings of the real examples, by dotted path. They are not part of the
            pytree, so `jit` accepts the batch and ignores them.
    """

    data: Any
    mask: Array
    strings: Mapping[str, list[Any]] = field(default_factory=dict)

    def tree_flatten(self) -> tuple[tuple[Any, Any], None]:
        return (self.data, self.mask), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any, Any]) -> Collated:
        return cls(*children)


class StaticCollater:
    """Turns lists of nested examples into `Collated` batches that all have one shape.

    It can be a torch `collate_fn`. Examples may nest dicts, named tuples, tuples, lists,
    numbers, arrays of fixed shape, graphs and strings.

    Args:
        examples: The dataset, or a subset. Up to 256 are read to infer the structure and
            dtypes. A later value that those cannot hold exactly is an error.
        budget: The padded lengths of every graph in an example. Arrays then have
            `budget.n_graph` rows, so that they correspond to the graph slots. With a budget, a
            dict that has `edge_index`, `senders`, `n_node` or `num_nodes` is a graph too, as
            is a whole example that has `pos`.
        batch_size: Instead of a budget, the number of rows for examples without graphs.
        follow_batch: Graph fields `k` for which to add `extras[axis]["k_batch"]`, each row's
            graph slot, and `extras["n_graph"]["k_ptr"]`, each slot's first row.
        fill: A padding value by dotted path, such as `"label"` or `"graph.nodes.x"`.
        **options: The options of `GraphStore.from_graphs`, for every graph in an example.

    Examples:
        >>> examples = [{"x": [1.0, 2.0], "name": "a"}, {"x": [3.0, 4.0], "name": "b"}]
        >>> batch = jbatch.StaticCollater(examples, batch_size=3)(examples)
        >>> batch.data["x"].tolist(), batch.mask.tolist(), batch.strings
        ([[1.0, 2.0], [3.0, 4.0], [0.0, 0.0]], [True, True, False], {'name': ['a', 'b']})
    """

    def __init__(
        self,
        examples: Any,
        budget: Budget | None = None,
        *,
        batch_size: int | None = None,
        follow_batch: Sequence[str] | None = None,
        fill: Fill | None = None,
        **options: Unpack[ReadKeywords],
    ) -> None:
        if (budget is None) == (batch_size is None) or not len(examples):
            raise ValueError("StaticCollater needs some examples, and a budget or a batch_size.")
        read_options = ReadOptions.from_extra_keywords(StaticCollater.__init__, options)
        sample_ids = select_spaced_ids(len(examples), _MAX_SCHEMA_EXAMPLES)
        builder = _NestedBuilder(sample_ids, budget is not None)
        sample = list(copy_examples(iterate_indices(examples, sample_ids)))
        self._name_tree = builder.add_subtree((), sample)
        if budget is None and builder.graphs:
            raise ValueError(
                "These examples hold graphs, which need a budget, such as "
                "Budget.fit(GraphStore.from_graphs(graphs).sizes, batch_size=32)."
            )
        self._budget = None if budget is None else check_budget(budget)
        self._row_count = (
            check_integer("batch_size", batch_size) if budget is None else budget["n_graph"]
        )
        self._follow_batch = to_name_tuple(follow_batch)
        is_sample = len(sample_ids) < len(examples)
        arrays = builder.stack_arrays()
        check_float_rounding(arrays, is_sample)
        self._array_schema = arrays.schema

        # For each path, the name of its graph (`None` for an array) and its field name there.
        location_by_path: dict[Path, tuple[str | None, str]] = {
            array_field.path: (None, array_field.name) for array_field in self._array_schema.fields
        }
        self._graph_readers: dict[str, CachedReader] = {}
        graph_schemas = {}
        for name, (path, graphs) in builder.graphs.items():
            reader = GraphReader(read_options)
            read_options.field_log.start_dataset()
            columns = read_single_examples(reader, graphs, sample_ids)
            columns.check_device_values(sample_ids)
            check_float_rounding(columns, is_sample)
            schema = extend_schema(columns.schema, read_options.field_log)
            graph_schemas[name] = schema
            self._graph_readers[name] = CachedReader(reader, schema)
            for graph_field in schema.fields:
                location_by_path[path + graph_field.path] = name, graph_field.name
        fills: dict[str | None, dict[str, Any]] = {name: {} for name in (None, *graph_schemas)}
        for key, value in (fill or {}).items():
            graph_name, field_name = location_by_path[resolve_path(key, location_by_path, "fill=")]
            fills[graph_name][field_name] = value

        outputs = make_field_outputs(self._array_schema, fills[None])
        self._array_gatherer: Gatherer[Any] = Gatherer(
            self._array_schema, outputs, {ITEMS.name: self._row_count}
        )
        self._graph_gatherers = {}
        for name, schema in graph_schemas.items():
            assert self._budget is not None
            check_fits_budget(AddressTable.from_columns(Columns.create_empty(schema)), self._budget)
            gatherer = make_graph_gatherer(schema, self._budget, fill=fills[name])
            self._graph_gatherers[name] = gatherer

    def __call__(self, examples: Sequence[Any]) -> Collated:
        """Collates a list of examples. An empty list gives a padding-only batch."""
        if isinstance(examples, Mapping):
            raise TypeError("A collater takes a list of examples, not one example.")
        examples = list(copy_examples(examples))
        if len(examples) > self._row_count and not self._graph_readers:
            message = f"{len(examples)} examples do not fit a batch of {self._row_count} rows."
            if self._budget is None:
                raise ValueError(message)
            raise BudgetError(message, round_up_budget(self._budget, {GRAPHS.name: len(examples)}))
        builder = self._collect_examples(examples)
        strings = builder.pop_strings()

        address_tables = {}
        for name, reader in self._graph_readers.items():
            path, graphs = builder.graphs.get(name, ((), []))
            address_tables[name], graph_strings = reader.read_with_strings(graphs)
            strings |= {format_path((*path, key)): texts for key, texts in graph_strings.items()}
        for address_table in address_tables.values():
            assert self._budget is not None
            check_fits_budget(address_table, self._budget, address_tables.values())

        leaf_by_name = {}
        schema = self._array_schema
        if schema.fields:
            arrays = builder.stack_arrays() if examples else Columns.create_empty(schema)
            arrays = conform_to_schema(arrays, schema, builder.example_ids)
            leaf_by_name = self._array_gatherer.gather_batch(AddressTable.from_columns(arrays))
        for name, address_table in address_tables.items():
            batch = self._graph_gatherers[name].gather_batch(address_table)
            if self._follow_batch:
                batch = self._add_follow_batch_fields(batch, address_table.schema)
            leaf_by_name[name] = batch
        data = jax.tree.map(leaf_by_name.__getitem__, self._name_tree)
        return Collated(data, np.arange(self._row_count) < len(examples), strings)

    def _collect_examples(self, examples: list[Any]) -> _NestedBuilder:
        """Returns a builder that holds `examples`, which must have the expected structure."""
        builder = _NestedBuilder(range(len(examples)), self._budget is not None)
        name_tree = builder.add_subtree((), examples) if examples else self._name_tree
        if name_tree != self._name_tree:
            mismatched = set(jax.tree.leaves(name_tree)) ^ set(jax.tree.leaves(self._name_tree))
            builder.stack_arrays()  # Raises a more specific error if the examples are inconsistent.
            raise ValueError(
                f"Example 0 differs in {sorted(mismatched) or 'its containers'} from the examples "
                "that the collater was made with."
            )
        return builder

    def _add_follow_batch_fields(self, batch: Batch, schema: Schema) -> Batch:
        """Returns `batch` with `k_batch` and `k_ptr` in `extras` for each `k` of `follow_batch`."""
        extras = {axis: dict(fields) for axis, fields in (batch.extras or {}).items()}
        for graph_field in schema.fields:
            axis = schema.axes[schema.axis_index_by_name[graph_field.axis]]
            for key in self._follow_batch:
                if not matches_path("senders" if key == "edge_index" else key, graph_field.path):
                    continue
                counts = np.ones_like(batch.ids) if axis == GRAPHS else batch.counts(axis.name)
                extras.setdefault(axis.name, {})[f"{key}_batch"] = batch.graph_of(axis.name)
                offsets_key = format_path(axis.get_path(f"{key}_ptr")[::-1])
                offsets = counts.cumsum(dtype=np.int32) - counts
                extras.setdefault(GRAPHS.name, {})[offsets_key] = offsets
        return batch._replace(extras=extras or None)
