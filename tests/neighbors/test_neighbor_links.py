"""Link seeds: negatives, the exclusion of links and edges, and the size of their batches."""

from collections import Counter

import numpy as np
import pytest
from helpers import assert_equal
from neighbor_helpers import assert_uniform, get_seed_field, make_typed_graph

from jbatch import NeighborLoader

BUYS = "user__buys__item"
RING_LINKS = np.array([(node, (node + step) % 200) for node in range(200) for step in (1, -1)])


def make_graph(links, node_count):
    return {"num_nodes": node_count, "edge_index": np.transpose(links)}


def get_receiver_ids(batch):
    """Returns `int[B, 1 + negatives]`, the receiver of each link and of its negatives."""
    nodes = batch.graph.nodes.get("item", batch.graph.nodes)
    return nodes["n_id"][batch.extras["n_seed"]["index"][..., 1]]


def list_missing_edges(graph, **options):
    """Returns, by edge type, the edges that a seed's batch omits although its fanout is -1."""
    (batch,) = NeighborLoader(graph, [-1], batch_size=1, **options)
    missing_edges = {}
    for edge_type, receivers in graph["receivers"].items():
        nodes = batch.graph.nodes[edge_type.split("__")[-1]]
        expected_ids = np.flatnonzero(np.isin(receivers, nodes["n_id"][nodes["is_seed"]]))
        missing_ids = np.setdiff1d(expected_ids, batch.graph.edges[edge_type]["e_id"]).tolist()
        if missing_ids:
            missing_edges[edge_type.split("__")[1]] = missing_ids
    return missing_edges


@pytest.mark.parametrize("options", [{}, {"disjoint": True}, {"exclude_links": False}])
def test_negative_is_neither_edge_nor_seed_link(options):
    rng = np.random.default_rng(0)
    links = np.c_[rng.integers(0, 100, 500), rng.integers(0, 20, 500)]
    graph = make_typed_graph({BUYS: links[:400]}, user=100, item=20)
    loader = NeighborLoader(graph, [2], seeds={BUYS: links}, negatives=4, batch_size=64, **options)
    is_linked = np.zeros((100, 20), bool)
    is_linked[*links.T] = True
    receivers = loader.predict(get_receiver_ids)
    assert_equal(receivers[:, 0], links[:, 1].astype(np.int32))
    assert not is_linked[links[:, :1], receivers[:, 1:]].any()


@pytest.mark.parametrize(
    ("linked_items", "seed_items", "item_count", "expected"),
    [
        ([0, 2, 2, 5], [3], 7, {1, 4, 6}),
        ([0, 1], [2, 3, 4], 5, {3, 4}),
        ([0, 1, 2], [3], 4, {0, 1, 2}),
        ([0, 1, 2, 3], [1], 4, {0, 2, 3}),
        ([0], [0], 1, {0}),
    ],
)
def test_negatives_are_uniform_over_best_choices(linked_items, seed_items, item_count, expected):
    graph = make_typed_graph({BUYS: [(0, item) for item in linked_items]}, user=1, item=item_count)
    seeds = {BUYS: [(0, item) for item in seed_items]}
    loader = NeighborLoader(graph, [1], seeds=seeds, negatives=600, batch_size=3)
    histogram = Counter(loader.predict(get_receiver_ids)[0, 1:].tolist())
    assert histogram.keys() == expected
    assert_uniform(histogram, len(expected))


@pytest.mark.parametrize("disjoint", [False, True])
def test_given_negatives_follow_their_seeds(disjoint):
    negatives = np.random.default_rng(0).integers(0, 200, (400, 3))
    options = {"negatives": negatives, "shuffle": True, "disjoint": disjoint}
    loader = NeighborLoader(
        make_graph(RING_LINKS, 200), [-1], seeds=RING_LINKS, batch_size=64, **options
    )
    expected = np.c_[RING_LINKS[:, 1], negatives].astype(np.int32)
    assert_equal(loader.predict(get_receiver_ids), expected)
    assert get_seed_field(loader.epoch(0)[0], "label")[0].tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("reverse_names", "reverse_counts", "expected"),
    [
        (("rev_buys", "rev_views"), (2, 3), {"buys", "rev_buys"}),
        (("rev_buys", "rev_views"), (1, 1), {"buys", "rev_buys"}),
        (("sold_to", "seen_by"), (2, 3), {"buys", "sold_to"}),
        (("sold_to", "seen_by"), (2, 1), {"buys", "sold_to"}),
        (("sold_to", "seen_by"), (1, 3), {"buys", "sold_to"}),
        (("sold_to", "seen_by"), (1, 1), {"buys", "sold_to", "seen_by"}),
    ],
)
def test_link_is_excluded_from_own_type_and_possible_reverses(
    reverse_names, reverse_counts, expected
):
    links = np.array([(0, 1), (1, 1), (0, 0)])
    links_by_type = {BUYS: links[:2], "user__views__item": links}
    for name, count in zip(reverse_names, reverse_counts, strict=True):
        links_by_type[f"item__{name}__user"] = links[:count][::-1, ::-1]
    graph = make_typed_graph(links_by_type, user=2, item=2)
    assert list_missing_edges(graph, seeds={BUYS: [(0, 1)]}).keys() == expected
    reverse_seeds = {f"item__{reverse_names[0]}__user": [(1, 0)]}
    assert list_missing_edges(graph, seeds=reverse_seeds).keys() >= {"buys", reverse_names[0]}


def test_symmetric_type_keeps_other_relations_of_same_nodes():
    links_by_type = {"a__knows__a": [(0, 1), (1, 0)], "a__pays__a": [(1, 0), (0, 1), (2, 1)]}
    graph = make_typed_graph(links_by_type, a=3)
    assert list_missing_edges(graph, seeds={"a__knows__a": [(0, 1)]}) == {"knows": [0, 1]}


@pytest.mark.parametrize(
    ("links_by_type", "expected"),
    [
        ({"a__r__b": [(0, 1)] * 3, "b__rev_r__a": [(1, 0)] * 3}, {"r": [1], "rev_r": [1]}),
        ({"a__r__b": [(0, 1)] * 3, "b__rev_r__a": [(1, 0)] * 2}, {"r": [1], "rev_r": [0, 1]}),
        ({"a__r__a": [(1, 0), (0, 1), (0, 0), (0, 1), (1, 0)]}, {"r": [1, 4]}),
        ({"a__r__a": [(1, 0), (0, 1), (1, 0), (0, 1), (1, 0), (0, 1)]}, {"r": [1, 4]}),
        ({"a__r__a": [(1, 0), (0, 1), (1, 0), (0, 1)]}, {"r": [0, 1]}),
        ({"a__r__a": [(0, 1), (0, 1), (1, 0)]}, {"r": [1, 2]}),
    ],
)
def test_seed_edge_excludes_only_itself_and_its_reverse(links_by_type, expected):
    graph = make_typed_graph(links_by_type, a=2, b=2)
    seed_edges = {next(iter(links_by_type)): [1]}
    assert list_missing_edges(graph, seed_edges=seed_edges) == expected


def test_seed_edges_match_pairs_without_parallel_edges():
    graph = make_graph(RING_LINKS, 200)
    mask = np.arange(400) % 3 == 0
    options = {"batch_size": 32, "shuffle": True, "negatives": 1}
    labels = np.arange(400.0)
    expected = list(
        NeighborLoader(graph, [1, 2], seeds=RING_LINKS[mask], labels=labels[mask], **options)
    )
    assert_equal(
        list(NeighborLoader(graph, [1, 2], seed_edges=mask, labels=labels, **options)), expected
    )


def test_disjoint_seed_excludes_only_its_own_link():
    graph = make_graph(RING_LINKS, 200)
    (batch,) = NeighborLoader(graph, [-1], seeds=RING_LINKS, batch_size=400, disjoint=True)
    for (sender, receiver), subgraph in zip(RING_LINKS, batch.real_graphs(), strict=True):
        expected = {(2 * sender - receiver) % 200, (2 * receiver - sender) % 200}
        assert set(RING_LINKS[subgraph.edges["e_id"], 0]) == expected


@pytest.mark.parametrize("fanouts", [[-1], [-1, -1], [-1, 1], [2]])
@pytest.mark.parametrize("shuffle", [False, True])
def test_links_that_cover_graph_take_one_batch(fanouts, shuffle):
    options = {"seeds": RING_LINKS, "batch_size": 400, "shuffle": shuffle}
    assert len(NeighborLoader(make_graph(RING_LINKS, 200), fanouts, **options)) == 1


@pytest.mark.parametrize(("stack", "shuffle"), [(2, True), (4, True), (7, False)])
def test_split_link_batch_is_not_subsampled(stack, shuffle):
    options = {"seeds": RING_LINKS, "batch_size": 400, "shuffle": shuffle, "stack": stack}
    loader = NeighborLoader(make_graph(RING_LINKS, 200), [2], **options)
    (step,) = loader
    assert step.edge_mask.any()
    assert loader.overflows == 0


def test_zero_fanout_samples_no_edges():
    links = [(sender, receiver) for sender in range(6) for receiver in range(6)]
    graph = make_typed_graph({"a__first__a": links, "a__second__a": links}, a=6)
    fanouts = {"a__first__a": [2, 0], "a__second__a": [0, 2]}
    (batch,) = NeighborLoader(graph, fanouts, seeds={"a": [0]}, batch_size=1)
    hops = {name: edges["hop"][batch.edge_mask[name]] for name, edges in batch.graph.edges.items()}
    assert hops["a__first__a"].tolist() == [1, 1]
    assert hops["a__second__a"].tolist() == [2, 2] * (batch.graph.nodes["a"]["hop"] == 1).sum()


@pytest.mark.parametrize(
    ("options", "message", "remedy"),
    [
        ({"seeds": [0], "seed_edges": [0]}, "only one of them", {"seed_edges": [0]}),
        ({"seed_edges": [400]}, "edge id 400, which is out of range", {"seed_edges": [399]}),
        ({"seed_edges": RING_LINKS}, "pairs of node ids as seeds=", {"seeds": RING_LINKS}),
        ({"seed_edges": [0.5]}, "must be integers", {"seed_edges": [1]}),
        ({"seed_edges": np.arange(400) % 2}, "astype", {"seed_edges": np.arange(400) % 2 > 0}),
        (
            {"seed_edges": [0, 1], "negatives": [5, 6]},
            r"negatives\[:, None\]",
            {"seed_edges": [0, 1], "negatives": [[5], [6]]},
        ),
        (
            {"seed_edges": [0], "negatives": [[5, 200]]},
            "Seed 0 has the negative 200",
            {"seed_edges": [0], "negatives": [[5, 199]]},
        ),
        (
            {"seed_edges": [0], "negatives": np.ones((400, 1), int)},
            r"negatives\[seed_edges\]",
            {"seed_edges": [0], "negatives": np.ones((1, 1), int)},
        ),
    ],
)
def test_invalid_link_option_raises_and_remedy_works(options, message, remedy):
    graph = make_graph(RING_LINKS, 200)
    with pytest.raises((ValueError, TypeError), match=message):
        NeighborLoader(graph, [1], batch_size=200, **options)
    assert list(NeighborLoader(graph, [1], batch_size=200, **remedy))


@pytest.mark.parametrize(("node_count", "expected"), [(4, {2, 3}), (2, {0})])
def test_negative_is_sender_only_without_other_choice(node_count, expected):
    graph = {"num_nodes": node_count, "edge_index": [[0, 1], [1, 0]]}
    (batch,) = NeighborLoader(graph, [2], seeds=[[0, 1]], negatives=40, batch_size=1)
    rows = get_seed_field(batch, "index")[0, 1:, 1]
    assert set(batch.graph.nodes["n_id"][rows].tolist()) == expected
