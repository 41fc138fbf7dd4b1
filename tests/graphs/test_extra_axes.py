"""Index fields, extra axes and heterogeneous graphs."""

import jax
import jraph
import numpy as np
import pytest
from helpers import assert_equal, get_signature, make_graph, make_random_graphs

from jbatch import Budget, GraphLoader, GraphStore, GraphStream, check_padding, collate, nn

MESH = jax.sharding.Mesh(jax.devices("cpu"), ("data",))
TRIPLET_OPTIONS = {"axes": {"edges.pair": "n_triplet"}, "index_fields": {"edges.pair": "n_edge"}}


def test_index_fields_are_offset_by_target_axis():
    dimer = make_graph(2, senders=[0, 1], receivers=[1, 0], edges={"reverse": [1, 0]})
    atom = make_graph(1, 0, senders=[], receivers=[], edges={"reverse": []})
    store = GraphStore.from_graphs([dimer, atom, dimer], index_fields={"edges.reverse": "n_edge"})
    (batch,) = GraphLoader(store, Budget(n_node=6, n_edge=6, n_graph=4))
    assert batch.graph.senders.tolist() == [0, 1, 3, 4, 5, 5]
    assert batch.graph.edges["reverse"].tolist() == [1, 0, 3, 2, 4, 5]
    # `n_edge` is the target of an index field, so it reserves one padding row.
    small_budget = Budget(n_node=6, n_edge=4, n_graph=4)
    assert len(GraphLoader(store, small_budget)) == 2
    with pytest.raises(ValueError, match="n_edge >= 5"):
        collate(list(store), small_budget, index_fields={"reverse": "n_edge"})
    for index_fields, message in [
        ({"edges.back": "n_edge"}, "unknown field 'edges.back'"),
        ({"edges.reverse": "n_bond"}, "cannot point into 'n_bond'"),
        ({"nodes.x": "n_edge"}, "must be integers"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            GraphStore.from_graphs([dimer], index_fields=index_fields)


def add_triplets(graph):
    edge_pairs = np.argwhere(graph.receivers[:, None] == graph.senders)
    return graph._replace(edges={**graph.edges, "pair": edge_pairs})


def test_extra_axis_supports_budget_fitting_sharding_predict_and_disk_store(tmp_path):
    graphs = list(map(add_triplets, make_random_graphs(80)))
    store = GraphStore.write(tmp_path, graphs, **TRIPLET_OPTIONS)
    assert_equal(list(store), graphs)
    loader = GraphLoader(store, batch_size=8, shuffle=True, sharding=MESH)

    def gather_edge_kinds(batch):
        return batch.graph.edges["kind"][batch.extras["n_triplet"]["pair"]]

    def compute_loss(weight, batch):
        return nn.pool(weight * gather_edge_kinds(batch), batch, axis="n_triplet").sum()

    expected = np.concatenate([graph.edges["kind"][graph.edges["pair"]] for graph in graphs])
    assert_equal(loader.predict(jax.jit(jax.vmap(gather_edge_kinds)), per="triplet"), expected)
    for batch in GraphLoader(store, loader.budget, shuffle=True):
        assert set(batch.graph.edges) == {"kind"}
        padding_pairs = batch.extras["n_triplet"]["pair"][~batch.mask("n_triplet")]
        assert not batch.edge_mask[padding_pairs].any()
        batch_graphs = [graphs[index] for index in batch.ids[batch.graph_mask]]
        collated = collate(batch_graphs, loader.budget, **TRIPLET_OPTIONS)
        assert_equal(collated._replace(ids=batch.ids), batch)
    assert check_padding(compute_loss, 1.0, batch)
    arrays = jax.tree.map(lambda *leaves: np.concatenate(leaves), *graphs)._asdict()
    sizes = {"n_triplet": store.sizes["n_triplet"]}
    assert_equal(list(GraphStore.from_arrays(**arrays, sizes=sizes, **TRIPLET_OPTIONS)), graphs)


def test_store_as_input_preserves_declarations(tmp_path):
    store = GraphStore.from_graphs(map(add_triplets, make_random_graphs(5)), **TRIPLET_OPTIONS)
    loader = GraphLoader(store, batch_size=5)
    (expected,) = loader
    budget = loader.budget
    for store_copy in (GraphStore.from_graphs(store), GraphStore.write(tmp_path, store)):
        assert_equal(list(GraphLoader(store_copy, budget)), [expected])
    assert_equal(list(GraphStream(store, budget, packing="in_order")), [expected])
    assert_equal(collate(store, budget), expected)
    assert_equal(collate(list(store), budget, **store.declarations), expected)


def test_face_indices_match_pyg():
    import torch
    from torch_geometric.data import Batch, Data

    meshes = [
        Data(pos=torch.rand(n_node, 3), face=torch.randint(n_node, (3, n_node + 1)))
        for n_node in (3, 5)
    ]
    budget = Budget(n_node=9, n_edge=0, n_face=12, n_graph=3)
    batch = collate(meshes, budget, axes={"face": "n_face"}, index_fields={"face": "n_node"})
    expected = Batch.from_data_list(meshes).face.tolist()
    assert batch.extras["n_face"]["face"][:10].T.tolist() == expected


def make_power_grid(seed, omit_empty_types=False):
    import torch
    from torch_geometric.data import HeteroData

    torch.manual_seed(seed)
    bus_count = 2 + seed % 4
    load_count = seed % 3
    grid = HeteroData(y=torch.rand(1))
    grid["bus"].x = torch.rand(bus_count, 3)
    grid["bus", "line", "bus"].edge_index = torch.randint(bus_count, (2, 4))
    grid["bus", "line", "bus"].edge_attr = torch.rand(4, 2)
    if load_count or not omit_empty_types:
        grid["load"].x = torch.rand(load_count, 2)
        grid["load", "at", "bus"].edge_index = torch.stack(
            [torch.arange(load_count), torch.randint(bus_count, (load_count,))]
        )
    return grid


def test_heterogeneous_batches_match_pyg_with_zero_rows_for_missing_type(tmp_path):
    import torch
    from torch_geometric.data import Batch

    complete_grids = [make_power_grid(seed) for seed in range(40)]
    store = GraphStore.from_graphs(
        make_power_grid(seed, omit_empty_types=True) for seed in range(40)
    )
    store.save(tmp_path)
    loader = GraphLoader(GraphStore.open(tmp_path), batch_size=5, shuffle=True)
    assert len(set(map(get_signature, loader))) == 1
    for batch in loader:
        batch_grids = [complete_grids[index] for index in batch.ids[batch.graph_mask]]
        expected = Batch.from_data_list(batch_grids)
        graph = batch.graph
        for node_type, mask in batch.node_mask.items():
            assert_equal(graph.nodes[node_type]["x"][mask], expected[node_type].x.numpy())
            assert_equal(batch.node_graph[node_type][mask], expected[node_type].batch.numpy())
        for edge_key, mask in batch.edge_mask.items():
            edge_type = tuple(edge_key.split("__"))
            edge_index = np.array([graph.senders[edge_key], graph.receivers[edge_key]])
            assert_equal(edge_index[:, mask], expected[edge_type].edge_index.numpy())
            padding_senders = graph.senders[edge_key][~mask]
            assert not batch.node_mask[edge_type[0]][padding_senders].any()
        assert_equal(graph.globals["y"][batch.graph_mask], expected.y.numpy())
    sharded_loader = GraphLoader(store, loader.budget, sharding=MESH)
    actual = sharded_loader.predict(lambda batch: batch.graph.nodes["load"]["x"], per="node.load")
    assert_equal(actual, torch.cat([grid["load"].x for grid in complete_grids]).numpy())


def test_heterogeneous_input_formats_produce_equal_batches():
    grids = [make_power_grid(seed, omit_empty_types=True) for seed in range(6)]
    store = GraphStore.from_graphs(grids)
    expected = list(GraphLoader(store, batch_size=6))
    arrays = jax.tree.map(lambda *leaves: np.concatenate(leaves), *store)._asdict()
    incomplete_dicts = [graph._asdict() for graph in store]
    for field_name in ("nodes", "n_node"):
        del incomplete_dicts[0][field_name]["load"]
    for field_name in ("edges", "n_edge", "senders", "receivers"):
        del incomplete_dicts[0][field_name]["load__at__bus"]
    pyg_dicts = [make_power_grid(seed, omit_empty_types=True).to_dict() for seed in range(6)]
    for source in (list(store), incomplete_dicts, pyg_dicts, GraphStore.from_arrays(**arrays)):
        assert_equal(list(GraphLoader(source, batch_size=6)), expected)
    invalid_grid = make_power_grid(1)
    invalid_grid["load", "at", "bus"].edge_index[0] = 1
    with pytest.raises(ValueError, match=r"Graph 1 has 1 in senders\.load__at__bus"):
        GraphStore.from_graphs([make_power_grid(0), invalid_grid])


def test_write_accepts_type_first_seen_in_later_chunk(tmp_path):
    grids = [make_power_grid(0, omit_empty_types=True)] * 4096 + [make_power_grid(1)]
    store = GraphStore.write(tmp_path, grids)
    expected = GraphStore.from_graphs([make_power_grid(0), make_power_grid(1)])
    assert_equal(list(store[4095:]), list(expected))


def test_index_fields_stay_valid_after_merge_types_and_zero_padding():
    grids = [make_power_grid(seed) for seed in range(4)]
    for grid in grids:
        grid.slack = len(grid["bus"].x) - 1
    (batch,) = GraphLoader(grids, batch_size=4, index_fields={"slack": "n_node.bus"})
    expected = batch.graph.nodes["bus"]["x"][batch.graph.globals["slack"]]
    merged_graph = jax.jit(lambda batch: batch.merge_types())(batch).graph
    assert_equal(merged_graph.nodes["x"][merged_graph.globals["slack"]], expected)
    assert_equal(nn.zero_padding(batch), batch)
    positions = {node_type: nodes["x"][:, :2] for node_type, nodes in batch.graph.nodes.items()}
    sender = batch.graph.senders["load__at__bus"][0]
    receiver = batch.graph.receivers["load__at__bus"][0]
    vectors = nn.edge_vectors(positions, batch, edge_type=("load", "at", "bus"))
    assert_equal(vectors[0], positions["bus"][receiver] - positions["load"][sender])
    batch.graph.nodes["load"]["x"] = batch.graph.nodes["load"]["x"].astype(int)
    with pytest.raises(ValueError, match="Cannot merge the feature 'x'"):
        batch.merge_types()


def test_merge_types_matches_jraph_layout_and_preserves_edges():
    grids = [make_power_grid(seed) for seed in range(4)]
    fitted_budget = Budget.fit(GraphStore.from_graphs(grids).sizes, batch_size=4)
    budget = Budget({axis: length + 3 for axis, length in fitted_budget.items()})
    batch = collate(grids, budget)
    merged_batch = batch.merge_types()
    assert_equal(jax.jit(lambda batch: batch.merge_types())(batch), merged_batch)
    assert_equal(jraph.get_node_padding_mask(merged_batch.graph), merged_batch.node_mask)
    for graph, grid in zip(jraph.unbatch(merged_batch.graph), grids, strict=False):
        expected = grid.to_homogeneous()
        assert_equal(graph.nodes, {"x": expected.x.numpy(), "type_id": expected.node_type.numpy()})
        assert_equal(np.array([graph.senders, graph.receivers]), expected.edge_index.numpy())
        assert_equal(graph.edges["type_id"], expected.edge_type.numpy())

    def compute_loss(weight, batch):
        senders = batch.graph.senders["load__at__bus"]
        messages = weight * batch.graph.nodes["load"]["x"][senders] + 1
        bus_sums = nn.sum_messages(messages, batch, edge_type="load__at__bus")
        return nn.pool(bus_sums, batch, axis="n_node.bus").sum()

    assert check_padding(compute_loss, 1.0, batch)
