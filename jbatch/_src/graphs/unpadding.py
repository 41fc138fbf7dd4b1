"""Splits a padded batch, or a model's outputs for it, into one entry per real graph."""

from collections.abc import Collection, Mapping
from functools import partial
from math import isqrt
from typing import Any, Protocol

import jax
import numpy as np
from jraph import GraphsTuple

from jbatch._src.columns.examples import annotate_array
from jbatch._src.core.axes import ENDPOINTS, GRAPHS, SIZE_PARTS, Axis, AxisKind, map_types
from jbatch._src.core.dtypes import Array
from jbatch._src.core.paths import format_path
from jbatch._src.core.schema import FieldSpec
from jbatch._src.core.trees import insert_leaf
from jbatch._src.loader.output_rows import broadcast_per, resolve_per_axis, select_real_rows

# The name that `per="pair"` resolves to. It is not a budget axis, but predictions index it as one.
_PAIR_AXIS = "n_pair"


class MaskedBatch(Protocol):
    """The members of `Batch` that identify its real rows."""

    @property
    def axes(self) -> list[str]: ...

    def counts(self, axis: str) -> Array: ...

    def mask(self, axis: str | tuple[str, str]) -> Array: ...


def add_pair_axis(axes: Collection[str]) -> list[str]:
    """Returns the valid values of `per`: `axes`, plus the pair axis for homogeneous graphs."""
    if "n_node" in axes and _PAIR_AXIS not in axes:
        return [*axes, _PAIR_AXIS]
    return list(axes)


def get_mask_and_counts(batch: MaskedBatch, per: object) -> tuple[Array, Array | None]:
    """Returns the mask of the axis `per`, and its row count per graph slot.

    The counts are `None` for the graph axis, which has exactly one row per slot.
    """
    axis = resolve_per_axis(per, add_pair_axis(batch.axes))
    if axis not in batch.axes:
        return batch.mask(("n_node", "n_node")), batch.counts("n_node") ** 2
    return batch.mask(axis), None if axis == GRAPHS.name else batch.counts(axis)


def unpad_outputs(batch: MaskedBatch, outputs: Any, per: Any) -> list[Any]:
    """Returns one numpy pytree per real graph. It implements `Batch.unpad`."""
    treedef: Any
    leaves, treedef = jax.tree.flatten(outputs)
    graph_mask = np.asarray(batch.mask(GRAPHS.name))
    split_leaves = []
    for leaf, leaf_per in zip(leaves, broadcast_per(per, outputs), strict=True):
        mask, counts = get_mask_and_counts(batch, leaf_per)
        entries: Any = select_real_rows(leaf, np.asarray(mask), leaf_per)
        if counts is not None:
            stops = np.asarray(counts)[graph_mask].cumsum()
            entries = np.split(entries, stops)[:-1]
        if mask.ndim > graph_mask.ndim:
            entries = [_reshape_to_square(pair_rows) for pair_rows in entries]
        split_leaves.append(entries)
    return [
        treedef.unflatten([entries[index] for entries in split_leaves])
        for index in range(graph_mask.sum())
    ]


def _reshape_to_square(pair_rows: np.ndarray) -> np.ndarray:
    node_count = isqrt(len(pair_rows))
    return pair_rows.reshape(node_count, node_count, *pair_rows.shape[1:])


class GraphSlicer:
    """Extracts single graphs from a numpy batch without leading axes.

    Args:
        axes: The ragged axes.
        counts: `int32[G]` by axis name, the rows of each graph slot. Includes the graph axis.
        field_specs: The batch's field specs.
        extras: The batch's fields on extra axes and on node pairs.
        presence: `bool[G]` by optional field, whether each graph has a value.
    """

    def __init__(
        self,
        axes: Collection[Axis],
        counts: Mapping[str, np.ndarray],
        field_specs: tuple[FieldSpec, ...],
        extras: Mapping[str, Any],
        presence: Mapping[str, np.ndarray],
    ) -> None:
        self._axes = axes
        self._counts = counts
        self._starts = {
            name: axis_counts.cumsum(dtype=np.int32) - axis_counts
            for name, axis_counts in counts.items()
        }
        self._field_specs = field_specs
        self._extras_specs = [spec for spec in field_specs if _is_in_extras(spec, extras)]
        self._presence = presence

    def slice_field(self, slot: int, rows: np.ndarray, spec: FieldSpec) -> np.ndarray | None:
        """Returns the rows of graph `slot` with graph-local indices, or `None` if absent."""
        if spec.optional and not self._presence[format_path(spec.path)][slot]:
            return None
        row_count = self._counts[spec.axis][slot]
        if spec.second_axis:
            return rows[slot, :row_count, : self._counts[spec.second_axis][slot]]
        start = self._starts[spec.axis][slot]
        rows = rows[start : start + row_count]
        if not spec.targets:
            return rows
        return rows - np.array([self._starts[target][slot] for target in spec.targets])

    def make_graph(self, slot: int, graph: GraphsTuple, extras: Mapping[str, Any]) -> GraphsTuple:
        """Returns graph `slot` in the structure that a store returns.

        Args:
            slot: The graph's index in the batch.
            graph: The batch's graph, with `slice_field` applied to its features. Its endpoints
                and sizes are still those of the batch.
            extras: The batch's extras, with `slice_field` applied.
        """

        def get_nodes(axis: Axis) -> Any:
            nodes = axis.select_type(graph.nodes)
            # A zero-width array is the placeholder for graphs without node features.
            return None if isinstance(nodes, np.ndarray) and nodes.shape[1:] == (0,) else nodes

        def slice_counts(axis: Axis) -> np.ndarray:
            return annotate_array(self._counts[axis.name][slot : slot + 1], self._field_specs)

        def slice_endpoints(side: int, axis: Axis) -> np.ndarray | None:
            endpoints = axis.select_type(getattr(graph, ENDPOINTS[side]))
            spec = FieldSpec((), axis.name, (axis.endpoint_axes[side],), False)
            return self.slice_field(slot, endpoints, spec)

        parts = graph._asdict()
        parts["nodes"] = map_types(self._axes, AxisKind.NODE, get_nodes)
        for kind, part in SIZE_PARTS.items():
            parts[part] = map_types(self._axes, kind, slice_counts)
        for side, part in enumerate(ENDPOINTS):
            parts[part] = map_types(self._axes, AxisKind.EDGE, partial(slice_endpoints, side))
        for spec in self._extras_specs:
            group, key = spec.extras_keys
            parts = insert_leaf(parts, spec.path, extras[group][key])
        return GraphsTuple(**parts)


def _is_in_extras(spec: FieldSpec, extras: Mapping[str, Any]) -> bool:
    group, key = spec.extras_keys
    fields = extras.get(group)
    return isinstance(fields, dict) and key in fields
