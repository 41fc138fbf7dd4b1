"""`ItemLoader` and `StaticCollater`."""

import pickle
from collections import namedtuple

import jax
import numpy as np
import pytest
from helpers import assert_equal, get_real_ids, get_signature, make_graph, make_random_graphs

from jbatch import Budget, ItemLoader, StaticCollater, collate

LIKE_EDGE_TYPE = ("user", "like", "item")
FOLLOW_EDGE_TYPE = ("user", "follow", "user")
Point = namedtuple("Point", "x tag")


def test_shuffle_permutes_all_items_and_keeps_columns_aligned():
    import torch

    loader = ItemLoader((range(50_000), torch.arange(50_000) + 10), batch_size=1000, shuffle=True)
    first_batch = loader.epoch(0)[0]
    assert first_batch.ids.max() > 45_000
    assert_equal(first_batch.items, (first_batch.ids, first_batch.ids + 10))
    assert_equal(loader.predict(lambda batch: batch.items[1]), np.arange(50_000) + 10)
    assert get_real_ids(loader) != get_real_ids(loader)


def test_heterogeneous_batches_contain_every_key_at_fixed_length():
    negatives = np.arange(12, 24).reshape(6, 2)
    items = {
        LIKE_EDGE_TYPE: (range(5), range(5)),
        "user": [],
        FOLLOW_EDGE_TYPE: (range(6), range(6, 12), negatives),
    }
    loader = ItemLoader(items, batch_size=4)
    batches = list(loader)
    assert len(set(map(get_signature, batches))) == 1
    jitted_batch = jax.jit(lambda batch: batch)(batches[0])
    assert list(jitted_batch) == [LIKE_EDGE_TYPE, "user", FOLLOW_EDGE_TYPE]
    item_counts = [[batch[key].mask.sum() for key in items] for batch in batches]
    assert item_counts == [[4, 0, 0], [1, 0, 3], [0, 0, 3]]
    assert batches[1][FOLLOW_EDGE_TYPE].items[2].tolist() == [[12, 13], [14, 15], [16, 17], [0, 0]]
    actual = loader.predict(lambda batch: batch[FOLLOW_EDGE_TYPE].items[2], per=FOLLOW_EDGE_TYPE)
    assert_equal(actual, negatives)


def test_graph_column_is_aligned_with_labels():
    graphs = make_random_graphs(11)
    node_counts = [graph.n_node[0] for graph in graphs]
    for batch in ItemLoader((graphs, node_counts), batch_size=4, shuffle=True):
        graph_batch, labels = batch.items
        assert_equal(graph_batch.ids[:4], batch.ids)
        assert_equal(graph_batch.graph.n_node[:4] * batch.mask, labels)
    assert get_real_ids(batch.items for batch in ItemLoader(graphs, batch_size=4)) == list(
        range(11)
    )


def test_item_loader_rejects_invalid_arguments_at_construction():
    with pytest.raises(ValueError, match="Columns must have one length"):
        ItemLoader((range(3), range(4)), batch_size=2)
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        ItemLoader(range(3), batch_size=0)
    with pytest.raises(TypeError, match="with a length"):
        ItemLoader(iter([1]), batch_size=2)


def test_collater_pads_nested_examples_to_one_shape_and_separates_strings():
    examples = [
        {
            "g": make_graph(n_node),
            "point": Point(np.full(2, n_node), f"p{n_node}"),
            "mixed": [n_node, "a"],
            "y": n_node / 2 if n_node % 2 else n_node,
        }
        for n_node in range(1, 6)
    ]
    budget = Budget(n_node=12, n_edge=12, n_graph=4)
    original_collater = StaticCollater(examples, budget, fill={"y": -1, "g.nodes.x": 9})
    collater = pickle.loads(pickle.dumps(original_collater))
    batches = [collater(subset) for subset in (examples[:3], examples[3:4], [])]
    assert len(set(map(get_signature, batches))) == 1
    batch_data = jax.jit(lambda batch: batch.data)(batches[0])
    assert batch_data["y"].tolist() == [0.5, 2, 1.5, -1]
    assert batch_data["mixed"][0].tolist() == [1, 2, 3, 0]
    assert batch_data["point"].x[:, 0].tolist() == [1, 2, 3, 0]
    graphs = [example["g"] for example in examples[:3]]
    assert_equal(batch_data["g"], collate(graphs, budget, fill={"x": 9}))
    assert batches[0].strings == {"point.tag": ["p1", "p2", "p3"], "mixed.1": ["a"] * 3}
    assert_equal(batches[0].mask, batch_data["g"].graph_mask)


@pytest.mark.parametrize("examples", [[7, 8], [[1, 2], [3, 4]], np.eye(2)])
def test_collater_accepts_scalar_and_array_examples(examples):
    assert_equal(StaticCollater(examples, batch_size=3)(examples).data[:2], np.array(examples))


def test_collater_accepts_tensor_examples():
    import torch

    test_collater_accepts_scalar_and_array_examples([torch.ones(2)] * 2)


def test_item_loader_reads_list_of_tuples_as_columns():
    (batch,) = ItemLoader([(2**24 + 1, 0.5, make_graph(2)), (2, 0.7, make_graph(3))], batch_size=2)
    assert batch.items[0].dtype.kind == "i"
    assert batch.items[2].graph.n_node[:2].tolist() == [2, 3]


def test_follow_batch_and_exclude_keys_match_pyg():
    import torch
    from torch_geometric.data import Batch, Data

    graphs = [
        Data(
            x=torch.rand(n_node, 2),
            edge_index=torch.randint(n_node, (2, n_node + 1)),
            secret=object(),
        )
        for n_node in (2, 3)
    ]
    options = {"follow_batch": ["x", "edge_index", "unknown"], "exclude_keys": ["secret"]}
    collater = StaticCollater(graphs, Budget(n_node=6, n_edge=7, n_graph=3), **options)
    extras = collater(graphs).data.extras
    expected = Batch.from_data_list(graphs, **options)
    assert extras["n_node"]["x_batch"][:5].tolist() == expected.x_batch.tolist()
    assert extras["n_edge"]["edge_index_batch"].tolist() == expected.edge_index_batch.tolist()
    assert extras["n_graph"]["edge_index_ptr"].tolist() == expected.edge_index_ptr.tolist()


@pytest.mark.parametrize(
    ("mismatched_example", "message"),
    [
        ({"a": [4, 5]}, r"Example 1 has rows of shape \(2,\) in a"),
        ({"a": [1, 2, 3], "b": 1}, "Example 1 has the keys"),
        ({"a": [1, 2, 0.5]}, "float64"),
    ],
)
def test_collater_rejects_example_with_mismatched_schema(mismatched_example, message):
    reference_example = {"a": [1, 2, 3]}
    with pytest.raises(ValueError, match=message):
        StaticCollater([reference_example], batch_size=2)([reference_example, mismatched_example])


def test_graph_column_holds_repeats_of_largest_graph():
    graphs = [make_graph(n_node) for n_node in (1, 1, 1, 300)]
    (batch,) = ItemLoader(graphs, batch_size=4, weights=[0, 0, 0, 1])
    assert batch.items.graph.n_node[:4].tolist() == [300] * 4


def test_heterogeneous_weights_number_items_across_types():
    items = {"user": [10, 11], "item": [20, 21, 22]}
    loader = ItemLoader(items, batch_size=5, weights=[0, 2, 1, 0, 2])
    (batch,) = loader
    assert batch["user"].items.tolist() == [11, 11, 0, 0, 0]
    assert batch["item"].items.tolist() == [20, 22, 22, 0, 0]
    assert loader.predict(lambda batch: batch["item"].items, per="item").tolist() == items["item"]


def test_fill_applies_to_all_columns_or_each_column_or_each_type():
    def get_padding_rows(batch):
        return [column[-1].tolist() for column in batch.items[:2]]

    columns = ([1], [[2, 3]], [make_graph(2)])
    (batch,) = ItemLoader(columns, batch_size=2, fill=-1)
    assert get_padding_rows(batch) == [-1, [-1, -1]]
    (batch,) = ItemLoader(columns, batch_size=2, fill=(None, [7, 8], {"x": 9}))
    assert get_padding_rows(batch) == [0, [7, 8]]
    assert (batch.items[2].graph.nodes["x"][2:] == 9).all()
    (batch,) = ItemLoader({"user": [1], "item": [2]}, batch_size=2, fill={"item": -1})
    assert batch["user"].items.tolist() == [1, 0]
    assert batch["item"].items.tolist() == [2, -1]


@pytest.mark.parametrize(
    ("items", "fill", "error", "message"),
    [
        (([1], [2]), (0,), ValueError, "fill has 1 entries, but items has 2 columns"),
        (([1], [2]), [0, 1], TypeError, "must be a tuple"),
        (([1], [2]), (0, 0.5), ValueError, r"fill for items\[1\] is 0.5"),
        ({"user": [1]}, {"usr": 0}, ValueError, "unknown type 'usr'"),
    ],
)
def test_invalid_fill_raises(items, fill, error, message):
    with pytest.raises(error, match=message):
        ItemLoader(items, batch_size=2, fill=fill)


def test_item_report_matches_batch_masks():
    loader = ItemLoader(
        {"user": range(3), "graph": make_random_graphs(7)}, batch_size=4, shuffle=True
    )
    batches = list(loader.epoch(0))
    report = loader.report()
    item_masks = [item_batch.mask for batch in batches for item_batch in batch.values()]
    node_masks = [batch["graph"].items.node_mask for batch in batches]
    assert report.fill["n_item"] == pytest.approx(np.mean(item_masks))
    assert report.fill["items['graph'].n_node"] == pytest.approx(np.mean(node_masks))
    assert "10 items in 3 batches" in repr(report)
    assert "0 items in 0 batches" in repr(ItemLoader([], batch_size=2).report())
