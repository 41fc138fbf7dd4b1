"""Traced functions that select edges, with static shapes and in 32-bit arithmetic.

None has a loop or a branch that depends on the data, since a GPU would wait for the host to read
its condition.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

# The largest operand for which `scale_integers` is exact.
MAX_ROW_COUNT = 2**25


def scale_integers(
    values: jax.Array, numerator: jax.Array, denominator: jax.Array, addend: ArrayLike = 0
) -> jax.Array:
    """Returns `(values * numerator + addend) // denominator`, though the product exceeds `int32`.

    All operands are `int32` up to `MAX_ROW_COUNT`, and `0 <= values <= denominator`. A denominator
    of 0 counts as 1.
    """
    denominator = jnp.maximum(denominator, 1)
    ratio = numerator.astype(jnp.float32) / denominator.astype(jnp.float32)
    estimates = (values.astype(jnp.float32) * ratio).astype(jnp.int32)
    # Both products wrap around, but their difference is small and therefore exact.
    remainders = values * numerator - estimates * denominator + addend
    return estimates + remainders // denominator


def limit_counts(
    counts: jax.Array, limit: jax.Array, random_bits: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Lowers `counts` in proportion until their sum is at most `limit`, by systematic sampling.

    Args:
        counts: `int32[M]`, non-negative, with `M > 0`.
        limit: `int32[]`, the maximum sum.
        random_bits: `uint32[]`, chooses which counts are rounded up.

    Returns:
        The new counts and their prefix sums, both `int32[M]`, and whether any count was lowered.
    """
    stops = counts.cumsum(dtype=jnp.int32)
    total = stops[-1]
    phase = (random_bits % jnp.maximum(total, 1).astype(jnp.uint32)).astype(jnp.int32)
    kept_total = jnp.minimum(limit, total)
    kept_starts = scale_integers(stops - counts, kept_total, total, phase)
    kept_stops = scale_integers(stops, kept_total, total, phase)
    return kept_stops - kept_starts, kept_stops, total > limit


def select_subsets(degrees: jax.Array, counts: jax.Array, random_bits: jax.Array) -> jax.Array:
    """Returns `int32[F, K]`, a uniform subset of `range(degree)` for each of `F` nodes.

    This is Floyd's algorithm with its steps in parallel. Step `j` samples an integer up to
    `degree - count + j`, and takes that bound instead if the integer is already selected.

    Args:
        degrees: `int32[F]`, the number of edges to select from.
        counts: `int32[F]`, the size of each subset, at most its degree and `K`. Later columns of
            the result are arbitrary.
        random_bits: `uint32[F, K]`.
    """
    column_count = random_bits.shape[1]
    columns = jnp.arange(column_count, dtype=jnp.int32)
    first_bounds = (degrees - counts)[:, None]
    bounds = first_bounds + columns
    samples = (random_bits % (bounds + 1).astype(jnp.uint32)).astype(jnp.int32)
    is_earlier = columns < columns[:, None]
    is_repeat = ((samples[:, :, None] == samples[:, None, :]) & is_earlier).any(axis=2)
    # A sample also repeats if it is the bound of an earlier step whose own sample repeated.
    # Pointer jumping follows those chains in a logarithmic number of rounds.
    parents = jnp.where(samples >= first_bounds, samples - first_bounds, columns)
    for _ in range((column_count - 1).bit_length()):
        is_repeat |= jnp.take_along_axis(is_repeat, parents, axis=1, mode="clip")
        parents = jnp.take_along_axis(parents, parents, axis=1, mode="clip")
    return jnp.where(is_repeat | (first_bounds == 0), bounds, samples)
