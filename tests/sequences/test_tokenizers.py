"""Tokenizer output: sequences that are already padded, and sequences with vector labels."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_equal, get_real_ids

from jbatch import SequenceLoader, SequenceStore

RNG = np.random.default_rng(0)
TEXTS = [RNG.integers(1, 99, length).tolist() for length in [12, 0, *RNG.integers(1, 12, 40)]]
FILL_VALUES = {"input_ids": 99, "labels": -100}
V1_STATES_PATH = Path(__file__).parents[1] / "formats/prepadded-1.json"


def encode_text(text, width=0, padding="post"):
    """Returns the fields that a tokenizer produces for `text`, padded to at least `width`."""

    def pad_tokens(tokens, fill_value):
        pad = [fill_value] * (width - len(tokens))
        return tokens + pad if padding == "post" else pad + tokens

    return {
        "input_ids": pad_tokens(text, 99),
        "labels": pad_tokens([token + 1 for token in text], -100),
        "attention_mask": pad_tokens([1] * len(text), 0),
    }


def to_arrow_table(rows):
    return pytest.importorskip("pyarrow").Table.from_pylist(rows)


UNPADDED_EXAMPLES = [encode_text(text) for text in TEXTS]


@pytest.mark.parametrize("padding", ["pre", "post"])
@pytest.mark.parametrize("layout", ["padded", "bucketed", "packed"])
@pytest.mark.parametrize("overlong", ["error", "truncate", "split", "skip"])
def test_tokenizer_padding_is_stripped(padding, layout, overlong):
    options = {"layout": layout, "overlong": overlong, "batch_size": 4, "shuffle": True}
    length = 12 if overlong == "error" else 7
    actual = SequenceLoader([encode_text(text, 16, padding) for text in TEXTS], length, **options)
    padding = None if layout == "packed" else padding
    expected = SequenceLoader(
        UNPADDED_EXAMPLES, length, fill=FILL_VALUES, padding=padding, **options
    )
    assert_equal(list(actual), list(expected))
    assert actual.cut_tokens == expected.cut_tokens
    assert actual.report().fill == expected.report().fill


@pytest.mark.parametrize("padding", ["pre", "post"])
def test_prepadded_rows_round_trip(padding, tmp_path):
    examples = [encode_text(text, 16, padding) for text in TEXTS]
    loader = SequenceLoader(SequenceStore.write(tmp_path, examples), batch_size=len(examples))
    (batch,) = pickle.loads(pickle.dumps(loader))
    for field, rows in batch.tokens.items():
        assert rows.tolist() == [example[field] for example in examples]
    assert_equal(batch.mask, batch.tokens["attention_mask"] > 0)
    predictions = loader.predict(lambda batch: batch.tokens["input_ids"], per="token", missing=99)
    assert predictions.reshape(-1, 16).tolist() == [example["input_ids"] for example in examples]


def test_padding_is_stripped_per_side_and_explicit_options_take_precedence():
    options = {"batch_size": 4, "padding": "pre", "fill": {"input_ids": 7, "labels": -1}}
    padded_pairs = [{"a": encode_text(text, 16), "b": encode_text(text[:3], 5)} for text in TEXTS]
    unpadded_pairs = [{"a": encode_text(text), "b": encode_text(text[:3])} for text in TEXTS]
    actual = SequenceLoader(padded_pairs, {"a": 12, "b": 3}, **options)
    expected = SequenceLoader(unpadded_pairs, {"a": 12, "b": 3}, **options)
    assert_equal(list(actual), list(expected))


def test_zeros_of_binary_mask_are_never_real():
    def get_lengths(*masks, **options):
        examples = [
            {"ids": [1] * 4, "score": [np.nan] * 4, "attention_mask": mask} for mask in masks
        ]
        (batch,) = SequenceLoader(examples, batch_size=len(masks), **options)
        return batch.mask.sum(axis=1).tolist()

    assert get_lengths([1, 0, 0, 1], [0, 1, 0, 1], [0, 1, 1, 0], [0, 0, 0, 0]) == [2, 2, 2, 0]
    assert get_lengths([True, False, False, False], None, optional=["attention_mask"]) == [1, 4]
    assert get_lengths([0.0, 0.0, 0.0, -np.inf]) == [4]


def test_increasing_position_ids_do_not_prevent_stripping_padding():
    (batch,) = SequenceLoader([encode_text([5], 3) | {"position_ids": [0, 1, 2]}], batch_size=1)
    assert batch.mask.tolist() == [[True, False, False]]


def test_example_with_leading_batch_dimension_raises():
    examples = [{field: np.array([row]) for field, row in encode_text([5, 6], 3).items()}] * 2
    with pytest.raises(ValueError, match="without return_tensors="):
        SequenceLoader(examples, 4, batch_size=2, layout="packed")


@pytest.mark.parametrize("as_table", [False, True])
def test_chat_messages_are_stored_as_text(as_table):
    chats = [[], [{"role": "user", "content": "hi"}, {"role": "assistant", "content": None}]]
    examples = [{"ids": [1, 2], "messages": chat} for chat in chats]
    store = SequenceStore.from_sequences(to_arrow_table(examples) if as_table else examples)
    assert store[1].tokens.keys() == {"ids"}
    assert store.field("messages").tolist() == chats


def test_target_longer_than_source_is_not_truncated():
    examples = [
        {"input_ids": [5, 0, 0], "attention_mask": [1, 0, 0], "labels": [7, 8, -100]},
        {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "labels": [7, 8, 9]},
    ]
    (batch,) = SequenceLoader(examples, batch_size=2)
    assert batch.tokens["labels"].tolist() == [[7, 8, -100], [7, 8, 9]]
    assert batch.mask.tolist() == [[1, 0, 0], [1, 1, 0]]


@pytest.mark.parametrize("padding", ["pre", "post"])
def test_label_in_padding_preserves_only_its_token(padding):
    examples = [encode_text(text, 16, padding) for text in TEXTS]
    padding_index = len(TEXTS[2]) if padding == "post" else -len(TEXTS[2]) - 1
    examples[2]["labels"][padding_index] = 7
    expected_lengths = [len(text) for text in TEXTS]
    (batch,) = SequenceLoader(examples, batch_size=len(examples))
    assert batch.mask.sum(axis=1).tolist() == expected_lengths
    for field, rows in batch.tokens.items():
        assert rows.tolist() == [example[field] for example in examples]


def test_targets_padded_to_source_width_keep_all_tokens():
    targets = [text[:5] for text in TEXTS[::-1]]
    examples = [
        encode_text(text, 16) | {"labels": encode_text(target, 16)["labels"]}
        for text, target in zip(TEXTS, targets, strict=True)
    ]
    (batch,) = SequenceLoader(examples, 32, batch_size=64, layout="packed", shuffle=True)
    labels = batch.tokens["labels"]
    assert sorted(labels[labels != -100] - 1) == sorted(np.concatenate(targets))
    assert batch.mask.sum() == sum(map(len, TEXTS))
    assert (batch.segment_ids > 0).sum() == sum(map(max, map(len, TEXTS), map(len, targets)))


@pytest.mark.parametrize("maybe_jit", [lambda function: function, jax.jit])
def test_packed_attention_mask_respects_input_mask(maybe_jit):
    examples = [{"ids": [1, 2, 3], "attention_mask": [1, 0, 1]}, {"ids": [4, 5]}]
    (batch,) = SequenceLoader(
        examples, 7, batch_size=1, layout="packed", optional=["attention_mask"]
    )
    attention_mask = maybe_jit(lambda batch: batch.attention_mask(causal=False))(batch)[0, 0]
    expected_keys = [[0, 2], [0, 1, 2], [0, 2], [3, 4], [3, 4], [5, 6], [5, 6]]
    assert [np.flatnonzero(row).tolist() for row in attention_mask] == expected_keys


@pytest.mark.parametrize("layout", ["padded", "bucketed", "packed"])
def test_set_state_rejects_reordered_prepadded_dataset(layout):
    examples = [encode_text(text, 16) for text in TEXTS]
    loader = SequenceLoader(examples, batch_size=4, layout=layout)
    reversed_loader = SequenceLoader(examples[::-1], batch_size=4, layout=layout)
    with pytest.raises(ValueError, match="saved with other data"):
        reversed_loader.set_state(loader.get_state())


@pytest.mark.parametrize("saved", json.loads(V1_STATES_PATH.read_text()))
def test_v1_state_resumes_prepadded_epoch(saved):
    masks = [[1] * length + [0] * (width - length) for width in (8, 12) for length in range(1, 9)]
    columns = {"ids": masks, "attention_mask": masks}
    loader = SequenceLoader(columns, batch_size=2, shuffle=True, **saved["options"])
    resumed_loader = SequenceLoader(columns, batch_size=2, shuffle=True, **saved["options"])
    loader.set_state(saved["state"])
    step_count = len(loader)
    assert get_real_ids(pickle.loads(pickle.dumps(loader))) == saved["rest"]
    first_batch = next(iter(loader))
    resumed_loader.set_state(json.loads(json.dumps(loader.get_state())))
    batches = [first_batch, *resumed_loader]
    assert get_real_ids(batches) == saved["rest"]
    assert len(batches) == step_count
    assert resumed_loader.get_state()["epoch"] == 1
    assert_equal(list(resumed_loader), list(loader.epoch(1)))


@pytest.mark.parametrize("as_table", [False, True])
def test_per_sequence_vectors_and_nested_scalars_become_globals(as_table, tmp_path):
    def make_source(rows):
        return to_arrow_table(rows) if as_table else rows

    examples = [
        {"ids": [1] * length, "labels": [length, 0.5], "meta": {"n": length}}
        for length in (2, 2, 3, 1)
    ]
    axes = {"labels": "n_sequence"}
    expected = {
        "labels": np.array([example["labels"] for example in examples]),
        "meta": {"n": np.array([2, 2, 3, 1])},
    }
    with pytest.raises(ValueError, match=r"axes={'labels': 'n_sequence'}"):
        SequenceLoader(make_source(examples), batch_size=4)
    with pytest.raises(ValueError, match="unknown field 'lables'"):
        SequenceLoader(make_source(examples), batch_size=4, axes=axes | {"lables": "n_sequence"})
    (batch,) = SequenceLoader(make_source(examples), batch_size=4, axes=axes)
    assert_equal(batch.globals, expected)
    store = SequenceStore.write(tmp_path, make_source(examples), axes=axes)
    (stored_batch,) = SequenceLoader(store, batch_size=4)
    assert_equal(stored_batch, batch)
    pairs = [{"a": example, "b": example, "meta": example["meta"]} for example in examples]
    (batch,) = SequenceLoader(make_source(pairs), {"a": 3, "b": 3}, batch_size=4, axes=axes)
    assert_equal(batch["b"].globals, {"a": expected, "b": expected, "meta": expected["meta"]})
