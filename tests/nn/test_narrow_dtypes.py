"""The reductions of `jbatch.nn` accumulate in at least 32 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbatch import Budget, collate, nn

EDGE_COUNT = 4000
PARALLEL_EDGES = {"num_nodes": 2, "edge_index": [[0] * EDGE_COUNT, [1] * EDGE_COUNT]}
BATCH = collate([PARALLEL_EDGES], Budget(n_node=3, n_edge=EDGE_COUNT + 1, n_graph=2, max_nodes=2))
SUMS = {
    "sum_messages": lambda ones: nn.sum_messages(ones, BATCH)[1],
    "to_dense_adjacency": lambda ones: nn.to_dense_adjacency(BATCH, ones)[0, 0, 1],
    "pool": lambda ones: nn.pool(ones, BATCH, axis="n_edge")[0],
}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.int8, jnp.uint8, bool])
@pytest.mark.parametrize("name", SUMS)
def test_sum_of_ones_equals_count_and_keeps_float_dtype(name, dtype):
    total = jax.jit(SUMS[name])(np.ones(EDGE_COUNT + 1, dtype))
    assert float(total) == EDGE_COUNT
    assert total.dtype == (dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.int32)


def test_mean_of_large_integers_does_not_overflow():
    values = np.full(EDGE_COUNT + 1, 2**30, np.int32)
    assert nn.masked_mean(values, BATCH.edge_mask) == 2**30
    assert nn.pool(values, BATCH, "mean", axis="n_edge")[0] == 2**30


def test_float16_denominator_does_not_overflow():
    values = np.ones((300, 300))
    assert nn.masked_mean(values, np.ones(300, bool), denominator=np.float16(300)) == 1


@pytest.mark.parametrize(("dtype", "scale"), [(np.float16, 100), (np.int8, 30), (np.uint8, 50)])
def test_edge_lengths_do_not_overflow(dtype, scale):
    positions = (scale * np.array([[3, 4], [0, 0], [0, 0]])).astype(dtype)
    lengths = nn.edge_lengths(positions, BATCH)
    assert lengths[0] == 5 * scale
    assert lengths.dtype == (np.float16 if dtype is np.float16 else np.float32)


def test_edge_vector_gradient_accumulates_in_32_bits():
    def sum_vectors(positions):
        vectors = nn.edge_vectors(positions, BATCH)
        assert vectors.dtype == jnp.bfloat16
        return nn.masked_sum(vectors, BATCH.edge_mask)

    gradient = jax.grad(sum_vectors)(jnp.zeros((3, 1), jnp.bfloat16))
    assert gradient.ravel().tolist() == [-EDGE_COUNT, EDGE_COUNT, 0]
