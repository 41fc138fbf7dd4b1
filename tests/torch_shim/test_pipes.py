"""DataPipe operations chained onto a `MinibatchSampler`."""

import pickle

import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper
from torch_helpers import ignore_worker_warnings

from jbatch.torch import ItemSet, MinibatchSampler

# The batches that `make_sampler()` yields.
BATCH_0 = [0, 1]
BATCH_1 = [2, 3]
BATCH_2 = [4]
BATCHES = [BATCH_0, BATCH_1, BATCH_2]


def make_sampler():
    return MinibatchSampler(ItemSet(range(5)), 2)


def convert_to_lists(value):
    """Recursively converts the tuples and tensors in `value` to lists."""
    if isinstance(value, list | tuple):
        return [convert_to_lists(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def swap_enumerated_columns(pipe):
    index_pipe, batch_pipe = pipe.enumerate().unzip(2)
    return batch_pipe.zip(index_pipe)


@pytest.mark.parametrize(
    ("chain_operations", "expected"),
    [
        (lambda pipe: pipe.enumerate(), [[0, BATCH_0], [1, BATCH_1], [2, BATCH_2]]),
        (
            lambda pipe: pipe.filter(lambda ids: ids.sum() > 1).enumerate(5),
            [[5, BATCH_1], [6, BATCH_2]],
        ),
        (
            lambda pipe: pipe.enumerate().filter(lambda index: index == 1, input_col=0),
            [[1, BATCH_1]],
        ),
        (lambda pipe: pipe.enumerate().map(lambda ids: len(ids), 1).header(2), [[0, 2], [1, 2]]),
        (lambda pipe: pipe.batch(2).enumerate(), [[0, [BATCH_0, BATCH_1]], [1, [BATCH_2]]]),
        (lambda pipe: pipe.batch(2, drop_last=True).unbatch(), [BATCH_0, BATCH_1]),
        (
            lambda pipe: pipe.zip(pipe.map(len)).header(None),
            [[BATCH_0, 2], [BATCH_1, 2], [BATCH_2, 1]],
        ),
        (lambda pipe: IterableWrapper("ab").zip(pipe), [["a", BATCH_0], ["b", BATCH_1]]),
        (lambda pipe: pipe.header(1).concat(pipe).header(3), [BATCH_0, BATCH_0, BATCH_1]),
        (
            lambda pipe: pipe.header(1).zip_longest(pipe.header(2), fill_value=9),
            [[BATCH_0, BATCH_0], [9, BATCH_1]],
        ),
        (lambda pipe: pipe.cycle(2), BATCHES * 2),
        (lambda pipe: pipe.cycle().header(4), [*BATCHES, BATCH_0]),
        (lambda pipe: pipe.header(0).cycle(), []),
        (lambda pipe: pipe.repeat(2), [BATCH_0, BATCH_0, BATCH_1, BATCH_1, BATCH_2, BATCH_2]),
        (lambda pipe: pipe.flatmap(), [0, 1, 2, 3, 4]),
        (
            lambda pipe: pipe.enumerate().flatmap(lambda index, ids: [ids] * index, [0, 1]),
            [BATCH_1, BATCH_2, BATCH_2],
        ),
        (lambda pipe: pipe.map_batches(reversed, 2), [BATCH_1, BATCH_0, BATCH_2]),
        (lambda pipe: pipe.enumerate().unzip(2, columns_to_skip=[0])[0], BATCHES),
        (swap_enumerated_columns, [[BATCH_0, 0], [BATCH_1, 1], [BATCH_2, 2]]),
    ],
)
def test_chained_operations_yield_same_items_every_iteration(chain_operations, expected):
    pipe = chain_operations(make_sampler())
    assert [convert_to_lists(list(pipe)) for _ in range(2)] == [expected, expected]


def test_shuffle_matches_torch():
    pipe = MinibatchSampler(ItemSet(range(50)), 2).shuffle(buffer_size=9).set_seed(3).enumerate()
    batches = torch.arange(50).view(-1, 2).tolist()
    torch_pipe = IterableWrapper(batches).shuffle(buffer_size=9).set_seed(3)
    assert convert_to_lists([ids for _, ids in pipe]) == list(torch_pipe)


def test_pipe_supports_independent_iterators_set_length_and_pickle():
    pipe = make_sampler().map(len).enumerate().set_length(3)
    assert [left == right for left, right in zip(pipe, pipe, strict=True)] == [True] * len(pipe)
    assert list(pickle.loads(pickle.dumps(pipe))) == [(0, 2), (1, 2), (2, 1)]
    with pytest.raises(AttributeError, match="no attribute 'nothing'"):
        pipe.nothing()


@ignore_worker_warnings
def test_sharding_filter_partitions_batches_across_workers():
    pipe = make_sampler().map(lambda ids: ids).sharding_filter().filter(lambda ids: True)
    loader = DataLoader(pipe, None, num_workers=2, multiprocessing_context="fork")
    assert convert_to_lists(list(loader)) == BATCHES


def raise_stop_iteration(*_):
    raise StopIteration


class UnsizedFailingDataset:
    """Raises `StopIteration` at index 3."""

    def __getitem__(self, index):
        return raise_stop_iteration() if index == 3 else range(10)[index]


class SizedFailingDataset(UnsizedFailingDataset):
    def __len__(self):
        return 10


@pytest.mark.parametrize(
    "pipe",
    [
        make_sampler().map(raise_stop_iteration),
        make_sampler().enumerate().map(raise_stop_iteration, 0),
        make_sampler().filter(raise_stop_iteration),
        make_sampler().flatmap(raise_stop_iteration),
        make_sampler().map_batches(raise_stop_iteration, 2),
        MinibatchSampler(ItemSet(SizedFailingDataset()), 2),
        MinibatchSampler(ItemSet(UnsizedFailingDataset()), 2),
        ItemSet(SizedFailingDataset()),
    ],
)
def test_stop_iteration_from_user_code_raises_runtime_error(pipe):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(pipe)
