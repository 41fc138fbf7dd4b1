"""`pad_sequences`: parity with Keras, input memory layouts and lossless dtype conversion."""

import jax
import numpy as np
import pytest
from helpers import assert_equal

from jbatch import SequenceLoader, pad_sequences

RNG = np.random.default_rng(0)
TEXTS = [RNG.integers(1, 99, length).tolist() for length in RNG.geometric(0.08, 150) - 1]


@pytest.mark.parametrize("padding", ["pre", "post"])
@pytest.mark.parametrize("truncating", ["pre", "post"])
def test_padding_matches_keras(padding, truncating):
    import keras

    modes = {"padding": padding, "truncating": truncating}
    vectors = [np.reshape(text[: len(text) // 2 * 2], (-1, 2)).astype("i4") for text in TEXTS]
    for sequences, length, fill_value in (
        ([[1, 2, 3, 4], [5], []], 3, 0),
        (TEXTS, None, -1),
        (vectors, 5, [-1, -2]),
    ):
        expected = keras.utils.pad_sequences(sequences, length, value=fill_value, **modes)
        values, mask = pad_sequences(sequences, length, value=fill_value, **modes)
        assert_equal(values, expected)
        assert values.dtype == np.int32
        assert_equal(mask, (expected > 0).reshape(*mask.shape, -1)[..., 0])
        options = {"overlong": "truncate", "fill": {"tokens": fill_value}, **modes}
        (batch,) = SequenceLoader(sequences, length, batch_size=len(sequences), **options)
        assert_equal((batch.tokens, batch.mask), (expected, mask))


def test_pad_sequences_preserves_values_or_raises():
    import torch

    assert pad_sequences([[1, 2, 3, 4], [5]], 3)[0].tolist() == [[1, 2, 3], [0, 0, 5]]
    assert pad_sequences([[1.9, -1.9], [1]])[0].tolist() == [[1.9, -1.9], [0, 1]]
    assert pad_sequences([[2**40], torch.tensor([1])])[0].tolist() == [[2**40], [1]]
    assert pad_sequences([np.uint8([7]), []], value=-1)[0].tolist() == [[7], [-1]]
    assert pad_sequences([], 3)[0].shape == (0, 3)
    for sequences, options, message in [
        ([[1.9]], {"dtype": "int32"}, "cannot hold"),
        ([[2**40]], {"dtype": "int32"}, "cannot hold"),
        ([[]], {"padding": "middle"}, "Unknown padding"),
        ([1, 2], {}, "each with a length"),
        ([[[1, 2]], [[1]]], {}, "Sequence 1 has rows of shape"),
        ([], {}, "maxlen is needed"),
        ([[1]], {"value": "x"}, "must hold numbers"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            pad_sequences(sequences, **options)


@pytest.mark.parametrize("dtype", ["u1", "i8", ">i4", "f4", "c8", "?", jax.numpy.bfloat16])
@pytest.mark.parametrize("mode", ["pre", "post"])
def test_pad_sequences_copies_contiguous_and_strided_arrays(dtype, mode):
    arrays = [np.outer(text, [1, 2]).astype(dtype) for text in TEXTS[:20]]
    strided_arrays = [array.repeat(2, axis=1)[:, ::2] for array in arrays]
    mixed_arrays = [*arrays[:-1], strided_arrays[-1]]
    for width in (0, 9):
        expected = np.ones((20, width, 2), np.dtype(dtype).newbyteorder("="))
        expected_mask = np.zeros((20, width), bool)
        for row, array in enumerate(arrays):
            length = min(len(array), width)
            columns = slice(length) if mode == "post" else slice(width - length, width)
            start = 0 if mode == "post" else len(array) - length
            expected[row, columns] = array[start : start + length]
            expected_mask[row, columns] = True
        for sequences in (arrays, strided_arrays, mixed_arrays, iter(arrays)):
            values, mask = pad_sequences(sequences, width, padding=mode, truncating=mode, value=1)
            assert_equal((values, mask), (expected, expected_mask))
            assert values.dtype == expected.dtype


def test_pad_sequences_converts_arrays_and_lists_losslessly():
    for sequences, options, expected, expected_dtype in [
        ([np.uint8([7, 8]), np.uint8([9])], {"value": -1}, [[7, 8], [-1, 9]], "i8"),
        ([np.int64([7, 8]), np.int64([9])], {"dtype": "i2"}, [[7, 8], [0, 9]], "i2"),
        ([np.int32([7, 8]), np.float64([0.5])], {}, [[7, 8], [0, 0.5]], "f8"),
        ([[-100, 8], [9]], {}, [[-100, 8], [0, 9]], "i4"),
        ([[2**31, 8], [9]], {}, [[2**31, 8], [0, 9]], "u4"),
        ([[2**31, -8], [9]], {}, [[2**31, -8], [0, 9]], "i8"),
    ]:
        values, _ = pad_sequences(sequences, **options)
        assert (values.tolist(), values.dtype) == (expected, expected_dtype)
    with pytest.raises(ValueError, match="Sequence 1 has rows of shape"):
        pad_sequences([np.ones((1, 2)), np.ones((1, 3))])


def test_pad_sequences_preserves_large_integers_or_raises():
    with jax.enable_x64():
        assert pad_sequences([[2**63 + 1, 1]])[0].tolist() == [[2**63 + 1, 1]]
    with pytest.raises(ValueError, match="no single dtype"):
        pad_sequences([[2**53 + 1, 0.5]])
