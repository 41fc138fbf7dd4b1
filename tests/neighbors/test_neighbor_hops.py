"""The budget's bounds by hop, `Batch.trim_to_hops`, and the trimming in `GraphSAGE`."""

from functools import partial

import jax
import jraph
import numpy as np
import pytest
from flax import nnx
from helpers import assert_equal, get_signature
from neighbor_helpers import (
    LINKS,
    STORE,
    assert_valid_sample,
    collect_seed_ids,
    get_seed_field,
    make_heterogeneous_graph,
    make_skewed_graph,
    parametrize_samplers,
)

import jbatch
from jbatch import Budget, NeighborLoader

BUYS = "user__buys__item"
OPTIONS_BY_NAME = {
    "nodes": {"graph": STORE, "seeds": range(0, 300, 14)},
    "links": {"graph": STORE, "seeds": LINKS[:22], "negatives": 2},
    "heterogeneous": {
        "graph": make_heterogeneous_graph(),
        "seed_edges": {BUYS: range(22)},
        "negatives": 1,
    },
}


def make_loader(name, **options):
    return NeighborLoader(fanouts=[3, 2, 2], batch_size=8, **OPTIONS_BY_NAME[name], **options)


def list_real_rows(batch, max_hop):
    """Returns the slot, ids and features of the real rows up to `max_hop`, and the seeds' ids."""
    graph = batch.graph
    axes = batch.ragged_axes
    result = {}
    for name, axis in axes.items():
        if name == "n_seed":
            continue
        columns = dict(axis.select_type(graph.edges if axis.endpoint_axes else graph.nodes))
        columns["slot"] = batch.graph_of(name)
        for part, node_axis in zip(("senders", "receivers"), axis.endpoint_axes, strict=False):
            node_ids = axes[node_axis].select_type(graph.nodes)["n_id"]
            rows = axis.select_type(getattr(graph, part))
            columns[part] = np.c_[node_ids[rows], batch.graph_of(node_axis)[rows]]
        is_kept = batch.mask(name) & (columns["hop"] <= max_hop)
        result[name] = {key: values[is_kept] for key, values in columns.items()}
    seed_rows = get_seed_field(batch, "index")
    if "n_node" in axes:
        return result, graph.nodes["n_id"][seed_rows], batch.node_graph[seed_rows]
    user_ids = graph.nodes["user"]["n_id"][seed_rows[..., 0]]
    return result, user_ids, graph.nodes["item"]["n_id"][seed_rows[..., 1]]


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("name", OPTIONS_BY_NAME)
def test_trimmed_batch_has_exactly_rows_up_to_hop(name, disjoint):
    loader = make_loader(name, disjoint=disjoint)
    for hop in range(5):
        trimmed_batches = [batch.trim_to_hops(hop) for batch in loader.epoch(0)]
        assert len(set(map(get_signature, trimmed_batches))) == 1
        for batch, trimmed in zip(loader.epoch(0), trimmed_batches, strict=True):
            assert_equal(list_real_rows(trimmed, 99), list_real_rows(batch, hop))
            for axis_name in trimmed.axes[:-2]:
                default = 0 if hop == 0 else loader.budget[axis_name]
                length = loader.budget.get(f"hop{hop}_{axis_name}", default)
                assert len(trimmed.mask(axis_name)) == trimmed.counts(axis_name).sum() == length


@pytest.mark.parametrize("disjoint", [False, True])
def test_trimmed_batch_has_jraph_layout(disjoint):
    for batch in make_loader("nodes", disjoint=disjoint):
        trimmed = batch.trim_to_hops(2)
        graph = trimmed.graph
        assert len(trimmed.node_mask) < len(batch.node_mask)
        assert_equal(jraph.get_node_padding_mask(graph), trimmed.node_mask)
        assert_equal(jraph.get_edge_padding_mask(graph), trimmed.edge_mask)
        assert_equal(jraph.get_graph_padding_mask(graph), trimmed.graph_mask)
        assert_equal(trimmed.node_mask[graph.senders], trimmed.edge_mask)
        assert_equal(trimmed.node_mask[graph.receivers], trimmed.edge_mask)
        assert_equal(graph.nodes["n_id"] >= 0, trimmed.node_mask)
        assert_equal(graph.edges["e_id"] >= 0, trimmed.edge_mask)
        assert_equal(trimmed.node_mask[trimmed.extras["n_seed"]["index"]], trimmed.mask("n_seed"))
        assert (np.diff(graph.receivers) >= 0).all()
        if not disjoint:
            assert_equal(graph.nodes["x"], batch.graph.nodes["x"][: len(trimmed.node_mask)])


@pytest.mark.parametrize("disjoint", [False, True])
def test_trimming_is_equal_under_jit_stack_and_devices(disjoint):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    (host_step,) = make_loader("heterogeneous", disjoint=disjoint, stack=4)
    (device_step,) = make_loader("heterogeneous", disjoint=disjoint, stack=2, sharding=mesh)
    batches = [jax.tree.map(lambda leaf, i=index: leaf[i], host_step) for index in range(4)]
    trimmed_batches = [batch.trim_to_hops(1) for batch in batches]
    expected = jax.tree.map(lambda *leaves: np.stack(leaves), *trimmed_batches)
    assert_equal(host_step.trim_to_hops(1), expected)
    actual = jax.jit(lambda step: step.trim_to_hops(2).trim_to_hops(1))(device_step)
    actual = jax.tree.map(lambda leaf: np.asarray(leaf).reshape(4, *leaf.shape[2:]), actual)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize(
    ("name", "disjoint", "width"), [("nodes", False, 16), ("links", True, 1), ("nodes", True, 16)]
)
def test_graphsage_trimming_preserves_seed_outputs_and_gradients(name, disjoint, width):
    def compute_loss(model, batch):
        outputs = model(batch, batch.graph.nodes["x"])[batch.extras["n_seed"]["index"]]
        return jbatch.nn.masked_mean(outputs**2, batch.mask("n_seed")), outputs

    make_model = partial(jbatch.models.GraphSAGE, 3, 4, width=width, layers=3)
    batch = make_loader(name, disjoint=disjoint, fill={"x": np.nan}).epoch(0)[-1]
    evaluate = nnx.jit(nnx.value_and_grad(compute_loss, has_aux=True))
    actual = evaluate(make_model(rngs=nnx.Rngs(0)), batch)
    expected = evaluate(make_model(trim=False, rngs=nnx.Rngs(0)), batch)
    assert_close = partial(np.testing.assert_allclose, atol=1e-5, equal_nan=False)
    jax.tree.map(assert_close, actual, expected)


def test_each_hop_fills_85_percent_at_1024_seeds():
    graph = make_skewed_graph(30_720, 300_000)
    loader = NeighborLoader(graph, [15, 10, 5], batch_size=1024, shuffle=True, features=False)
    fill = loader.report().fill
    trimmed_batches = [batch.trim_to_hops(1) for batch in loader]
    assert fill["hop1_n_edge"] == pytest.approx(np.mean([b.edge_mask for b in trimmed_batches]))
    assert min(fill[key] for key in loader.budget if key != "n_graph") >= 0.85


@parametrize_samplers
def test_overflowing_hop_is_subsampled_and_later_hop_is_complete(loader_class):
    fitted_loader = loader_class(STORE, [3, 2], batch_size=20, shuffle=True)
    budget = Budget(fitted_loader.budget, hop1_n_edge=42)
    loader = loader_class(STORE, [3, 2], batch_size=20, shuffle=True, budget=budget)
    for batch in loader:
        assert_valid_sample(batch, [3, 2], subsampled_hops=[0])
        assert (batch.graph.edges["hop"] == 1).sum() <= 42
    expected = sum((batch.graph.edges["hop"] == 1).sum() > 42 for batch in fitted_loader)
    assert 0 < expected == loader.overflows


@parametrize_samplers
def test_full_hop_is_never_subsampled_and_its_bound_grows_for_single_seed(loader_class):
    budget = Budget(n_node=301, n_edge=1500, hop1_n_edge=20, n_graph=2)
    loader = loader_class(STORE, [-1, 1], batch_size=100, budget=budget)
    max_in_degree = np.bincount(STORE[0].receivers).max()
    assert loader.budget["hop1_n_edge"] == max_in_degree > 20
    assert collect_seed_ids(loader) == list(range(300))
    for batch in loader:
        assert_valid_sample(batch, [-1, 1])
        assert (batch.graph.edges["hop"] == 1).sum() <= max_in_degree


def test_budget_without_hop_bounds_trims_to_same_shape():
    loader = make_loader("nodes", budget=Budget(n_node=150, n_edge=200, n_graph=2))
    assert loader.budget == Budget(n_node=150, n_edge=200, n_seed=8, n_graph=2)
    batch = loader.epoch(0)[0]
    trimmed = batch.trim_to_hops(1)
    assert get_signature(trimmed) == get_signature(batch)
    assert_equal(list_real_rows(trimmed, 99), list_real_rows(batch, 1))


def test_shared_budget_gives_one_signature():
    loader = make_loader("nodes")
    other_loader = NeighborLoader(STORE, [3, 2, 2], batch_size=8, budget=dict(loader.budget))
    assert other_loader.budget == loader.budget
    assert get_signature(other_loader.epoch(0)[0]) == get_signature(loader.epoch(0)[0])


def test_predict_accepts_rows_of_trimmed_batch():
    node_ids = make_loader("nodes").predict(lambda batch: batch.trim_to_hops(0).graph.nodes["n_id"])
    assert node_ids.tolist() == list(range(0, 300, 14))


def test_trim_to_hops_rejects_batch_without_hops():
    batch = make_loader("heterogeneous").epoch(0)[0]
    with pytest.raises(ValueError, match="before merge_types"):
        batch.merge_types().trim_to_hops(1)
    assert batch.trim_to_hops(1).merge_types().graph.nodes["hop"].max() == 1
    with pytest.raises(ValueError, match="hop_count must be at least 0"):
        batch.trim_to_hops(-1)
