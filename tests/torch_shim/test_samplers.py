"""The samplers in `jbatch.torch`, on the documented examples and known bugs of the originals."""

import numpy as np
import pytest
import torch
from torch_geometric import loader as pyg
from torch_geometric.data import Data
from torch_helpers import (
    assert_identical,
    make_heterogeneous_data,
    make_homogeneous_data,
    make_in_memory_dataset,
    make_samples,
)

from jbatch.torch import (
    BPTTBatchSampler,
    BPTTSampler,
    DynamicBatchSampler,
    ItemSet,
    ItemSetDict,
    MinibatchSampler,
)

SKIP_OVERSIZED = {"skip_too_big": True}


@pytest.mark.parametrize(
    ("sizes", "overrides", "expected"),
    [
        ([4, 3, 3, 5, 6, 2], {}, [[0, 1, 2], [3], [4, 5]]),
        ([10, 0, 0, 1], {}, [[0, 1, 2], [3]]),
        ([6, 6, 6], {"num_steps": 2}, [[0], [1]]),
        ([20, 3, 3], SKIP_OVERSIZED, [[1, 2]]),
        ([20, 6, 6, 6], SKIP_OVERSIZED, [[1], [2], [3]]),
        ([3, 3, 20], SKIP_OVERSIZED, [[0, 1]]),
        ([3, 20, 3, 3], SKIP_OVERSIZED, [[0, 2, 3]]),
        ([3, 20, 3, 3], {}, [[0], [1], [2, 3]]),
        ([0, 20, 0, 3], {}, [[0], [1], [2, 3]]),
        ([3, 3, 3], {"num_steps": 5}, [[0, 1, 2]]),
        ([3, 3, 3], {"num_steps": 0}, []),
        (
            [400, *range(100, 110)],
            {**SKIP_OVERSIZED, "max_num": 300, "num_steps": 2},
            [[1, 2], [3, 4]],
        ),
    ],
)
def test_dynamic_batch_sampler_yields_expected_batches(sizes, overrides, expected):
    graphs = [Data(x=torch.ones(n_node)) for n_node in sizes]
    options = {"max_num": 10, **overrides}
    oversized_ids = [index for index, size in enumerate(sizes) if size > options["max_num"]]
    for dataset, precomputed_sizes in (
        (graphs, None),
        (make_in_memory_dataset(graphs), None),
        ([None] * len(sizes), sizes),
    ):
        sampler = DynamicBatchSampler(dataset, **options, sizes=precomputed_sizes)
        assert len(sampler) == len(expected)
        assert list(sampler) == expected
        assert sampler.skipped == (oversized_ids if sampler.skip_too_big else [])


@pytest.mark.parametrize("skip_too_big", [False, True])
@pytest.mark.parametrize("max_num", [1, 4, 6.5, float("inf")])
def test_precomputed_sizes_match_measured_sizes(max_num, skip_too_big):
    for seed in range(20):
        sizes = np.random.default_rng(seed).choice([0, 0, 1, 2, 5, 9], seed)
        graphs = [Data(num_nodes=n_node) for n_node in sizes.tolist()]
        options = {"skip_too_big": skip_too_big, "num_steps": 3 if seed % 2 else None}
        precomputed_sampler = DynamicBatchSampler(graphs, max_num, **options, sizes=sizes)
        measuring_sampler = DynamicBatchSampler(graphs, max_num, **options)
        assert list(precomputed_sampler) == list(measuring_sampler)
        assert precomputed_sampler.skipped == measuring_sampler.skipped


@pytest.mark.parametrize("mode", ["node", "edge"])
@pytest.mark.parametrize("make_sample", [make_homogeneous_data, make_heterogeneous_data])
def test_shuffled_dynamic_batches_match_pyg_with_same_seed(make_sample, mode):
    def sample_two_epochs(sampler_class, dataset):
        torch.manual_seed(1)
        sampler = sampler_class(dataset, 25, mode, shuffle=True)
        return [ids for _ in range(2) for ids in sampler]

    graphs = make_samples(make_sample, count=60)
    for dataset in (graphs, make_in_memory_dataset(graphs)[10:]):
        actual = sample_two_epochs(DynamicBatchSampler, dataset)
        expected = sample_two_epochs(pyg.DynamicBatchSampler, dataset)
        assert actual == expected


def test_dynamic_batch_sampler_len_is_exact_or_raises_type_error():
    graphs = make_samples(make_homogeneous_data, count=60)
    with pytest.raises(TypeError, match="DynamicBatchSampler"):
        len(DynamicBatchSampler(graphs, 7, shuffle=True))
    sampler = DynamicBatchSampler(graphs, 7, shuffle=True, num_steps=99)
    for _ in range(10):
        batch_count = len(sampler)
        torch.rand(())
        assert sum(1 for _ in sampler) == batch_count
    assert list(DynamicBatchSampler([], 1)) == []


def test_dynamic_batch_sampler_rereads_sizes_every_epoch():
    graphs = make_samples(make_homogeneous_data, count=60)
    sampler = DynamicBatchSampler(graphs, 1000)
    assert len(list(sampler)) == 1
    graphs[30] = Data(num_nodes=1000)
    assert len(list(sampler)) == 3


def test_dynamic_batch_sampler_validates_options():
    graphs = make_samples(make_homogeneous_data, count=60)
    for options in (
        {"max_num": 0},
        {"max_num": 1, "mode": "graph"},
        {"max_num": 1, "num_steps": -1},
    ):
        with pytest.raises(ValueError, match=list(options)[-1]):
            DynamicBatchSampler(graphs, **options)


LIKE_EDGE_TYPE = ("user", "like", "item")
FOLLOW_EDGE_TYPE = ("user", "follow", "user")


def make_range(first, last, column_count=None):
    """Returns `first` to `last` inclusive, as a matrix if `column_count` is set."""
    values = torch.arange(first, last + 1)
    return values if column_count is None else values.reshape(-1, column_count)


def make_heterogeneous_items(like_columns=(), follow_columns=()):
    """Returns the endpoints of 5 "like" and 6 "follow" edges, followed by the extra columns."""
    return {
        LIKE_EDGE_TYPE: (make_range(0, 4), make_range(0, 4), *like_columns),
        FOLLOW_EDGE_TYPE: (make_range(0, 5), make_range(6, 11), *follow_columns),
    }


def make_heterogeneous_batches(like_head=(), like_tail=(), follow_head=(), follow_tail=()):
    """Returns the expected batches of `make_heterogeneous_items` for a batch size of 4.

    Args:
        like_head: The extra "like" columns in batch 0.
        like_tail: The extra "like" columns in batch 1.
        follow_head: The extra "follow" columns in batch 1.
        follow_tail: The extra "follow" columns in batch 2.
    """
    return [
        {LIKE_EDGE_TYPE: [make_range(0, 3), make_range(0, 3), *like_head]},
        {
            LIKE_EDGE_TYPE: [make_range(4, 4), make_range(4, 4), *like_tail],
            FOLLOW_EDGE_TYPE: [make_range(0, 2), make_range(6, 8), *follow_head],
        },
        {FOLLOW_EDGE_TYPE: [make_range(3, 5), make_range(9, 11), *follow_tail]},
    ]


MATRIX_COLUMN = torch.tensor([[row + 1, row + 2] for row in range(5)])
MINIBATCH_EXAMPLES = [
    (make_range(0, 9), 4, [make_range(0, 3), make_range(4, 7), make_range(8, 9)]),
    (
        (make_range(0, 4), make_range(5, 9), make_range(10, 14)),
        3,
        [
            [make_range(0, 2), make_range(5, 7), make_range(10, 12)],
            [make_range(3, 4), make_range(8, 9), make_range(13, 14)],
        ],
    ),
    (
        (make_range(0, 4), make_range(5, 9), MATRIX_COLUMN),
        3,
        [
            [make_range(0, 2), make_range(5, 7), MATRIX_COLUMN[:3]],
            [make_range(3, 4), make_range(8, 9), MATRIX_COLUMN[3:]],
        ],
    ),
    (
        {"user": make_range(0, 4), "item": make_range(0, 5)},
        4,
        [
            {"user": make_range(0, 3)},
            {"user": make_range(4, 4), "item": make_range(0, 2)},
            {"item": make_range(3, 5)},
        ],
    ),
    (make_heterogeneous_items(), 4, make_heterogeneous_batches()),
    (
        make_heterogeneous_items([make_range(0, 4)], [make_range(0, 5)]),
        4,
        make_heterogeneous_batches(
            [make_range(0, 3)], [make_range(4, 4)], [make_range(0, 2)], [make_range(3, 5)]
        ),
    ),
    (
        make_heterogeneous_items([make_range(5, 14, 2)], [make_range(12, 23, 2)]),
        4,
        make_heterogeneous_batches(
            [make_range(5, 12, 2)],
            [make_range(13, 14, 2)],
            [make_range(12, 17, 2)],
            [make_range(18, 23, 2)],
        ),
    ),
]


@pytest.mark.parametrize("convert_column", [lambda column: column, torch.Tensor.numpy, list, iter])
@pytest.mark.parametrize(("items", "batch_size", "expected"), MINIBATCH_EXAMPLES)
def test_minibatch_sampler_matches_documented_examples(items, batch_size, expected, convert_column):
    def make_item_set(items):
        if isinstance(items, dict):
            return ItemSetDict({key: make_item_set(columns) for key, columns in items.items()})
        if isinstance(items, tuple):
            return ItemSet(tuple(map(convert_column, items)))
        return ItemSet(convert_column(items))

    actual = list(MinibatchSampler(make_item_set(items), batch_size))
    assert_identical(actual, expected)
    if isinstance(items, dict):
        assert list(actual[1]) == list(items)
    drop_last_sampler = MinibatchSampler(make_item_set(items), batch_size, True)
    assert_identical(list(drop_last_sampler), expected[:-1])


def test_minibatch_sampler_shuffles_all_items_with_torch_seed():
    sampler = MinibatchSampler(ItemSet((range(10), range(10, 20))), 4, shuffle=True)
    torch.manual_seed(0)
    batches = list(sampler)
    aligned_batch_sizes = [
        len(sources) for sources, targets in batches if torch.equal(targets, sources + 10)
    ]
    assert aligned_batch_sizes == [4, 4, 2]
    assert sorted(torch.cat([sources for sources, _ in batches])) == list(range(10))
    torch.manual_seed(0)
    assert_identical(list(sampler), batches)
    large_sampler = MinibatchSampler(ItemSet(range(50_000)), 1000, shuffle=True)
    assert next(iter(large_sampler)).max() > 45_000
    streaming_sampler = MinibatchSampler(ItemSet(iter(range(12_000))), 12_000, shuffle=True)
    assert next(iter(streaming_sampler)).sort().values.tolist() == list(range(12_000))


def test_minibatch_sampler_map_applies_every_epoch():
    pipe = MinibatchSampler(ItemSet(range(10)), 4).map(lambda ids: ids + 1)
    assert_identical([*pipe, *pipe], [make_range(1, 4), make_range(5, 8), make_range(9, 10)] * 2)


class RingGraph:
    """A ring of 10 nodes and 20 edges that implements the interface of a DGL graph."""

    def __init__(self):
        self.ndata = {"h": torch.ones(10)}

    def num_nodes(self):
        return 10

    def num_edges(self):
        return 20

    def edges(self):
        return torch.arange(20) % 10, (torch.arange(20) + 1) % 10


def test_minibatch_sampler_collates_graphs_tuples_and_dicts():
    first_batch, last_batch = MinibatchSampler(ItemSet([RingGraph() for _ in range(5)]), 3)
    assert (first_batch.num_nodes(), first_batch.num_edges()) == (30, 60)
    assert (last_batch.num_nodes(), last_batch.num_edges()) == (20, 40)
    assert first_batch.edges()[0][40:42].tolist() == [20, 21]
    assert len(first_batch.ndata["h"]) == 30
    ((graph, labels),) = MinibatchSampler(ItemSet([(RingGraph(), 0.5)] * 2), 2)
    assert graph.batch_num_nodes().tolist() == [10, 10]
    assert labels.dtype == torch.float64
    dict_sampler = MinibatchSampler(ItemSet([{"a": 1, "b": "s"}]), 2)
    assert_identical(list(dict_sampler), [{"a": make_range(1, 1), "b": ["s"]}])


def test_item_set_and_minibatch_sampler_validate_input():
    assert list(ItemSet((range(2),))) == [0, 1]
    assert len(ItemSetDict({"a": ItemSet(np.ones(3))})) == 3
    with pytest.raises(ValueError, match="equal length"):
        ItemSet((range(2), range(3)))
    with pytest.raises(ValueError, match="batch_size"):
        MinibatchSampler(ItemSet([1]), 0)
    streaming_sampler = MinibatchSampler(ItemSet(iter([1])), 1)
    with pytest.raises(TypeError, match="no length"):
        len(streaming_sampler.item_set)
    list(streaming_sampler)
    with pytest.raises(ValueError, match="exhausted iterator"):
        list(streaming_sampler)


def format_slices(slices):
    return " ".join(f"{window.start}:{window.stop}" for window in slices)


@pytest.mark.parametrize(
    ("token_count", "arguments", "expected"),
    [
        (11, (2, 3, False), "0:2 4:6 8:10, 2:3 6:7"),
        (11, (2, 3, False, "target"), "1:3 5:7 9:11, 3:4 7:8"),
        (11, (2, 3, True), "0:2 3:5 6:8"),
        (11, (3, 2, False), "0:3 6:9, 3:5 9:10"),
        (4, (2, 3, False), "0:1"),
        (2, (2, 3, False), ""),
        (0, (1, 3, False), ""),
    ],
)
def test_bptt_batch_sampler_yields_expected_slices(token_count, arguments, expected):
    sampler = BPTTBatchSampler(range(token_count), *arguments)
    assert ", ".join(format_slices(batch) for batch in sampler) == expected
    assert len(sampler) == expected.count(",") + bool(expected)


def test_bptt_samplers_have_independent_iterators_and_validate_options():
    sampler = BPTTBatchSampler(range(100), 2, 3, False)
    batch_pairs = list(zip(sampler, sampler, strict=True))
    assert len(batch_pairs) == 17
    assert batch_pairs[-1] == ([slice(32, 33)],) * 2
    assert batch_pairs[0][1] == [slice(0, 2), slice(34, 36), slice(67, 69)]
    assert list(BPTTSampler(range(6), 2, "target")) == [slice(1, 3), slice(3, 5), slice(5, 6)]
    for arguments in ((2, 3, False, "both"), (2, 0, False), (0, 3, False)):
        with pytest.raises(ValueError, match=r"type_|at least 1"):
            BPTTBatchSampler(range(9), *arguments)
