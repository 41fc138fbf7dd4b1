"""`check_padding` on losses that take the extremum of an empty segment."""

import jax
import jax.numpy as jnp
import jraph
import pytest

from jbatch import Budget, check_padding, collate, nn

GRAPHS = [{"x": [1.0, 2.0]}, {"x": [3.0]}, {"x": [5.0, 4.0]}]
BATCH = collate(GRAPHS, Budget(n_node=8, n_edge=1, n_graph=6))
GRAPH_MASKS = {
    "jbatch": lambda batch: batch.graph_mask,
    "jraph": lambda batch: jraph.get_graph_padding_mask(batch.graph),
}


def make_loss(pool_nodes, mask_name):
    def compute_loss(weight, batch):
        pooled = pool_nodes(batch.graph.nodes["x"], batch)
        return nn.masked_mean(weight * pooled, GRAPH_MASKS[mask_name](batch))

    return compute_loss


@pytest.mark.parametrize("mask_name", GRAPH_MASKS)
@pytest.mark.parametrize("reduce_segments", [jraph.segment_max, jax.ops.segment_min])
def test_empty_segment_is_named_as_cause_and_loss_agrees(reduce_segments, mask_name):
    @jax.jit
    def pool_nodes(values, batch):
        return reduce_segments(values, batch.node_graph, len(batch.ids))

    result = check_padding(make_loss(pool_nodes, mask_name), 2.0, BATCH)
    assert result.value_agrees
    assert result.differing == ("params",)
    assert "segment_max and segment_min" in result.cause


def test_suggested_remedies_pass_check():
    def pool_and_replace_infinity(values, batch):
        maxima = jraph.segment_max(values, batch.node_graph, len(batch.ids))
        return jnp.where(jnp.isinf(maxima), 0, maxima)

    for pool_nodes in (pool_and_replace_infinity, lambda x, batch: nn.pool(x, batch, "max")):
        assert check_padding(make_loss(pool_nodes, "jbatch"), 2.0, BATCH)


def test_division_beside_safe_segment_max_is_named_as_cause():
    def pool_nodes(values, batch):
        attention = jraph.segment_softmax(values, batch.node_graph, len(batch.ids))
        return nn.pool(attention * values, batch) / batch.graph.n_node

    result = check_padding(make_loss(pool_nodes, "jraph"), 2.0, BATCH)
    assert result.value_agrees
    assert "divides by an empty graph slot" in result.cause
