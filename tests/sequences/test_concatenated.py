"""`SequenceLoader` with `layout="concatenated"`."""

import json
import pickle
from itertools import islice, permutations

import grain
import jax
import numpy as np
import pytest
from helpers import assert_equal, get_signature

from jbatch import SequenceLoader, SequenceStore

RNG = np.random.default_rng(0)
LENGTHS = [16, 0, 40, 1, 7, *RNG.geometric(0.15, 60) - 1]
TOKENS = np.arange(1, sum(LENGTHS) + 1)
TEXTS = np.split(TOKENS, np.cumsum(LENGTHS)[:-1])
OWNERS = np.append(-1, np.arange(len(TEXTS)).repeat(LENGTHS))  # The text of each token value.


def make_loader(source=TEXTS, length=16, **options):
    return SequenceLoader(source, length, layout="concatenated", **{"batch_size": 2, **options})


def make_mesh(device_count):
    return jax.sharding.Mesh(jax.devices("cpu")[:device_count], ("data",))


def get_real_tokens(batches):
    batches = jax.device_get(list(batches))
    return [token for batch in batches for token in batch.tokens[batch.mask].tolist()]


@pytest.mark.parametrize("length", [5, 16, 64])
def test_rows_match_grain_concat_then_split(length):
    examples = [{"ids": text} for text in TEXTS if len(text)]
    dataset = grain.MapDataset.source(examples).to_iter_dataset(grain.ReadOptions(0, 0))
    rows = list(
        grain.experimental.ConcatThenSplitIterDataset(dataset, length_struct={"ids": length})
    )
    actual = [
        {
            "ids": batch.tokens["ids"][0],
            "ids_segment_ids": batch.segment_ids[0],
            "ids_positions": batch.positions[0],
        }
        for batch in make_loader(examples, length, batch_size=1)
    ]
    assert_equal(actual, rows)


@pytest.mark.parametrize(
    "options", [{}, {"sharding": make_mesh(4), "stack": 2}, {"max_segments": 2}, {"length": 1}]
)
def test_shuffled_epoch_has_each_token_once_and_no_target_across_sequences(options):
    store = SequenceStore.from_sequences(TEXTS, globals=range(len(TEXTS)))
    loader = make_loader(store, shuffle=True, **options)
    epochs = [jax.device_get(list(loader)) for _ in range(2)]
    assert get_real_tokens(epochs[0]) != get_real_tokens(epochs[1])
    assert loader.total_steps(2) == sum(map(len, epochs))
    for batches in epochs:
        assert sorted(get_real_tokens(batches)) == TOKENS.tolist()
        assert len(set(map(get_signature, batches))) == 1
        for batch in batches:
            owners = OWNERS[batch.tokens]
            slots = batch.segment_ids - batch.mask
            for values in (batch.ids, batch.globals):
                assert (np.take_along_axis(values, slots, -1) == owners)[batch.mask].all()
            is_continued = (owners[..., 1:] == owners[..., :-1]) & batch.mask[..., 1:]
            assert_equal(batch.target_mask[..., :-1], is_continued)
            assert (batch.targets == batch.tokens + 1)[batch.target_mask].all()


def test_default_max_segments_holds_any_order():
    lengths = [1, 1, 2, 9, 7]
    for order in permutations(lengths):
        loader = make_loader([[1] * length for length in order], 6, batch_size=4)
        assert loader.epoch(0)[0].mask.sum(axis=1).tolist() == [6, 6, 6, 2]


def test_max_segments_ends_row_early():
    (batch,) = make_loader([[1], [2], [3, 4, 5, 6, 7], [8]], 4, batch_size=3, max_segments=2)
    assert batch.tokens.tolist() == [[1, 2, 0, 0], [3, 4, 5, 6], [7, 8, 0, 0]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_weights_repeat_whole_sequences(shuffle):
    weights = np.arange(len(TEXTS)) % 3
    loader = make_loader(weights=weights, epoch_size=weights.sum(), shuffle=shuffle)
    assert len(loader) == -(-(weights @ LENGTHS) // 32)
    assert sorted(get_real_tokens(loader)) == TOKENS.repeat(weights[OWNERS[1:]]).tolist()
    assert_equal(loader.predict(lambda batch: batch.tokens, per="token"), TOKENS)


def test_sampler_determines_order_of_sequences():
    class Reversed:
        def epoch(self, epoch):
            return np.arange(len(TEXTS))[::-1]

    assert get_real_tokens(make_loader(sampler=Reversed())) == np.concatenate(TEXTS[::-1]).tolist()


@pytest.mark.parametrize("options", [{}, {"prefetch": 2}, {"epoch_size": 30}])
def test_resume_at_every_step_yields_remaining_batches(options):
    loader = make_loader(shuffle=True, **options)
    list(loader)
    states = [loader.get_state()]
    batches = []
    for batch in loader:
        batches.append(batch)
        states.append(json.loads(json.dumps(loader.get_state())))
    for step, state in enumerate(states[:-1]):
        resumed_loader = make_loader(shuffle=True, **options)
        resumed_loader.set_state(state)
        assert_equal(list(resumed_loader), batches[step:])
        assert_equal(loader.epoch(1)[step], batches[step])


def test_resume_on_other_device_count_yields_each_token_once():
    loader = make_loader(shuffle=True, sharding=make_mesh(2))
    tokens = get_real_tokens(islice(loader, 3))
    resumed_loader = make_loader(shuffle=True, sharding=make_mesh(3))
    resumed_loader.set_state(loader.get_state())
    assert sorted(tokens + get_real_tokens(resumed_loader)) == TOKENS.tolist()


def test_predict_report_and_pickle_cover_all_tokens(tmp_path):
    store = SequenceStore.write(tmp_path, TEXTS)
    loader = pickle.loads(pickle.dumps(make_loader(store, shuffle=True)))
    assert_equal(loader.predict(lambda batch: batch.tokens, per="token"), TOKENS)
    assert loader.report().fill["n_token"] == len(TOKENS) / (32 * len(loader))
    assert loader.mean_rows("token") == len(TOKENS) / len(loader)
    assert loader.mean_rows() == np.mean([batch.sequence_mask.sum() for batch in loader.epoch(0)])
    with pytest.raises(ValueError, match="Use per='token'"):
        loader.predict(lambda batch: batch.ids)


def test_tokenizer_padding_is_stripped_before_concatenation():
    encoded = {
        "input_ids": [[9, 1, 2, 3], [9, 4, 5, 6]],
        "labels": [[-100, -100, 2, 3], [-100, 4, 5, 6]],
        "attention_mask": [[0, 1, 1, 1], [0, 1, 0, 1]],
    }
    loader = make_loader(encoded, 4)
    (batch,) = loader
    assert batch.tokens["labels"].tolist() == [[-100, 2, 3, 4], [5, 6, -100, -100]]
    predictions = loader.predict(lambda batch: batch.tokens["input_ids"], "token", missing=0)
    assert predictions.tolist() == [0, 1, 2, 3, 0, 4, 0, 6]


@pytest.mark.parametrize("texts", [[], [[], []]])
def test_dataset_without_tokens_has_no_batches(texts):
    assert list(make_loader(texts)) == []


@pytest.mark.parametrize(
    "options",
    [
        {"overlong": "truncate"},
        {"truncating": "pre"},
        {"headroom": 0.1},
        {"packing": "tight"},
        {"transform": lambda example, rng: example},
        {"source": {"a": [[1]], "b": [[2]]}, "length": {"a": 2, "b": 2}},
    ],
)
def test_option_of_packed_layout_raises(options):
    options = {"source": [[1, 2]], "length": 4, "batch_size": 1, **options}
    with pytest.raises(ValueError, match="layout='packed'"):
        SequenceLoader(layout="concatenated", **options)
    assert len(SequenceLoader(layout="packed", **options)) == 1
