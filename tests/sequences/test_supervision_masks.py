"""The fields in which tokenizers and TRL mark the tokens to train on."""

import jax
import numpy as np
import pytest

from jbatch import SequenceLoader, SequenceStore, balanced_weights


@pytest.mark.parametrize("name", ["assistant_masks", "completion_mask"])
@pytest.mark.parametrize("layout", ["padded", "packed", "concatenated"])
def test_zeros_of_supervision_mask_are_unsupervised(name, layout):
    encoded = {"input_ids": [[5, 6, 7, 8], [1, 2, 3]], name: [[0, 0, 1, 1], [0, 1, 0]]}
    loader = SequenceLoader(encoded, 8, batch_size=2, layout=layout)
    (batch,) = loader
    assert batch.targets["input_ids"][batch.loss_mask].tolist() == [7, 8, 2]
    assert batch.mask.sum() == 7
    assert loader.mean_rows("target") == loader.mean_rows("label") == 3
    np.testing.assert_array_equal(jax.jit(lambda batch: batch.loss_mask)(batch), batch.loss_mask)


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_supervision_mask_combines_with_labels_and_may_be_missing(layout):
    examples = [
        {"labels": [5, 6, 7, -100], "assistant_masks": [0, 0, 1, 1]},
        {"labels": [1, 2, 3]},
    ]
    (batch,) = SequenceLoader(
        examples, 8, batch_size=2, layout=layout, optional=["assistant_masks"]
    )
    assert batch.targets["labels"][batch.loss_mask].tolist() == [7, 2, 3]


def test_report_sizes_balance_real_tokens_of_prepadded_data():
    stores = [
        SequenceStore.from_sequences(
            [{"input_ids": [token] * 8, "attention_mask": [1] * length + [0] * (8 - length)}] * 50
        )
        for token, length in [(1, 8), (2, 2)]
    ]
    corpus = SequenceStore.concat(stores)
    sizes = SequenceLoader(corpus, batch_size=1).report().sizes["n_token"]
    weights = balanced_weights(corpus.parts, sizes=sizes)
    loader = SequenceLoader(
        corpus,
        16,
        batch_size=2,
        layout="concatenated",
        shuffle=True,
        weights=weights,
        epoch_size=1000,
    )
    tokens = np.concatenate([batch.tokens["input_ids"][batch.mask] for batch in loader])
    assert (tokens == 1).mean() == pytest.approx(0.5, abs=0.03)
