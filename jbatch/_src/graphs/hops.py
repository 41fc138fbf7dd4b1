"""Trims a batch of sampled neighbourhoods to the nodes and edges within some number of hops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, Protocol

import jax
import numpy as np
from jraph import GraphsTuple

from jbatch._src.core.axes import (
    ENDPOINTS,
    FEATURE_PARTS,
    SIZE_PARTS,
    Axis,
    AxisKind,
    infer_graph_axes,
    map_types,
)
from jbatch._src.core.dtypes import Array
from jbatch._src.core.schema import FieldSpec
from jbatch._src.core.validation import check_integer

# The keys of the arrays that neighbour sampling adds to an axis, and that are -1 on padding.
_INDEX_KEYS = {AxisKind.NODE: ("n_id", "hop"), AxisKind.EDGE: ("e_id", "hop")}


@dataclass(frozen=True)
class HopBounds:
    """The static shapes of a batch from `NeighborLoader` when it is trimmed.

    Attributes:
        lengths: An axis, a hop, and the padded length of that axis up to that hop, for each bound
            in the budget.
        is_disjoint: Whether rows are sorted by seed and then by hop, instead of by hop.
    """

    lengths: tuple[tuple[str, int, int], ...]
    is_disjoint: bool

    def get_length(self, axis: Axis, max_hop: int, untrimmed_length: int) -> int:
        """Returns the padded length of `axis` for the rows up to `max_hop`."""
        if axis.endpoint_axes and max_hop == 0:
            return 0
        bounds = [
            length for name, hop, length in self.lengths if name == axis.name and hop >= max_hop
        ]
        return min([untrimmed_length, *bounds])


class SampledBatch(Protocol):
    """The members of `Batch` that trimming reads."""

    @property
    def graph(self) -> GraphsTuple: ...

    @property
    def graph_mask(self) -> Array: ...

    @property
    def declared(self) -> Any: ...

    def counts(self, axis: str) -> Array: ...

    def mask(self, axis: str) -> Array: ...

    def map_fields(self, function: Callable[[Array, FieldSpec], Array]) -> Any: ...


def _get_hops(batch: SampledBatch, axis: Axis) -> Array | None:
    """Returns the `"hop"` array of `axis`, or `None` if the caller has removed it."""
    features = getattr(batch.graph, FEATURE_PARTS[axis.kind])
    if axis.type is not None and isinstance(features, dict):
        features = features.get(axis.type)
    return features.get("hop") if isinstance(features, dict) else None


def can_trim(batch: SampledBatch) -> bool:
    """Returns whether `batch` is from `NeighborLoader`, and still has the hop of every row."""
    if batch.declared is None or batch.declared.hops is None:
        return False
    for axis in infer_graph_axes(batch.graph.n_node, batch.graph.n_edge):
        hops = _get_hops(batch, axis)
        if hops is None:
            return False
        if axis.endpoint_axes and hops.shape != axis.select_type(batch.graph.senders).shape:
            return False
    return True


@partial(jax.jit, static_argnums=1)
def _find_true_indices(mask: jax.Array, length: int) -> jax.Array:
    """Returns `int32[..., length]`: the indices at which `mask` is `True`, then its last index."""
    if mask.ndim > 1:
        return jax.vmap(lambda step_mask: _find_true_indices(step_mask, length))(mask)
    # Unlike `jax.numpy.nonzero`, this works on a mesh with explicit axes.
    gaps = jax.numpy.zeros(length, np.int32).at[mask.cumsum()].add(1, mode="drop")
    return jax.numpy.minimum(gaps.cumsum(dtype=np.int32), len(mask) - 1)


class RowSelection:
    """The rows of one axis that trimming keeps. Arrays have the leading axes of the batch.

    Args:
        batch: A batch for which `can_trim` holds.
        axis: A node axis or an edge axis.
        max_hop: The last hop to keep.

    Attributes:
        length: The padded length after trimming.
        is_kept: `bool[N]`, whether each untrimmed row is a real row after trimming.
        mask: `bool[length]`, `True` for the real rows after trimming.
        real_count: `int32[1]`, the number of those rows.
    """

    def __init__(self, batch: SampledBatch, axis: Axis, max_hop: int) -> None:
        bounds: HopBounds = batch.declared.hops
        hops = _get_hops(batch, axis)
        assert hops is not None
        self._batch = batch
        self._axis = axis
        self._row_axis = batch.graph_mask.ndim - 1
        self.length = bounds.get_length(axis, max_hop, hops.shape[-1])
        self.is_kept = batch.mask(axis.name) & (hops <= min(max_hop, np.iinfo(hops.dtype).max))
        self._xp: ModuleType = np if isinstance(self.is_kept, np.ndarray) else jax.numpy
        self.real_count = self.is_kept.sum(axis=-1, keepdims=True, dtype=np.int32)
        self.mask = self.real_count > np.arange(self.length, dtype=np.int32)
        # Both stay `None` if the kept rows are the first rows.
        self._source_rows: Array | None = None
        self._kept_counts: Array | None = None
        if bounds.is_disjoint and hops.shape[-1]:
            self._kept_counts = self.is_kept.cumsum(axis=-1, dtype=np.int32)
            if self._xp is np:
                order = np.argsort(~self.is_kept, axis=-1, kind="stable")
                self._source_rows = np.where(
                    self.mask, order[..., : self.length], hops.shape[-1] - 1
                )
            else:
                self._source_rows = _find_true_indices(self.is_kept, self.length)

    def _gather(self, rows: Array, indices: Array) -> Array:
        """Returns the `rows` at `indices`, which may have any shape after the leading axes."""
        if isinstance(rows, np.ndarray) and isinstance(indices, np.ndarray):
            leading_indices = np.indices(indices.shape, sparse=True)[: self._row_axis]
            return rows[(*leading_indices, indices)]
        gather: Callable[..., Array] = partial(jax.numpy.take, axis=0, mode="clip")
        for _ in range(self._row_axis):
            gather = jax.vmap(gather)
        return gather(rows, indices)

    def take_rows(self, rows: Array) -> Array:
        """Returns the `length` trimmed rows of an array with `N` rows."""
        if self._source_rows is None:
            return rows[(*[slice(None)] * self._row_axis, slice(self.length))]
        return self._gather(rows, self._source_rows)

    def restore_rows(self, rows: jax.Array) -> jax.Array:
        """Returns `[N, D]` with `[length, D]` rows at the kept rows. Other rows are arbitrary."""
        if self._kept_counts is None:
            return jax.numpy.pad(rows, [(0, len(self.is_kept) - self.length), (0, 0)])
        return self._gather(rows, self._kept_counts - 1)

    def remap_indices(self, indices: Array) -> Array:
        """Returns the trimmed row of each of `indices`. It is arbitrary for a row not kept."""
        if self._kept_counts is None:
            return indices
        return self._gather(self._kept_counts, indices) - 1

    def count_by_graph(self) -> Array:
        """Returns `int32[G]`, the trimmed rows of each graph slot, including the padding graph."""
        xp = self._xp
        is_real = self._batch.graph_mask
        counts = self.real_count
        if self._kept_counts is not None:
            untrimmed_counts = self._batch.counts(self._axis.name)
            stops = untrimmed_counts.cumsum(axis=-1)
            kept_stops, kept_starts = (
                self._gather(self._kept_counts, xp.maximum(rows - 1, 0)) * (rows > 0)
                for rows in (stops, stops - untrimmed_counts)
            )
            counts = kept_stops - kept_starts
        slots = np.arange(is_real.shape[-1], dtype=np.int32)
        is_padding_graph = is_real.sum(axis=-1, keepdims=True) == slots
        return counts * is_real + (self.length - self.real_count) * is_padding_graph


def trim_to_hops(batch: SampledBatch, hop_count: int) -> Any:
    """Implements `Batch.trim_to_hops`."""
    hop_count = check_integer("hop_count", hop_count, 0)
    if not can_trim(batch):
        raise ValueError(
            "trim_to_hops needs a batch from NeighborLoader, with its 'hop' array for every node "
            "and edge. Call it before merge_types, and keep 'hop' when replacing the features."
        )
    axes = infer_graph_axes(batch.graph.n_node, batch.graph.n_edge)
    selections = {axis.name: RowSelection(batch, axis, hop_count) for axis in axes}
    index_paths = {
        (*axis.get_path(FEATURE_PARTS[axis.kind]), key)
        for axis in axes
        for key in _INDEX_KEYS[axis.kind]
    }

    def trim_field(rows: Array, spec: FieldSpec) -> Array:
        if spec.targets:
            return _remap_seed_rows(rows, batch.mask(spec.axis), spec.targets, selections)
        if spec.axis not in selections:
            return rows
        selection = selections[spec.axis]
        rows = selection.take_rows(rows)
        return _select(selection.mask, rows, -1) if spec.path in index_paths else rows

    def trim_endpoints(side: int, axis: Axis) -> Array:
        edges = selections[axis.name]
        nodes = selections[axis.endpoint_axes[side]]
        endpoints = edges.take_rows(axis.select_type(getattr(batch.graph, ENDPOINTS[side])))
        # Padding edges are spread over the padding nodes in ascending order, so that sorted
        # endpoints stay sorted.
        padding_node_count = (nodes.length - nodes.real_count).clip(1)
        edges_per_node = (edges.length - edges.real_count) // padding_node_count + 1
        padding_indices = np.arange(edges.length, dtype=np.int32) - edges.real_count
        padding_nodes = nodes.real_count + padding_indices // edges_per_node
        return _select(edges.mask, nodes.remap_indices(endpoints), padding_nodes)

    parts = {
        part: map_types(axes, AxisKind.EDGE, partial(trim_endpoints, side))
        for side, part in enumerate(ENDPOINTS)
    }
    for kind, part in SIZE_PARTS.items():
        parts[part] = map_types(axes, kind, lambda axis: selections[axis.name].count_by_graph())
    trimmed = batch.map_fields(trim_field)
    return trimmed._replace(graph=trimmed.graph._replace(**parts))


def _select(mask: Array, values: Array, other_values: Any) -> Array:
    """Returns `where(mask, values, other_values)`, in numpy if `mask` and `values` are."""
    is_numpy = isinstance(mask, np.ndarray) and isinstance(values, np.ndarray)
    return (np if is_numpy else jax.numpy).where(mask, values, other_values)


def _remap_seed_rows(
    rows: Array, mask: Array, targets: tuple[str, ...], selections: dict[str, RowSelection]
) -> Array:
    """Returns the seeds' `"index"` after trimming. Padding seeds point at the first padding node.

    Args:
        rows: `int32[B, ...]`, the untrimmed rows, whose last axis has a column for each target if
            there are several.
        mask: `bool[B]`, `True` for real seeds.
        targets: The node axis of each column.
        selections: The kept rows of each axis.
    """
    trailing_axes = (..., *[None] * (rows.ndim - mask.ndim))
    result = rows
    for column, target in enumerate(targets):
        nodes = selections[target]
        # Only this column's rows are within the target axis.
        is_column = np.arange(len(targets)) == column
        remapped = nodes.remap_indices(rows * is_column)
        remapped = _select(mask[trailing_axes], remapped, nodes.real_count[trailing_axes])
        result = remapped * is_column + result * ~is_column
    return result
