"""Streams of numpy arrays take the fast path, and yield what streams of lists yield."""

import numpy as np
import pytest
from helpers import assert_equal

from jbatch import SequenceStream


def make_example(index):
    tokens = np.arange(1, 2 + index % 5)
    example = {"input_ids": tokens, "labels": np.where(tokens % 2, -100, tokens)}
    if index % 7 == 3:
        example["input_ids"] = tokens.tolist()  # Does not match the first example.
    if index % 11 == 5:
        del example["labels"]
    return example


def convert_to_lists(example):
    return {key: np.asarray(value).tolist() for key, value in example.items()}


def stream_examples(examples, lookahead):
    return list(SequenceStream(examples, 8, batch_size=2, lookahead=lookahead, optional=["labels"]))


@pytest.mark.parametrize("lookahead", [3, 16, 100])
def test_arrays_match_lists(lookahead):
    examples = [make_example(index) for index in range(60)]
    actual = stream_examples(iter(examples), lookahead)
    assert_equal(actual, stream_examples(map(convert_to_lists, examples), lookahead))


def test_reused_buffer_is_copied():
    def generate_examples():
        buffer = np.zeros(4, np.int32)
        for index in range(1, 41):
            buffer[:] = index
            yield buffer

    batches = SequenceStream(generate_examples(), 4, batch_size=2, lookahead=8, layout="padded")
    assert [token for batch in batches for token in batch.tokens[:, 0]] == list(range(1, 41))


@pytest.mark.parametrize("position", [0, 2, 20])
def test_array_that_overflows_int32_raises(position):
    examples = [{"tokens": np.array([2**40 if index == position else 1])} for index in range(30)]
    with pytest.raises(ValueError, match=str(2**40)):
        list(SequenceStream(examples, 4, batch_size=2, lookahead=8))
