"""Copies of a batch with more or less padding, on which `check_padding` evaluates a loss."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from jbatch._src.core.axes import ENDPOINTS, GRAPHS, Axis, AxisKind, map_types
from jbatch._src.core.paths import PAIRS
from jbatch._src.graphs.batch import Batch


def _resize_dense_width(batch: Batch, margin: int) -> Batch:
    """Returns a batch whose dense width is its largest graph's node count plus `margin`."""
    node_counts = sum(jax.tree.leaves(batch.graph.n_node)) * batch.graph_mask
    width = int(np.max(node_counts, initial=1)) + margin

    def resize_pairs(pairs: np.ndarray) -> np.ndarray:
        # The last slot is always padding, so it contains the fill value.
        resized = np.full((len(pairs), width, width, *pairs.shape[3:]), pairs[-1, 0, 0])
        overlap = min(width, pairs.shape[1])
        resized[:, :overlap, :overlap] = pairs[:, :overlap, :overlap]
        return resized

    metadata = batch.declared
    assert metadata is not None
    if batch.extras and batch.pairs:
        resized_pairs = jax.tree.map(resize_pairs, batch.pairs)
        batch = batch._replace(extras=batch.extras | {PAIRS: resized_pairs})
    return batch._replace(declared=replace(metadata, max_nodes=width))


def ensure_dense_padding(batch: Batch) -> Batch:
    """Returns a batch whose dense width exceeds every graph's node count.

    With buckets, the largest graph often fills the width, which would hide errors.
    """
    if batch.max_nodes is None:
        return batch
    resized = _resize_dense_width(jax.tree.map(np.asarray, batch), margin=1)
    return max(batch, resized, key=lambda candidate: candidate.max_nodes or 0)


def trim_padding(batch: Batch, retained_padding: Mapping[AxisKind, int | None]) -> Batch:
    """Returns a numpy batch with less padding.

    Args:
        batch: A batch without leading axes.
        retained_padding: The maximum number of padding rows by axis kind, or `None` to retain all.
            Unlisted kinds retain none. If it is empty, the masks are all `True` and there is no
            padding graph, so jraph's masks treat the last real graph as padding.
    """
    batch = jax.tree.map(np.asarray, batch)
    if batch.max_nodes and AxisKind.NODE not in retained_padding:
        batch = _resize_dense_width(batch, margin=0)
    axes = tuple(batch.ragged_axes.values())
    lengths = {}
    for axis in (*axes, GRAPHS):
        mask = batch.mask(axis.name)
        padding_count = retained_padding.get(axis.kind, 0)
        if padding_count is None:
            lengths[axis.name] = len(mask)
        else:
            lengths[axis.name] = min(int(mask.sum()) + padding_count, len(mask))
    slot_count = lengths[GRAPHS.name]
    real_count = int(batch.graph_mask.sum())
    counts_by_axis = {}
    for axis in axes:
        counts = batch.counts(axis.name)[:slot_count].copy()
        # The slice is empty if the padding graph was removed.
        counts[real_count : real_count + 1] = lengths[axis.name] - counts[:real_count].sum()
        counts_by_axis[axis.name] = counts

    def slice_endpoints(part: str, axis: Axis) -> np.ndarray:
        return axis.select_type(getattr(batch.graph, part))[: lengths[axis.name]]

    batch = batch.map_features(lambda rows, axis, _: rows[: lengths.get(axis, slot_count)])
    endpoints = {
        part: map_types(axes, AxisKind.EDGE, partial(slice_endpoints, part)) for part in ENDPOINTS
    }
    graph = batch.graph._replace(
        **endpoints,
        n_node=map_types(axes, AxisKind.NODE, lambda axis: counts_by_axis[axis.name]),
        n_edge=map_types(axes, AxisKind.EDGE, lambda axis: counts_by_axis[axis.name]),
    )
    extra_counts = batch.extra_counts and {
        axis: counts_by_axis[axis] for axis in batch.extra_counts
    }
    return batch._replace(
        graph=graph,
        ids=batch.ids[:slot_count],
        extra_counts=extra_counts,
        presence=jax.tree.map(lambda is_present: is_present[:slot_count], batch.presence),
    )


def mask_graphs_from(batch: Batch, first_slot: int) -> Batch:
    """Returns a numpy copy in which all graphs from `first_slot` on form one padding graph."""
    batch = jax.tree.map(np.array, batch)
    for axis in batch.axes[:-1]:
        counts = batch.counts(axis)
        counts[first_slot] = counts[first_slot:].sum()
        counts[first_slot + 1 :] = 0
    batch.ids[first_slot:] = -1
    for is_present in (batch.presence or {}).values():
        is_present[first_slot:] = False
    return batch


def make_padding_only_batch(batch: Batch) -> Batch:
    """Returns a numpy batch of the same shapes that contains only padding."""

    def fill_rows(rows: np.ndarray, axis: str | tuple[str, str], target: str | None) -> np.ndarray:
        # A batch does not record its fill values, but its last row contains them if it is padding.
        if target or batch.mask(axis).all():
            return rows
        return np.broadcast_to(rows[-1], rows.shape)

    return mask_graphs_from(batch, 0).map_features(fill_rows)
