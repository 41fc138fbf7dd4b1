"""Neighbor sampling on heterogeneous graphs."""

import numpy as np
from helpers import assert_equal
from neighbor_helpers import get_seed_field, make_heterogeneous_graph, parametrize_samplers

from jbatch import NeighborLoader

BUYS = "user__buys__item"


def get_sampled_links(batch, edge_type):
    """Returns `int[E, 2]`, the sender and receiver node ids of the edges of `edge_type`."""
    subgraph = batch.graph
    edge_mask = batch.edge_mask[edge_type]
    sender_type, _, receiver_type = edge_type.split("__")
    senders = subgraph.nodes[sender_type]["n_id"][subgraph.senders[edge_type][edge_mask]]
    receivers = subgraph.nodes[receiver_type]["n_id"][subgraph.receivers[edge_type][edge_mask]]
    return np.c_[senders, receivers]


@parametrize_samplers
def test_fanouts_apply_per_edge_type(loader_class):
    graph = make_heterogeneous_graph()
    fanouts = {
        ("user", "buys", "item"): [3, 1],
        "item__sold__user": [9, 2],
        "user__knows__user": [],
    }
    loader = loader_class(graph, fanouts, seeds={"item": None}, batch_size=4)
    for batch in loader:
        for edge_type, edges in batch.graph.edges.items():
            edge_ids = edges["e_id"][batch.edge_mask[edge_type]]
            links = np.c_[graph.senders[edge_type], graph.receivers[edge_type]]
            assert_equal(get_sampled_links(batch, edge_type), links[edge_ids])
        assert (batch.graph.edges[BUYS]["hop"] == 1).sum() == 12
        assert batch.graph.n_edge["item__sold__user"][0] == 2 * batch.graph.n_node["user"][0]
        assert batch.graph.n_edge["user__knows__user"][0] == 0
        users = batch.graph.nodes["user"]
        assert_equal(users["age"], users["n_id"].clip(0).astype(float))
        node_count = sum(mask.sum() for mask in batch.node_mask.values())
        assert batch.merge_types().node_mask.sum() == node_count
    item_ids = loader.predict(lambda batch: batch.graph.nodes["item"]["n_id"])
    assert item_ids.tolist() == list(range(12))


def test_heterogeneous_bin_fits_budget_after_split():
    # All 38 "far" edges of node 1 are sampled only if node 1 is not a seed of the same batch.
    senders = {"a__near__a": np.array([1]), "a__far__a": np.arange(2, 40)}
    receivers = {"a__near__a": np.array([0]), "a__far__a": np.array([1] * 38)}
    graph = {
        "n_node": {"a": 50},
        "n_edge": {edge_type: len(node_ids) for edge_type, node_ids in senders.items()},
        "senders": senders,
        "receivers": receivers,
    }
    fanouts = {"a__near__a": [-1, -1], "a__far__a": [1, -1]}
    (step,) = NeighborLoader(graph, fanouts, seeds={"a": [0, 1]}, batch_size=2, stack=2)
    assert step.graph.n_edge["a__far__a"][:, 0].tolist() == [38, 1]


def test_heterogeneous_seed_links_are_excluded_in_both_directions():
    graph = make_heterogeneous_graph()
    links = np.c_[graph.senders[BUYS], graph.receivers[BUYS]]
    for batch in NeighborLoader(graph, [-1], seeds={BUYS: links}, batch_size=50, negatives=1):
        seed_links = set(map(tuple, links[get_seed_field(batch)]))
        forward_links = get_sampled_links(batch, BUYS)
        reverse_links = get_sampled_links(batch, "item__sold__user")[:, ::-1]
        for sampled_links in forward_links, reverse_links:
            assert len(sampled_links)
            assert not seed_links & set(map(tuple, sampled_links))
        item_ids = batch.graph.nodes["item"]["n_id"][get_seed_field(batch, "index")[..., 1]]
        assert_equal(item_ids[:, 0], links[get_seed_field(batch), 1])
