"""Per-sequence reductions, segment offsets, supervised tokens, and fused attention."""

import jax
import numpy as np
import pytest
from helpers import assert_equal
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from jbatch import Budget, SequenceLoader, collate, nn

RNG = np.random.default_rng(0)
LENGTHS = [3, 0, 1, *RNG.integers(0, 9, 20)]
EXAMPLES = [
    {
        "ids": RNG.integers(1, 50, length),
        "labels": np.where(RNG.random(length) < 0.4, -100, 1),
        "x": RNG.normal(size=(length, 2)).astype(np.float32),
    }
    for length in LENGTHS
]
EXPLICIT_MESH = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_pool_matches_reduction_of_each_sequence(reduce, layout):
    @jax.jit
    def pool_batch(batch):
        values = jax.numpy.where(batch.mask[..., None], batch.tokens["x"], np.nan)
        return nn.pool(values, batch, reduce), nn.pool(values, batch, reduce, mask=batch.loss_mask)

    def reduce_rows(rows):
        return getattr(np, reduce)(rows, axis=0) if len(rows) else np.zeros(2)

    loader = SequenceLoader(EXAMPLES, 16, batch_size=4, layout=layout)
    actual = loader.predict(pool_batch)
    all_rows = [example["x"] for example in EXAMPLES]
    supervised_rows = [example["x"][:-1][example["labels"][1:] != -100] for example in EXAMPLES]
    for pooled, rows in zip(actual, (all_rows, supervised_rows), strict=True):
        np.testing.assert_allclose(pooled, list(map(reduce_rows, rows)), atol=1e-6)


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_pool_accepts_sharded_and_stacked_batches(layout):
    loader = SequenceLoader(
        EXAMPLES, 16, batch_size=2, layout=layout, sharding=EXPLICIT_MESH, stack=2
    )
    with jax.set_mesh(EXPLICIT_MESH):
        totals = loader.predict(jax.jit(lambda batch: nn.pool(batch.tokens["ids"], batch)))
    assert totals.tolist() == [example["ids"].sum() for example in EXAMPLES]


def test_pool_of_graphs_takes_mask():
    batch = collate([{"num_nodes": 2}, {"num_nodes": 1}], Budget(n_node=4, n_edge=1, n_graph=3))
    mask = np.array([False, True, False, True])
    assert nn.pool(np.array([1.0, 3.0, 5.0, 9.0]), batch, "mean", mask=mask).tolist() == [3, 0, 0]


def test_pool_rejects_invalid_arguments_for_sequences():
    (batch,) = SequenceLoader([[5, 6], [7]], 4, batch_size=1, layout="packed")
    with pytest.raises(ValueError, match="applies only to graphs"):
        nn.pool(batch.tokens, batch, axis="n_node")
    with pytest.raises(ValueError, match=r"mask must have shape \(1, 4\), not \(4,\)"):
        nn.pool(batch.tokens, batch, mask=batch.mask[0])
    with pytest.raises(ValueError, match="does not start with the mask shape"):
        nn.pool(batch.tokens[0], batch)


@pytest.mark.parametrize("options", [{}, {"stack": 2}, {"sharding": EXPLICIT_MESH}])
def test_segment_offsets_match_sequence_lengths(options):
    loader = SequenceLoader(EXAMPLES, 16, batch_size=2, layout="packed", **options)
    get_offsets = jax.jit(lambda batch: batch.get_segment_offsets())
    for batch in loader:
        lengths = np.append(LENGTHS, 0)[np.asarray(batch.ids)]
        offsets = np.insert(lengths.cumsum(axis=-1), 0, 0, axis=-1)
        for actual in (batch.get_segment_offsets(), get_offsets(batch)):
            assert_equal(jax.device_get(actual), (lengths, offsets))
            assert actual[0].dtype == actual[1].dtype == np.int32


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fill": {"labels": 0}},
        {"layout": "bucketed", "buckets": [4]},
        {"layout": "packed", "sharding": EXPLICIT_MESH, "stack": 2},
        {"layout": "packed", "transform": lambda example, rng: example},
    ],
)
def test_mean_rows_counts_supervised_tokens(options):
    loader = SequenceLoader(EXAMPLES, 16, batch_size=2, shuffle=True, **options)
    step_count = len(loader) * options.get("stack", 1)
    for per, first_index in (("label", 0), ("target", 1)):
        count = sum((example["labels"][first_index:] != -100).sum() for example in EXAMPLES)
        assert loader.mean_rows(per) == count / step_count


def test_mean_rows_counts_targets_of_one_side_and_of_concatenated_rows():
    pairs = {"a": [[1, 2, 3], [4]], "b": [[-100, -100, 5], [6, 7]]}
    loader = SequenceLoader(pairs, {"a": 3, "b": 3}, batch_size=1)
    assert [loader.mean_rows(per) for per in ("target.a", "label.a", "label.b")] == [1, 2, 1.5]
    with pytest.raises(ValueError, match=r"Use one of .*'target\.a', 'target\.b'"):
        loader.mean_rows("target")
    loader = SequenceLoader([[1] * 5, [2] * 3], 4, batch_size=2, layout="concatenated")
    assert loader.mean_rows("target") == 3 + 0 + 2


def test_splash_attention_with_segment_ids_matches_attention_mask():
    batch = SequenceLoader([[1] * 50, [1] * 7, [1] * 60], 128, batch_size=1, layout="packed").epoch(
        0
    )[0]
    causal_mask = splash.MultiHeadMask([splash.CausalMask((128, 128))])
    kernel = splash.make_splash_mha_single_device(causal_mask, interpret=True)
    inputs = jax.random.normal(jax.random.key(0), (3, 1, 1, 128, 128))
    query, key, value = inputs
    segment_ids = splash.SegmentIds(batch.segment_ids, batch.segment_ids)
    actual = jax.vmap(kernel)(query * 128**-0.5, key, value, segment_ids)
    expected = jax.nn.dot_product_attention(*inputs.swapaxes(2, 3), mask=batch.attention_mask())
    np.testing.assert_allclose(actual.swapaxes(1, 2), expected, atol=1e-5)
