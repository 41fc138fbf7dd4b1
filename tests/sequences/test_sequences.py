"""`SequenceLoader` in the padded, bucketed and packed layouts, and `SequenceStore`."""

from itertools import combinations

import jax
import numpy as np
import pytest
from helpers import assert_equal, get_real_ids, get_signature

from jbatch import SequenceLoader, SequenceStore, pad_sequences

RNG = np.random.default_rng(0)
TEXTS = [RNG.integers(1, 99, length).tolist() for length in RNG.geometric(0.08, 150) - 1]
MESH = jax.sharding.Mesh(jax.devices("cpu"), ("data",))


@pytest.mark.parametrize("padding", ["pre", "post"])
@pytest.mark.parametrize(
    "sharding", [None, jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))]
)
def test_padded_batches_have_positions_and_targets(padding, sharding):
    def get_derived_arrays(batch):
        return batch.positions, batch.targets, batch.target_mask

    texts = [[5, 6, 7], [8, 9], [4], []]
    options = {"padding": padding, "fill": {"tokens": -100}, "sharding": sharding}
    (batch,) = SequenceLoader(texts, 3, batch_size=1 if sharding else 4, **options)
    positions, _ = pad_sequences([list(range(len(text))) for text in texts], 3, padding=padding)
    shifted_texts = [[*text, -100][1:] for text in texts]
    targets, _ = pad_sequences(shifted_texts, 3, padding=padding, value=-100)
    for get_arrays in (get_derived_arrays, jax.jit(get_derived_arrays)):
        arrays = get_arrays(batch)
        actual = tuple(np.reshape(jax.device_get(array), (4, 3)) for array in arrays)
        assert_equal(actual, (positions, targets, targets > 0))
        assert arrays[0].dtype == np.int32


@pytest.mark.parametrize("options", [{}, {"sharding": MESH, "stack": 2}, {"epoch_size": 150}])
def test_explicit_buckets_share_tokens_per_batch(options):
    options = {"layout": "bucketed", "tokens_per_batch": 256, "shuffle": True, **options}
    loader = SequenceLoader(TEXTS, 128, buckets=np.array([16, 4, 127, 64]), **options)
    assert loader.lengths == (4, 16, 64, 127, 128)
    assert loader.batch_sizes == (64, 16, 4, 2, 2)
    assert {batch.mask.shape[-2:] for batch in loader} >= {(64, 4), (16, 16), (4, 64)}
    assert sorted(get_real_ids(loader)) == list(range(150))
    assert_equal(loader.predict(lambda batch: batch.tokens, per="token"), np.concatenate(TEXTS))
    assert SequenceLoader(TEXTS[:3], buckets=loader.lengths, **options).lengths == loader.lengths


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either batch_size or tokens_per_batch"),
        ({"batch_size": 2, "tokens_per_batch": 64}, "either batch_size or tokens_per_batch"),
        ({"tokens_per_batch": 7}, "does not hold one row of 8"),
        ({"batch_size": 2, "buckets": [4]}, "needs layout='bucketed'"),
        ({"batch_size": 2, "layout": "bucketed", "buckets": 4}, "must be a list"),
        ({"batch_size": 2, "layout": "bucketed", "buckets": []}, "is empty"),
        ({"batch_size": 2, "layout": "bucketed", "buckets": [4, 9]}, "must hold them all"),
    ],
)
def test_invalid_shape_options_raise(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SequenceLoader([[1, 2]], 8, **options)


@pytest.mark.parametrize("layout", ["padded", "bucketed", "packed"])
def test_skipped_sequences_are_reported_and_never_sampled(layout):
    fits = np.array([len(text) <= 20 for text in TEXTS])
    options = {"batch_size": 4, "layout": layout, "overlong": "skip", "shuffle": True}
    loader = SequenceLoader(TEXTS, 20, **options)
    assert loader.skipped.tolist() == (~fits).nonzero()[0].tolist()
    assert loader.cut_tokens == 0
    assert sorted(get_real_ids(loader)) == fits.nonzero()[0].tolist()
    predicted_ids = loader.predict(lambda batch: batch.ids, "sequence", missing=-1)
    assert_equal(predicted_ids, np.where(fits, range(150), -1))
    sampled_ids = get_real_ids(SequenceLoader(TEXTS, 20, epoch_size=2 * fits.sum(), **options))
    assert_equal(np.bincount(sampled_ids, minlength=150), 2 * fits)
    assert list(SequenceLoader([[1, 2, 3]], 2, **options)) == []


@pytest.mark.parametrize(
    ("sampling_options", "expected_max_segments"),
    [
        ({}, 7),
        ({"epoch_size": 10}, 7),
        ({"epoch_size": 123}, 9),
        ({"weights": [40] + [1] * 40}, 25),
    ],
)
def test_default_max_segments_is_smallest_non_limiting_value(
    sampling_options, expected_max_segments
):
    texts = [[1]] + [[2] * 10] * 40
    options = {"batch_size": 1, "layout": "packed", **sampling_options}
    loader = SequenceLoader(texts, 64, **options)
    assert loader.epoch(0)[0].ids.shape == (1, expected_max_segments)
    unlimited_loader = SequenceLoader(texts, 64, max_segments=64, **options)
    assert_equal([batch.tokens for batch in loader], [batch.tokens for batch in unlimited_loader])


@pytest.mark.parametrize("layout", ["padded", "bucketed", "packed"])
@pytest.mark.parametrize("options", [{}, {"sharding": MESH, "stack": 2}])
def test_every_layout_preserves_all_tokens_and_fields(layout, options, tmp_path):
    examples = [{"id": text, "pair": np.outer(text, [1, 2])} for text in TEXTS]
    SequenceStore.from_sequences(examples, globals={"n": range(150)}).save(tmp_path)
    store = SequenceStore.open(tmp_path)
    options = {"batch_size": 4, "layout": layout, "shuffle": True, **options}
    loader = SequenceLoader(store, **options)
    assert sorted(get_real_ids(loader)) == list(range(150))
    expected_shape_count = 4 if layout == "bucketed" else 1
    assert len(set(map(get_signature, loader))) == len(loader.lengths) == expected_shape_count
    assert_equal(loader.predict(lambda batch: batch.globals["n"]), np.arange(150))
    split_loader = SequenceLoader(store, 10, overlong="split", **options)
    tokens = np.concatenate(TEXTS)
    predictions = split_loader.predict(lambda batch: batch.tokens, per="token")
    assert_equal(predictions, {"id": tokens, "pair": np.outer(tokens, [1, 2])})
    with pytest.raises(ValueError, match="split sequence"):
        split_loader.predict(lambda batch: batch.ids, "sequence")


def test_bucket_lengths_minimize_token_slots():
    lengths = np.array([len(text) for text in TEXTS])

    def count_token_slots(bucket_lengths):
        return np.array(bucket_lengths)[np.searchsorted(bucket_lengths, lengths)].sum()

    loader = SequenceLoader(TEXTS, batch_size=1, layout="bucketed", n_buckets=3)
    candidates = combinations(range(8, lengths.max(), 8), 2)
    minimum_slots = min(count_token_slots((*pair, lengths.max())) for pair in candidates)
    assert count_token_slots(loader.lengths) == minimum_slots


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_overlong_sequences_follow_overlong_policy(layout):
    texts = [[1, 2], [3, 4, 5, 6, 7, 8]]
    options = {"batch_size": 4, "layout": layout}
    with pytest.raises(ValueError, match="Sequence 1 has 6 tokens"):
        SequenceLoader(texts, 4, **options)
    for overlong, token_count, truncated_count in (("split", 8, 0), ("truncate", 6, 2)):
        loader = SequenceLoader(texts, 4, overlong=overlong, **options)
        assert sum(batch.mask.sum() for batch in loader) == token_count
        assert loader.cut_tokens == truncated_count
    with pytest.raises(ValueError, match="missing="):
        loader.predict(lambda batch: batch.tokens, per="token")
    predictions = loader.predict(lambda batch: batch.tokens, per="token", missing=-1)
    assert predictions.tolist() == [1, 2, 3, 4, 5, 6, -1, -1]


def test_packed_sequences_do_not_attend_across_segments():
    def get_derived_arrays(batch):
        return (
            batch.segment_ids,
            batch.positions,
            batch.targets,
            batch.target_mask,
            batch.attention_mask()[0],
        )

    (batch,) = SequenceLoader([[5, 6], [7]], 4, batch_size=1, layout="packed")
    expected_attention_mask = [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    for get_arrays in (get_derived_arrays, jax.jit(get_derived_arrays)):
        assert [array[0].tolist() for array in get_arrays(batch)] == [
            [1, 1, 2, 0],
            [0, 1, 0, 0],
            [6, 0, 0, 0],
            [1, 0, 0, 0],
            expected_attention_mask,
        ]


def test_packed_rows_are_full_and_respect_max_segments():
    texts = [text for text in TEXTS if text]
    loader = SequenceLoader(
        texts, 32, batch_size=1, layout="packed", overlong="split", shuffle=True
    )
    assert len(loader) <= sum(map(len, texts)) // 32 + 2
    loader = SequenceLoader(texts, batch_size=1, layout="packed", max_segments=2, shuffle=True)
    assert max(batch.segment_ids.max() for batch in loader) == 2


def test_max_segments_reproduces_packed_shape_in_second_loader():
    train_loader = SequenceLoader([[1, 2]] * 9, 8, batch_size=2, layout="packed")
    options = {"batch_size": 2, "layout": "packed", "max_segments": train_loader.max_segments}
    assert SequenceLoader([[1] * 4] * 9, 8, **options).epoch(0)[0].ids.shape == (2, 4)


def test_predict_rejects_output_shape_that_varies_by_bucket():
    loader = SequenceLoader([[1], [1] * 30], batch_size=1, layout="bucketed")
    with pytest.raises(ValueError, match="in different batches"):
        loader.predict(lambda batch: batch.tokens)


def test_sequence_store_constructors_agree_and_validate_input(tmp_path):
    expected = list(SequenceStore.from_sequences(TEXTS, globals=np.arange(150)))
    arrays = {"lengths": [len(text) for text in TEXTS], "tokens": np.concatenate(TEXTS).astype(int)}
    assert_equal(list(SequenceStore.from_arrays(**arrays, globals=np.arange(150))), expected)
    assert_equal(list(SequenceStore.write(tmp_path, iter(TEXTS), globals=range(150))), expected)
    string_store = SequenceStore.from_sequences([[1], [2]], globals={"name": ["a", "b"]})
    assert string_store.strings(1) == {"globals.name": "b"}
    assert list(SequenceLoader([], 4, batch_size=2, layout="packed")) == []
    for constructor, message in [
        (
            lambda: SequenceStore.from_sequences([{"a": [1, 2], "b": [1]}]),
            "Sequence 0 has 1 rows in tokens.b",
        ),
        (lambda: SequenceStore.from_sequences([[1]], globals=[1, 2]), "there are 1 sequences"),
        (lambda: SequenceStore.from_sequences([1, 2]), "not a sequence"),
        (lambda: SequenceStore.from_arrays(lengths=[2], tokens=[1]), "adds up to 2"),
        (lambda: SequenceLoader([[1]], batch_size=1, layout="ragged"), "Unknown layout"),
    ]:
        with pytest.raises(ValueError, match=message):
            constructor()


def test_store_reads_lists_and_tuples_as_rows():
    rows = [np.array([1, 2]), np.array([3, 4])]
    original_store = SequenceStore.from_sequences(
        [{"a": rows, "b": (5, 6)}] * 2, globals={"y": rows, "z": (0, 1)}
    )
    for store in (original_store, SequenceStore.from_sequences(list(original_store))):
        assert_equal(store[1].tokens, {"a": np.array(rows), "b": np.array([5, 6])})
        assert_equal(store[1].globals, {"y": rows[1][None], "z": np.array([1])})
