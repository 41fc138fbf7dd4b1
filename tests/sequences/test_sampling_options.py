"""`sampler=`, `weights=` and `epoch_size=` in the loaders of sequences and items."""

from itertools import islice

import numpy as np
import pytest
from helpers import assert_equal, get_real_ids, pack_next_fit

from jbatch import ItemLoader, NodeSequenceLoader, SequenceLoader

TEXTS = [[index + 1] * length for index, length in enumerate([3, 1, 7, 2, 12, 4])]
GRAPHS = [{"tokens": text, "token_counts": [len(text)], "labels": [0]} for text in TEXTS]
LOADERS = {
    "padded": lambda **options: SequenceLoader(TEXTS, batch_size=2, **options),
    "packed": lambda **options: SequenceLoader(TEXTS, batch_size=1, layout="packed", **options),
    "nodes": lambda **options: NodeSequenceLoader(GRAPHS, 12, 1, batch_size=2, **options),
    "items": lambda **options: ItemLoader(range(6), batch_size=2, **options),
}


class ListSampler:
    def __init__(self, *epochs):
        self.epochs = epochs

    def epoch(self, epoch):
        return self.epochs[epoch % len(self.epochs)]


@pytest.mark.parametrize("name", LOADERS)
def test_sampler_determines_order_and_resumes(name):
    sampler = ListSampler([4, 0, 0, 5, 2, 4], [1, 3])
    loader = LOADERS[name](sampler=sampler)
    consumed_ids = get_real_ids(islice(loader, 1))
    resumed_loader = LOADERS[name](sampler=sampler)
    resumed_loader.set_state(loader.get_state())
    assert consumed_ids + get_real_ids(resumed_loader) == [4, 0, 0, 5, 2, 4]
    assert get_real_ids(resumed_loader) == [1, 3]
    with pytest.raises(ValueError, match="shuffle= cannot apply"):
        LOADERS[name](sampler=sampler, shuffle=True)


@pytest.mark.parametrize("name", ["nodes", "items"])
def test_weights_determine_counts_and_appear_in_state_only_if_passed(name):
    weights = [0, 1, 2, 3, 0, 1]
    loader = LOADERS[name](weights=weights, epoch_size=14, shuffle=True)
    assert_equal(np.bincount(get_real_ids(loader)), 2 * np.array(weights))
    unweighted_loader = LOADERS[name](shuffle=True)
    assert unweighted_loader.get_state()["order"] == {"shuffle": True, "seed": 0}
    with pytest.raises(ValueError, match="weights"):
        unweighted_loader.set_state(loader.get_state())


def test_flat_order_is_packed_by_next_fit():
    order = [5, 3, 2, 1, 4, 0]
    loader = LOADERS["packed"](sampler=ListSampler(order))
    bins = pack_next_fit(np.array([len(TEXTS[index]) for index in order]), 12)
    assert [get_real_ids([batch]) for batch in loader] == [[order[i] for i in row] for row in bins]


def test_sampler_bins_become_packed_rows():
    loader = LOADERS["packed"](sampler=ListSampler([[1], [3, 0]]))
    assert [batch.tokens[batch.mask].tolist() for batch in loader] == [[2], [4, 4, 1, 1, 1]]
    assert loader.predict(lambda batch: batch.ids).tolist() == list(range(6))
    with pytest.raises(ValueError, match="13 rows on n_token"):
        LOADERS["packed"](sampler=ListSampler([[4, 1]]))


def test_sampler_respects_buckets_and_skipped_sequences():
    options = {"layout": "bucketed", "buckets": [2, 8], "overlong": "skip"}
    loader = SequenceLoader(TEXTS, batch_size=1, sampler=ListSampler([2, 4, 1, 0, 3]), **options)
    actual = [(*get_real_ids([batch]), batch.mask.shape[1]) for batch in loader]
    assert actual == [(2, 8), (1, 2), (0, 8), (3, 2)]


def test_sampler_with_split_raises():
    with pytest.raises(ValueError, match="overlong='split' cannot apply"):
        SequenceLoader(TEXTS, 4, batch_size=1, overlong="split", sampler=ListSampler([0]))
