"""`NodeSequenceLoader`: token sequences whose segments correspond to graph nodes."""

import jax
import pytest
from helpers import assert_equal, get_real_ids

from jbatch import NodeSequenceLoader

MESH = jax.sharding.Mesh(jax.devices("cpu"), ("data",))
LONG_EXAMPLE = {
    "tokens": [1, 2, 3, 4, 5, 6],
    "token_counts": [2, 3, 1],
    "nodes": [0, 1, 3],
    "selectors": [0, 1, 0, 0],
    "labels": [0.5, 1, 2, 3],
}
SHORT_EXAMPLE = {
    "tokens": [7, 8, 9],
    "token_counts": [1, 2],
    "nodes": [2, 0],
    "selectors": [0, 0, 1],
    "labels": [4, 5, 6],
}


def test_segment_id_equals_node_slot():
    (batch,) = NodeSequenceLoader([LONG_EXAMPLE, SHORT_EXAMPLE], 8, 4, batch_size=3, pad_token=99)
    assert batch.tokens.tolist() == [[99, 99, 1, 2, 3, 4, 5, 6], [99] * 5 + [7, 8, 9], [99] * 8]
    assert batch.segment_ids.tolist() == [[4, 4, 1, 1, 2, 2, 2, 3], [4] * 5 + [2, 3, 3], [4] * 8]
    assert batch.node_indices.tolist() == [[-1, 0, 1, 3], [-1, -1, 6, 4], [-1] * 4]
    assert batch.selector_vectors[1].tolist() == [[0, 0], [0, 0], [0, 1], [1, 0]]
    assert batch.node_y[:2].tolist() == [[0, 0.5, 1, 3], [0, 0, 6, 4]]
    values, prediction_mask = batch.to_nodes(batch.node_y)
    assert values.tolist() == [0.5, 1, 0, 3, 4, 0, 6]
    assert prediction_mask.tolist() == [1, 1, 0, 1, 1, 0, 1]


@pytest.mark.parametrize(
    ("length", "slot_count", "segment_ids", "nodes", "truncated_counts"),
    [
        (4, 4, [2, 2, 3, 3], [-1, -1, 0, 1], (2, 1)),
        (8, 2, [2, 2, 2, 0, 0, 1, 1, 1], [0, 1], (1, 1)),
    ],
)
def test_tokens_and_nodes_are_truncated_together(
    length, slot_count, segment_ids, nodes, truncated_counts
):
    loader = NodeSequenceLoader([LONG_EXAMPLE], length, slot_count, batch_size=1)
    (batch,) = loader
    assert batch.segment_ids[0].tolist() == segment_ids
    assert batch.nodes[0].tolist() == nodes
    assert (loader.cut_tokens, loader.cut_nodes) == truncated_counts


def test_node_predictions_stay_aligned_across_graphs_without_tokens():
    empty_example = {**SHORT_EXAMPLE, "tokens": [], "token_counts": [0, 0]}
    examples = [LONG_EXAMPLE, empty_example, SHORT_EXAMPLE]
    loader = NodeSequenceLoader(examples, 8, 4, batch_size=2, shuffle=True, sharding=MESH)
    assert sorted(get_real_ids(loader)) == [0, 1, 2]
    values, prediction_mask = loader.predict(lambda batch: batch.node_y)
    assert values.tolist() == [0.5, 1, 0, 3, 0, 0, 0, 4, 0, 6]
    assert_equal(prediction_mask, values > 0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"token_counts": [1, 1]}, "Graph 1 has 3 tokens, but its token_counts add up to 2"),
        ({"nodes": [3, 0]}, "Graph 1 has 3 in nodes"),
        ({"nodes": [0, 0]}, "Graph 1 lists a node twice"),
        ({"nodes": [0]}, "Graph 1 has 1 rows in nodes"),
        ({"selectors": [0, 2, 0]}, "Graph 1 has 2 in selectors"),
    ],
)
def test_invalid_node_sequences_raise(overrides, message):
    with pytest.raises(ValueError, match=message):
        NodeSequenceLoader([LONG_EXAMPLE, SHORT_EXAMPLE | overrides], 8, 4, batch_size=1)


def test_fill_sets_label_padding():
    (batch,) = NodeSequenceLoader([SHORT_EXAMPLE], 8, 3, batch_size=2, fill={"labels": -100})
    assert batch.node_y.tolist() == [[-100, 6, 4], [-100] * 3]
    with pytest.raises(ValueError, match="use pad_token="):
        NodeSequenceLoader([SHORT_EXAMPLE], 8, 3, batch_size=2, fill={"tokens": 1})


def test_node_sequence_report_matches_batch_masks():
    loader = NodeSequenceLoader([LONG_EXAMPLE, SHORT_EXAMPLE, LONG_EXAMPLE], 4, 3, batch_size=2)
    masks = [(batch.mask.mean(), batch.node_mask.mean()) for batch in loader]
    token_fill, slot_fill = (sum(values) / 2 for values in zip(*masks, strict=True))
    report = loader.report()
    assert report.fill == pytest.approx(
        {"n_token": token_fill, "n_slot": slot_fill, "n_graph": 0.75}
    )
    assert "Cut tokens: 4. Cut nodes: 2." in repr(report)
