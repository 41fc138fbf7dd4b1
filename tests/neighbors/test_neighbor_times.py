"""Disjoint subgraphs, and sampling by time and by weight, compared with slow loops."""

from collections import Counter
from itertools import permutations

import jax
import numpy as np
import pytest
from helpers import assert_equal
from neighbor_helpers import (
    GRAPH,
    STORE,
    assert_uniform,
    assert_valid_padding,
    get_seed_field,
    make_typed_graph,
)

import jbatch
from jbatch import Budget, NeighborLoader

BUYS = "user__buys__item"
REV_BUYS = "item__rev_buys__user"


def make_graph(senders, receivers, nodes=None, **edges):
    node_count = max(*senders, *receivers) + 1
    structure = {"n_node": node_count, "senders": senders, "receivers": receivers}
    return structure | {"nodes": nodes, "edges": jax.tree.map(np.asarray, edges) or None}


def make_star(**edges):
    """Returns a graph in which edge `i` goes from node `i + 1` to node 0."""
    edge_count = len(next(iter(edges.values())))
    fields = {name: np.asarray(values) for name, values in edges.items()}
    return make_graph(np.arange(edge_count) + 1, np.zeros(edge_count, int), **fields)


def list_edge_ids(loader):
    """Returns the sorted edge ids of each seed's subgraph."""
    graphs = [graph for batch in loader for graph in batch.real_graphs()]
    return [sorted(graph.edges["e_id"].tolist()) for graph in graphs]


def assert_subgraph_matches_loop(subgraph, graph, fanouts, candidates, strategy):
    """Checks each node's edges against `candidates`, the visible edge ids from first to last."""
    node_ids = subgraph.nodes["n_id"]
    edge_ids = subgraph.edges["e_id"]
    assert len(set(node_ids)) == len(node_ids)
    assert_equal(node_ids[subgraph.senders].tolist(), graph["senders"][edge_ids].tolist())
    for row, (node_id, hop) in enumerate(zip(node_ids, subgraph.nodes["hop"], strict=True)):
        visible_ids = [edge for edge in candidates if graph["receivers"][edge] == node_id]
        fanout = [*fanouts, 0][hop]
        count = len(visible_ids) if fanout < 0 else min(fanout, len(visible_ids))
        sampled_ids = edge_ids[subgraph.receivers == row].tolist()
        assert len(set(sampled_ids)) == len(sampled_ids) == count
        allowed_ids = visible_ids[len(visible_ids) - count :] if strategy == "last" else visible_ids
        assert set(sampled_ids) <= set(allowed_ids)


@pytest.mark.parametrize("seed_type", ["nodes", "links"])
@pytest.mark.parametrize("timed_parts", [["edges"], ["nodes"], ["nodes", "edges"]])
@pytest.mark.parametrize("strategy", ["uniform", "last", "weighted"])
@pytest.mark.parametrize("fanouts", [[3, 2], [-1, 1]])
def test_temporal_sample_matches_slow_loop(fanouts, strategy, timed_parts, seed_type):
    rng = np.random.default_rng(len(timed_parts) + len(strategy))
    origin = 2**60  # Neighbouring times are equal in float64.
    senders, receivers = rng.integers(0, 20, (2, 240))
    node_times = origin + rng.integers(0, 20, 20)
    edge_times = origin + rng.integers(0, 30, 240)
    weights = rng.integers(0, 3, 240)
    graph = make_graph(senders, receivers, {"t": node_times}, t=edge_times, weight=weights)
    times = np.max([{"nodes": node_times[senders], "edges": edge_times}[p] for p in timed_parts], 0)
    seeds = rng.integers(0, 20, (25, 2) if seed_type == "links" else 25)
    seed_times = origin + rng.integers(0, 31, 25)
    options = {"temporal_strategy": strategy}
    if strategy == "weighted":
        options = {"weight_field": "weight"}
    options |= {"time_field": [f"{part}.t" for part in timed_parts], "seed_times": seed_times}
    loader = NeighborLoader(
        graph, fanouts, seeds=seeds, batch_size=8, shuffle=True, features=["weight"], **options
    )
    for batch in loader:
        for seed_id, subgraph in zip(get_seed_field(batch), batch.real_graphs(), strict=True):
            is_visible = times <= seed_times[seed_id]
            if seed_type == "links":
                is_visible = times < seed_times[seed_id]
            if seed_type == "links" and "edges" not in timed_parts:
                is_visible &= (np.sort(np.c_[senders, receivers]) != sorted(seeds[seed_id])).any(1)
            if strategy == "weighted":
                is_visible &= weights > 0
            candidates = sorted(np.flatnonzero(is_visible), key=times.__getitem__)
            assert_subgraph_matches_loop(subgraph, graph, fanouts, candidates, strategy)
    assert loader.overflows == 0


def test_temporal_sample_is_uniform_over_visible_edges():
    options = {"seeds": [0] * 3000, "seed_times": np.full(3000, 5), "batch_size": 1000}
    loader = NeighborLoader(make_star(t=[9, 1, 5, 6, 0, 3, 7, 2]), [2], time_field="t", **options)
    pairs = np.concatenate([batch.graph.edges["e_id"].reshape(-1, 2) for batch in loader])
    assert set(pairs.ravel()) == {1, 2, 4, 5, 7}
    assert_uniform(Counter(map(frozenset, pairs.tolist())), 10)


@pytest.mark.parametrize(
    "weights", [[1, 2, 0, 3, 4], [1e300, 1e300, 1e-3, 3e-3, 0], [1e308, 1e308, 1e308, 5e307, 0]]
)
@pytest.mark.parametrize(("fanout", "is_link"), [(1, False), (3, False), (2, True)])
def test_weighted_frequencies_match_successive_sampling(weights, fanout, is_link):
    seed_count = 6000
    seeds = {"seed_edges" if is_link else "seeds": [0] * seed_count}
    options = {"weight_field": "edges.w", "disjoint": True, "features": False, "batch_size": 2000}
    loader = NeighborLoader(make_star(w=weights), [fanout], **seeds, **options)
    samples = np.concatenate([batch.graph.edges["e_id"].reshape(-1, fanout) for batch in loader])
    actual = Counter(map(frozenset, samples.tolist()))
    candidates = {edge: weight / 4 for edge, weight in enumerate(weights) if weight}
    if is_link:
        del candidates[0]
    expected = Counter()
    for sequence in permutations(candidates, fanout):
        remaining = dict(candidates)
        probability = 1
        for edge in sequence:
            probability *= remaining[edge] / sum(remaining.values())
            del remaining[edge]
        expected[frozenset(sequence)] += probability
    assert actual.keys() <= expected.keys()
    for sample, probability in expected.items():
        tolerance = 4 * (probability / seed_count) ** 0.5 + 1e-9
        assert actual[sample] / seed_count == pytest.approx(probability, abs=tolerance)


def test_weights_apply_to_shared_subgraph():
    graph = make_star(w=[0, 1e9, 1, 1e9])
    options = {"seeds": [0], "batch_size": 1, "weight_field": "w"}
    assert list_edge_ids(NeighborLoader(graph, [2], **options)) == [[1, 3]]
    assert list_edge_ids(NeighborLoader(graph, [-1], **options)) == [[1, 2, 3]]


def test_link_seed_keeps_earlier_purchases_of_same_item():
    links = np.array([(0, 0), (0, 0), (0, 1), (0, 0), (0, 0)])
    times = np.array([1, 2, 2, 2, 3]).astype("datetime64[D]")
    graph = make_typed_graph({BUYS: links, REV_BUYS: links[:, ::-1]}, user=1, item=2)
    graph["edges"] = {BUYS: {"time": times}, REV_BUYS: {"time": times}}
    for seeds in {"seed_edges": {BUYS: [3]}}, {"seeds": {BUYS: [(0, 0)]}, "seed_times": times[[3]]}:
        (batch,) = NeighborLoader(graph, [-1], time_field="edges.time", batch_size=1, **seeds)
        (subgraph,) = jax.device_put(batch).real_graphs()
        assert [edges["e_id"].tolist() for edges in subgraph.edges.values()] == [[0], [0]]

    graph["edges"][REV_BUYS] = None
    with pytest.raises(ValueError, match=f"{REV_BUYS} is the reverse of {BUYS}"):
        NeighborLoader(graph, [-1], time_field="time", batch_size=1, **seeds)
    assert NeighborLoader(
        graph, {BUYS: [-1], REV_BUYS: []}, time_field="time", batch_size=1, **seeds
    )


def test_seed_edge_is_excluded_at_later_seed_time():
    graph = make_graph([0, 1, 1, 0, 1], [1, 0, 0, 1, 0], t=np.array([5, 4, 5, 6, 7]))
    options = {"time_field": "t", "seed_edges": [0], "seed_times": [7], "batch_size": 1}
    assert list_edge_ids(NeighborLoader(graph, [9], temporal_strategy="last", **options)) == [
        [1, 3]
    ]


def test_node_times_are_default_seed_times_and_limit_negatives():
    graph = make_graph([1, 2, 3, 4], [0, 0, 0, 0], {"t": np.array([5, 4, 5, 6, 1])})
    loader = NeighborLoader(graph, [9], seeds=[0], time_field="t", batch_size=1)
    assert list_edge_ids(loader) == [[0, 1, 3]]
    options = {"seeds": [(1, 4)], "seed_times": [6], "negatives": 50, "batch_size": 1}
    (batch,) = NeighborLoader(graph, [], time_field="t", **options)
    assert set(batch.graph.nodes["n_id"][get_seed_field(batch, "index")[0, 1:, 1]]) == {2}


@pytest.mark.parametrize(
    ("edge_times", "seed_time"),
    [
        (["2020-01-01T00:00:00.000000000", "2020-01-01T00:00:00.000000001"], "2020-01-01"),
        (["2020-01-01", "2020-01-02"], "2020-01-01T23:59:59.999"),
        (["2020-01", "2020-02"], "2020-01-31"),
    ],
)
def test_datetimes_of_different_units_are_compared_exactly(edge_times, seed_time):
    graph = make_star(t=np.array(edge_times, "datetime64"))
    options = {"seeds": [0], "seed_times": [np.datetime64(seed_time)], "batch_size": 1}
    assert list_edge_ids(NeighborLoader(graph, [5], time_field="t", **options)) == [[0]]


def test_time_field_is_gathered_only_if_jax_holds_it():
    options = {"time_field": "t", "seeds": [0], "seed_times": [2**50], "batch_size": 1}
    (batch,) = NeighborLoader(make_star(t=[7]), [1], **options)
    assert batch.graph.edges["t"].tolist() == [7]
    (batch,) = NeighborLoader(make_star(t=[2**40]), [1], **options)
    assert "t" not in batch.graph.edges
    with pytest.raises(ValueError, match="would wrap"):
        NeighborLoader(make_star(t=[2**40]), [1], features=["t"], **options)


DAYS = np.array([1, 2]).astype("datetime64[D]")


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        ({"t": [1, 2]}, {"time_field": "u"}, "unknown field 'u'"),
        ({"t": [[1, 2], [3, 4]]}, {}, r"edges.t has rows of shape \(2,\)"),
        ({"t": [1.0, np.nan]}, {}, "integers or datetime64, but edges.t has float"),
        ({"t": np.array([1, "NaT"], "M8[D]")}, {"seed_times": DAYS[:1]}, "missing time .* index 1"),
        ({"t": DAYS}, {"seed_times": np.array(["NaT"], "M8[s]")}, "seed_times has a missing"),
        ({"t": DAYS}, {}, "Integer times have no unit"),
        (
            {"t": DAYS + np.timedelta64(10**6, "D")},
            {"seed_times": np.array([0], "M8[ns]")},
            "beyond the range",
        ),
        ({"t": np.array([1, 2**63], np.uint64)}, {}, "beyond the range of int64"),
        ({"t": [1, 2]}, {"seed_times": None}, "The seeds have no times"),
        ({"t": [1, 2]}, {"seed_times": [1, 2]}, "a row for each of 1 seeds"),
        ({"t": [1, 2]}, {"seed_times": 1}, "one time per seed"),
        ({"t": [1, 2]}, {"seed_times": np.ma.masked_all(1, int)}, "masked entries"),
        ({"t": [1, 2]}, {"time_field": None}, "seed_times= needs time_field="),
        ({"t": [1, 2]}, {"disjoint": False}, "Remove disjoint=False"),
        ({"t": [1, 2]}, {"temporal_strategy": "first"}, "Unknown temporal_strategy"),
        ({"t": [1, 2]}, {"temporal_strategy": "last", "weight_field": "t"}, "cannot apply"),
        ({"t": [1, 2], "w": [1, -1]}, {"weight_field": "w"}, "Edge 1 has the weight -1.0"),
        ({"t": [1, 2], "w": [np.nan, 1]}, {"weight_field": "w"}, "Edge 0 has the weight nan"),
        ({"t": [1, 2]}, {"budget": Budget(n_node=9, n_edge=9, n_graph=2)}, "Use n_graph=3"),
    ],
)
def test_invalid_time_or_weight_raises_before_first_step(edges, options, message):
    defaults = {"time_field": "t", "seeds": [0], "seed_times": [1], "batch_size": 2}
    with pytest.raises((ValueError, TypeError), match=message):
        NeighborLoader(make_star(**edges), [1], **defaults | options)


@pytest.mark.parametrize(
    ("times", "options"),
    [
        (np.round(np.array([0.001, 0.5]) * 1000).astype(np.int64), {"seed_times": np.full(1, 1)}),
        (DAYS, {"seed_times": np.array([86_400]).astype("datetime64[s]")}),
        ([1, 2], {"seed_times": [1], "budget": Budget(n_node=9, n_edge=9, n_graph=3)}),
    ],
)
def test_remedy_for_invalid_time_works(times, options):
    loader = NeighborLoader(
        make_star(t=times), [2], time_field="t", seeds=[0], batch_size=2, **options
    )
    assert list_edge_ids(loader) == [[0]]


@pytest.mark.parametrize("fanouts", [[3, 2], [-1, 1], []])
def test_disjoint_batch_has_valid_subgraph_for_each_seed(fanouts):
    seeds = np.r_[0:300:9, 0, 0]
    loader = NeighborLoader(STORE, fanouts, seeds=seeds, batch_size=8, shuffle=True, disjoint=True)
    sizes = np.zeros(len(seeds), int)
    for batch in loader:
        assert_valid_padding(batch)
        assert_equal(batch.ids[batch.graph_mask], get_seed_field(batch))
        seed_slots = batch.node_graph[get_seed_field(batch, "index")]
        assert seed_slots.tolist() == list(range(batch.graph_mask.sum()))
        for seed_id, subgraph in zip(get_seed_field(batch), batch.real_graphs(), strict=True):
            node_ids = subgraph.nodes["n_id"]
            assert node_ids[subgraph.nodes["is_seed"]].tolist() == [seeds[seed_id]]
            assert_equal(subgraph.nodes["x"], GRAPH.nodes["x"][node_ids])
            assert_equal(subgraph.globals["y"], GRAPH.globals["y"])
            graph = GRAPH._asdict()
            assert_subgraph_matches_loop(subgraph, graph, fanouts, range(1500), "uniform")
            sizes[seed_id] = len(node_ids)
    pooled = loader.predict(lambda batch: jbatch.nn.pool(np.ones(len(batch.node_mask)), batch))
    assert pooled.tolist() == sizes.tolist()
    assert loader.predict(lambda batch: batch.graph.nodes["n_id"]).tolist() == seeds.tolist()


def test_disjoint_subgraph_is_independent_of_batch():
    options = {"seeds": range(30), "disjoint": True}
    expected = list_edge_ids(NeighborLoader(STORE, [2, 2], batch_size=30, **options))
    assert (
        list_edge_ids(NeighborLoader(STORE, [2, 2], batch_size=7, stack=4, **options)) == expected
    )


def test_disjoint_overflow_is_subsampled_and_counted():
    budget = Budget(n_node=40, n_edge=40, n_graph=9)
    loader = NeighborLoader(
        STORE, [3, 3], seeds=range(16), batch_size=8, disjoint=True, budget=budget
    )
    for batch in loader:
        assert_valid_padding(batch)
        assert (batch.graph.edges["hop"] == 1).sum() == 24
    assert loader.overflows == 2


def test_datetime_feature_raises_unless_other_fields_are_listed():
    graph = make_star(t=DAYS, w=[1, 2])
    with pytest.raises(ValueError, match=r"edges\.t has the dtype datetime64"):
        NeighborLoader(graph, [2], seeds=[0], batch_size=1)
    (batch,) = NeighborLoader(graph, [2], seeds=[0], batch_size=1, features=["w"])
    assert batch.graph.edges["w"].tolist() == [1, 2]


def test_temporal_loader_without_seeds_yields_no_batches():
    options = {"time_field": "t", "seed_edges": [], "negatives": 2, "batch_size": 4}
    loader = NeighborLoader(make_star(t=DAYS), [-1, 2], **options)
    assert not list(loader)
    assert loader.predict(lambda batch: batch.ids).shape == (0,)
