"""Graphs and batch assertions that the `NeighborLoader` tests share."""

from collections import Counter

import jax
import jraph
import numpy as np
import pytest
from helpers import assert_equal, make_graph

from jbatch import GraphStore, NeighborLoader


class DeviceSamplingLoader(NeighborLoader):
    """Samples on the device. Iteration fetches each batch, so that assertions run in numpy."""

    def __init__(self, *args, **options):
        super().__init__(*args, sample_on_device=True, **options)

    def __iter__(self):
        return map(jax.device_get, super().__iter__())


parametrize_samplers = pytest.mark.parametrize(
    "loader_class", [NeighborLoader, DeviceSamplingLoader]
)


def make_skewed_graph(n_node=300, n_edge=1500, seed=0):
    """Returns a graph with high-degree nodes, isolated nodes, self-loops and parallel edges."""
    uniform = np.random.default_rng(seed).random((2, n_edge))
    senders, receivers = (uniform**2.5 * (n_node - 5)).astype(np.int32)
    return make_graph(n_node, n_edge, seed, senders=senders, receivers=receivers)


GRAPH = make_skewed_graph()
STORE = GraphStore.from_graphs(GRAPH)
LINKS = np.stack([GRAPH.senders, GRAPH.receivers], axis=1)[:90]


def make_heterogeneous_graph():
    rng = np.random.default_rng(0)
    users = rng.integers(0, 30, 200)
    items = rng.integers(0, 12, 200)
    endpoints = {
        "user__buys__item": (users, items),
        "item__sold__user": (items, users),
        "user__knows__user": tuple(rng.integers(0, 30, (2, 90))),
    }
    return jraph.GraphsTuple(
        nodes={"user": {"age": np.arange(30.0)}, "item": None, "shop": np.ones(2)},
        edges=dict.fromkeys(endpoints) | {"user__buys__item": np.arange(200.0)},
        senders={edge_type: pair[0] for edge_type, pair in endpoints.items()},
        receivers={edge_type: pair[1] for edge_type, pair in endpoints.items()},
        globals=None,
        n_node={"user": np.array([30]), "item": np.array([12]), "shop": np.array([2])},
        n_edge={edge_type: np.array([len(pair[0])]) for edge_type, pair in endpoints.items()},
    )


def make_typed_graph(links_by_type, **node_counts):
    """Returns a heterogeneous graph with `int[E, 2]` links for each edge type."""
    return {
        "n_node": node_counts,
        "senders": {name: np.array(links)[:, 0] for name, links in links_by_type.items()},
        "receivers": {name: np.array(links)[:, 1] for name, links in links_by_type.items()},
    }


def get_seed_field(batch, field="id"):
    """Returns the non-padding rows of `field` on the `n_seed` axis."""
    return batch.extras["n_seed"][field][batch.mask("n_seed")]


def collect_seed_ids(batches):
    return np.concatenate([get_seed_field(batch) for batch in batches]).tolist()


def assert_uniform(histogram, category_count):
    """Checks that the chi-squared statistic is at most 4 standard deviations above its mean."""
    counts = np.array(list(histogram.values()))
    assert len(counts) == category_count
    chi_squared = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert chi_squared < category_count + 4 * (2 * category_count) ** 0.5


def assert_valid_padding(batch):
    """Checks the masks against jraph, and the endpoints and features of the padding rows."""
    subgraph = batch.graph
    node_mask = batch.node_mask
    edge_mask = batch.edge_mask
    assert_equal(jraph.get_node_padding_mask(subgraph), node_mask)
    assert_equal(jraph.get_edge_padding_mask(subgraph), edge_mask)
    assert_equal(jraph.get_graph_padding_mask(subgraph), batch.graph_mask)
    assert subgraph.n_node.sum() == len(node_mask)
    assert subgraph.n_edge.sum() == len(edge_mask)
    padding_receivers = subgraph.receivers[~edge_mask]
    assert not node_mask[subgraph.senders[~edge_mask]].any()
    assert not node_mask[padding_receivers].any()
    assert len(set(padding_receivers)) == min((~edge_mask).sum(), (~node_mask).sum())
    assert (np.diff(subgraph.receivers) >= 0).all()
    assert not subgraph.nodes["x"][~node_mask].any()
    assert (subgraph.nodes["n_id"][~node_mask] == -1).all()


def assert_valid_sample(batch, fanouts, graph=GRAPH, excluded_links=(), subsampled_hops=()):
    """Checks the padding, the gathered features and the in-degree of every node of `batch`.

    Args:
        batch: A batch sampled from `graph`.
        fanouts: The neighbor count for each hop, where -1 selects all neighbors.
        graph: The source graph.
        excluded_links: The `(sender, receiver)` node ids of edges that must not be sampled.
        subsampled_hops: The hops whose nodes may have fewer neighbors than their fanout.
    """
    assert_valid_padding(batch)
    subgraph = batch.graph
    node_ids = subgraph.nodes["n_id"][batch.node_mask]
    node_hops = subgraph.nodes["hop"][batch.node_mask]
    edge_ids = subgraph.edges["e_id"][batch.edge_mask]
    senders = subgraph.senders[batch.edge_mask]
    receivers = subgraph.receivers[batch.edge_mask]
    assert len(set(node_ids)) == len(node_ids)
    assert len(set(edge_ids)) == len(edge_ids)
    assert_equal(node_ids[senders], graph.senders[edge_ids])
    assert_equal(node_ids[receivers], graph.receivers[edge_ids])
    assert_equal(subgraph.nodes["x"][batch.node_mask], graph.nodes["x"][node_ids])
    assert_equal(subgraph.edges["kind"][batch.edge_mask], graph.edges["kind"][edge_ids])
    assert_equal(subgraph.globals["y"], np.append(graph.globals["y"], np.float32(0)))
    is_seed = subgraph.nodes["is_seed"]
    assert set(is_seed.nonzero()[0]) == set(get_seed_field(batch, "index").ravel())
    assert_equal(subgraph.edges["hop"][batch.edge_mask], node_hops[receivers] + 1)

    links = list(zip(graph.senders.tolist(), graph.receivers.tolist(), strict=True))
    assert not any(links[edge_id] in excluded_links for edge_id in edge_ids)
    in_degrees = Counter(link[1] for link in links if link not in excluded_links)
    for row, node_id in enumerate(node_ids):
        hop = node_hops[row]
        if not is_seed[row]:
            assert hop == node_hops[receivers[senders == row]].min() + 1
        fanout = [*fanouts, 0][hop]
        actual_degree = (receivers == row).sum()
        expected_degree = in_degrees[node_id] if fanout < 0 else min(in_degrees[node_id], fanout)
        if hop in subsampled_hops:
            assert actual_degree <= expected_degree
        else:
            assert actual_degree == expected_degree
