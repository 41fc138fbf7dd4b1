"""Sums, means and pooling that exclude padding.

Padding is removed with `where`, never by multiplying, since 0 times infinity is NaN.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_tuple

from jbatch._src.core.axes import Axis, format_edge_type
from jbatch._src.graphs.batch import Batch
from jbatch._src.sequences.batches import PackedBatch, SequenceBatch
from jbatch._src.sequences.token_sharding import Spec, call_on_sharded_tokens, get_explicit_spec

ArrayAxes = int | Sequence[int] | None
AxisName = str | tuple[str, ...] | None
EdgeType = str | tuple[str, str, str] | None
Reduction = Literal["sum", "mean", "max", "min"]

_SEGMENT_REDUCERS = {
    "sum": jax.ops.segment_sum,
    "mean": jax.ops.segment_sum,
    "max": jax.ops.segment_max,
    "min": jax.ops.segment_min,
}


def reshape_to_broadcast(per_row: jax.Array, values: ArrayLike, name: str) -> jax.Array:
    """Appends unit axes to `per_row`, so that it broadcasts against `values`.

    Args:
        per_row: An array whose shape is a prefix of the shape of `values`.
        values: The array to broadcast against.
        name: The name of `per_row` in the error message.
    """
    shape = jnp.shape(values)
    if shape[: per_row.ndim] != per_row.shape:
        raise ValueError(
            f"The values have shape {shape}, which does not start with the {name} shape "
            f"{per_row.shape}."
        )
    return per_row.reshape(per_row.shape + (1,) * (len(shape) - per_row.ndim))


def reshape_mask(mask: ArrayLike | Mapping[str, ArrayLike], values: ArrayLike) -> jax.Array:
    """Checks that `mask` covers the leading axes of `values`, and reshapes it to broadcast."""
    if isinstance(mask, dict | Batch) or jnp.issubdtype(jnp.asarray(mask).dtype, jnp.inexact):
        raise TypeError(
            "mask must be one boolean array, such as batch.node_mask or its entry for a type."
        )
    return reshape_to_broadcast(jnp.asarray(mask, bool), values, "mask")


def promote_to_32_bits(values: ArrayLike) -> jax.Array:
    """Casts `values` to at least 32 bits, so that sums neither overflow nor lose small terms."""
    values = jnp.asarray(values)
    if values.dtype.itemsize >= 4:
        return values
    return values.astype(jnp.float32 if jnp.issubdtype(values.dtype, jnp.floating) else jnp.int32)


def restore_float_dtype(result: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds `result` to the input's `dtype` if that is a float. Integer sums keep their width."""
    return result.astype(dtype) if jnp.issubdtype(dtype, jnp.floating) else result


def _promote_to_inexact(values: ArrayLike) -> jax.Array:
    """Casts `values` to floats of at least 32 bits, since an integer total may overflow."""
    values = promote_to_32_bits(values)
    return values.astype(jnp.result_type(values, 1.0))


def zero_padding(values: Any, mask: ArrayLike | Mapping[str, ArrayLike] | None = None) -> Any:
    """Sets padding rows to zero, even if they contain NaN or infinity.

    Args:
        values: A pytree of arrays whose leading axes are `mask`'s. Or a `Batch`, without
            a mask, to zero the padding of all its features except index fields.
        mask: `True` for real rows.

    Examples:
        >>> jbatch.nn.zero_padding(np.array([1.0, np.nan]), np.array([True, False])).tolist()
        [1.0, 0.0]
    """
    if mask is None:
        if not isinstance(values, Batch):
            raise TypeError(
                "zero_padding requires mask= unless values is a Batch, but got a "
                f"{type(values).__name__}."
            )
        return values.map_features(
            lambda rows, axis, target: rows if target else zero_padding(rows, values.mask(axis))
        )
    if isinstance(mask, dict) and isinstance(values, dict):
        return {name: zero_padding(rows, mask[name]) for name, rows in values.items()}
    return jax.tree.map(
        lambda leaf: jnp.where(reshape_mask(mask, leaf), leaf, jnp.zeros_like(leaf)), values
    )


def masked_sum(
    values: ArrayLike, mask: ArrayLike, *, axis: ArrayAxes = None, axis_name: AxisName = None
) -> jax.Array:
    """Sums the real entries of `values`, in at least 32 bits.

    Args:
        values: An array whose leading axes are `mask`'s.
        mask: `True` for real rows.
        axis: The axes to sum over. The default is all, device axes included.
        axis_name: Under `shard_map`, `pmap` or `vmap`, the named axis to sum over too.

    Examples:
        >>> float(jbatch.nn.masked_sum(np.array([1.0, 2.0, 9.0]), np.array([True, True, False])))
        3.0
    """
    total = zero_padding(promote_to_32_bits(values), mask).sum(axis)
    return total if axis_name is None else jax.lax.psum(total, axis_name)


def masked_mean(
    values: ArrayLike,
    mask: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    denominator: ArrayLike | None = None,
    axis: ArrayAxes = None,
    axis_name: AxisName = None,
) -> jax.Array:
    """Averages the real entries of `values` across all devices. Returns 0 if there are none.

    Args:
        values: An array whose leading axes are `mask`'s.
        mask: `True` for real rows.
        weights: One weight per row; those of padding rows are ignored. The weighted sum is divided
            by the real rows' total weight. If that is zero, so is the mean.
        denominator: A divisor that replaces the real rows' count or total weight across all
            devices. If it is constant over the epoch, a row has the same weight in any batch.
            The entries within a row are still averaged.
        axis: The axes to average over. The default is all, device axes included.
        axis_name: Under `shard_map`, `pmap` or `vmap`, the named axis to average over too.

    Examples:
        >>> values, mask = np.array([1.0, 2.0, 9.0]), np.array([True, True, False])
        >>> float(jbatch.nn.masked_mean(values, mask))
        1.5
        >>> float(jbatch.nn.masked_mean(values, mask, weights=np.array([3, 1, 5])))
        1.25
        >>> float(jbatch.nn.masked_mean(values, mask, denominator=4))
        0.75
    """
    values = _promote_to_inexact(values)
    entry_weights = jnp.ones_like(values, jnp.float32)
    if weights is not None:
        row_weights = reshape_to_broadcast(jnp.asarray(weights), values, "weights")
        # Both factors are masked first, since each enters the other's gradient.
        entry_weights = zero_padding(entry_weights * row_weights, mask)
        values = zero_padding(values, mask) * entry_weights
    total = masked_sum(values, mask, axis=axis, axis_name=axis_name)
    if denominator is None:
        divisor = masked_sum(entry_weights, mask, axis=axis, axis_name=axis_name)
    else:
        summed_axes = normalize_axis_tuple(
            range(values.ndim) if axis is None else axis, values.ndim
        )
        mask_ndim = jnp.asarray(mask).ndim
        row_size = math.prod(values.shape[index] for index in summed_axes if index >= mask_ndim)
        divisor = _promote_to_inexact(denominator) * jnp.asarray(row_size)
    return jnp.where(divisor == 0, 0, total / jnp.where(divisor == 0, 1, divisor))


def check_single_batch(batch: Batch) -> None:
    """Raises unless `batch` is a `Batch` without device or step axes."""
    if not isinstance(batch, Batch):
        raise TypeError(f"batch must be a jbatch.Batch, not a {type(batch).__name__}.")
    if batch.ids.ndim != 1:
        raise ValueError(
            f"batch must be a single batch, but its ids have shape {batch.ids.shape}. Map over the "
            "leading axes with jax.vmap or lax.scan; under shard_map, take x[0] of every leaf."
        )


def get_edge_axis(batch: Batch, edge_type: EdgeType) -> Axis:
    """Returns the axis of `edge_type`, which is `None` for homogeneous graphs."""
    check_single_batch(batch)
    axis_by_type = {axis.type: axis for axis in batch.ragged_axes.values() if axis.endpoint_axes}
    name = format_edge_type(edge_type) if isinstance(edge_type, tuple) else edge_type
    if name not in axis_by_type:
        raise ValueError(f"edge_type must be one of {list(axis_by_type)}, not {name!r}.")
    return axis_by_type[name]


def _reduce_real_rows(
    reduce_segments: Callable[[ArrayLike, ArrayLike, int], jax.Array],
    values: ArrayLike,
    segment_ids: ArrayLike,
    mask: ArrayLike,
    segment_count: int,
) -> jax.Array:
    reshape_mask(mask, values)  # Validates the shape of `values`.
    # Out-of-bounds ids are dropped, so padding neither contributes nor causes write contention.
    return reduce_segments(values, jnp.where(mask, segment_ids, segment_count), segment_count)


def sum_messages(messages: ArrayLike, batch: Batch, *, edge_type: EdgeType = None) -> jax.Array:
    """Sums the messages of the real edges at their receivers. Padding nodes get zeros.

    Args:
        messages: `[E, ...]`, one message per edge.
        batch: A batch without leading axes.
        edge_type: For heterogeneous graphs, the edge type, as a triple or `sender__name__receiver`.

    Returns:
        `[N, ...]`, the sum of each node's incoming messages, accumulated in at least 32 bits.
        Floats keep their dtype.

    Examples:
        >>> graph = {"num_nodes": 2, "edge_index": [[0], [1]]}
        >>> batch = jbatch.collate([graph], jbatch.Budget(n_node=3, n_edge=4, n_graph=2))
        >>> jbatch.nn.sum_messages(np.ones(4), batch).tolist()
        [0.0, 1.0, 0.0]
    """
    edge_axis = get_edge_axis(batch, edge_type)
    receivers = edge_axis.select_type(batch.graph.receivers)
    mask = batch.mask(edge_axis.name)
    node_count = batch.mask(edge_axis.endpoint_axes[1]).shape[0]
    dtype = jnp.asarray(messages).dtype
    messages = promote_to_32_bits(messages)
    totals = _reduce_real_rows(jax.ops.segment_sum, messages, receivers, mask, node_count)
    return restore_float_dtype(totals, dtype)


def pool(
    values: ArrayLike,
    batch: Batch | PackedBatch | SequenceBatch,
    reduce: Reduction = "sum",
    *,
    axis: str | None = None,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """Reduces the rows of each graph, or the tokens of each sequence, to one row.

    Padding slots and examples without rows get zeros.

    Args:
        values: `[N, ...]`, or one row per row of `axis`. For sequences, `[B, T, ...]`.
        batch: A batch of graphs without leading axes, or a batch of sequences.
        reduce: The reduction: `"sum"`, `"mean"`, `"max"` or `"min"`.
        axis: For graphs, the ragged axis of `values`, such as `"n_edge"` or `"n_node.bus"`. The
            default is `"n_node"`.
        mask: `bool[N]` or `bool[B, T]`, the rows to include, such as `batch.loss_mask`. The
            default is all real rows, and padding is never included.

    Returns:
        One row per example slot: `[G, ...]` for graphs, `[B, S, ...]` for a `PackedBatch` and
        `[B, ...]` for a `SequenceBatch`.

    Examples:
        >>> graphs = [{"num_nodes": 2}, {"num_nodes": 1}]
        >>> batch = jbatch.collate(graphs, jbatch.Budget(n_node=4, n_edge=1, n_graph=4))
        >>> jbatch.nn.pool(np.array([1.0, 3.0, 5.0, 9.0]), batch, "mean").tolist()
        [2.0, 5.0, 0.0, 0.0]
        >>> (batch,) = jbatch.SequenceLoader([[5, 6], [7]], 4, batch_size=1, layout="packed")
        >>> jbatch.nn.pool(batch.tokens, batch).tolist()
        [[11, 7]]
    """
    if reduce not in _SEGMENT_REDUCERS:
        raise ValueError(f"Unknown reduce={reduce!r}. Use one of {list(_SEGMENT_REDUCERS)}.")
    if isinstance(batch, PackedBatch | SequenceBatch):
        if axis is not None:
            raise ValueError(f"axis={axis!r} applies only to graphs. Remove it for sequences.")
        get_spec = partial(_get_pooled_spec, values, isinstance(batch, PackedBatch))
        return call_on_sharded_tokens(
            _pool_tokens, batch.mask, values, batch, mask, get_output_spec=get_spec, reduce=reduce
        )
    check_single_batch(batch)
    axis = "n_node" if axis is None else axis
    counts = batch.counts(axis)
    if isinstance(counts, dict):
        raise ValueError(
            f"These graphs are heterogeneous, so axis must be one of {batch.axes[:-1]}, "
            f"not {axis!r}."
        )
    real_counts = counts * batch.graph_mask if mask is None else None
    row_mask = _restrict_mask(batch.mask(axis), mask)
    slots = batch.graph_of(axis)
    return _pool_segments(values, slots, row_mask, reduce, counts.shape[0], real_counts)


def _restrict_mask(real_mask: ArrayLike, mask: ArrayLike | None) -> ArrayLike:
    """Returns the rows that are in both masks. `mask` may be `None` for all rows."""
    if mask is None:
        return real_mask
    if jnp.shape(mask) != jnp.shape(real_mask):
        raise ValueError(f"mask must have shape {jnp.shape(real_mask)}, not {jnp.shape(mask)}.")
    return reshape_mask(mask, real_mask) & real_mask


def _get_pooled_spec(values: ArrayLike, is_packed: bool, token_spec: Spec) -> Spec:
    """Returns the spec of pooled `values`: that of the batch's rows, then that of the features."""
    row_spec = token_spec[:-1]
    value_spec = get_explicit_spec(values)
    if value_spec[: len(row_spec)] != row_spec:
        return row_spec
    slot_spec = (None,) if is_packed else ()
    return row_spec + slot_spec + value_spec[len(token_spec) :]


def _pool_tokens(
    values: ArrayLike, batch: PackedBatch | SequenceBatch, mask: ArrayLike | None, reduce: Reduction
) -> jax.Array:
    """Implements `pool` for the real tokens in `bool[..., B, T]` `mask`, or all if it is `None`."""
    mask = _restrict_mask(batch.mask, mask)
    reshape_mask(mask, values)  # Validates the shape of `values`.
    is_packed = isinstance(batch, PackedBatch)
    slots = batch.segment_ids - 1 if isinstance(batch, PackedBatch) else jnp.zeros_like(mask, int)
    slot_count = batch.ids.shape[-1] if is_packed else 1
    pool_rows: Callable[..., jax.Array] = partial(
        _pool_segments, reduce=reduce, slot_count=slot_count
    )
    token_axis = jnp.ndim(mask) - 1
    for _ in range(token_axis):
        pool_rows = jax.vmap(pool_rows)
    pooled = pool_rows(values, slots, mask)
    return pooled if is_packed else pooled.squeeze(token_axis)


def _pool_segments(
    values: ArrayLike,
    slots: ArrayLike,
    mask: ArrayLike,
    reduce: Reduction,
    slot_count: int,
    counts: ArrayLike | None = None,
) -> jax.Array:
    """Reduces `[N, ...]` `values` to `[slot_count, ...]`.

    Args:
        values: The rows to reduce.
        slots: `int[N]`, the slot of each row.
        mask: `bool[N]`, the rows to include.
        reduce: The reduction.
        slot_count: The number of slots.
        counts: `int[slot_count]`, the included rows in each slot, if they are already known.
    """
    if counts is None:
        ones = jnp.ones_like(slots)
        counts = _reduce_real_rows(jax.ops.segment_sum, ones, slots, mask, slot_count)
    dtype = jnp.asarray(values).dtype
    values = _promote_to_inexact(values) if reduce == "mean" else promote_to_32_bits(values)
    pooled = _reduce_real_rows(_SEGMENT_REDUCERS[reduce], values, slots, mask, slot_count)
    pooled = zero_padding(pooled, jnp.greater(counts, 0))
    if reduce == "mean":
        pooled = pooled / reshape_to_broadcast(jnp.maximum(counts, 1), pooled, "counts")
    return restore_float_dtype(pooled, dtype)
