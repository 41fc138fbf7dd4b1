"""A store without edges behaves as the store with edges does, and follows its atoms."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.neighborlist import neighbor_list
from helpers import assert_equal

import jbatch
from jbatch import GraphLoader, GraphStore, collate, nn, radius_graph

CUTOFFS = {"n_edge": 3.0, "n_long_range": 4.5}


def make_frames(frame_count=24):
    """Returns rattled crystals, slabs and molecules, an isolated atom and an empty structure."""
    templates = [bulk("Cu"), molecule("CH4"), bulk("Si") * (2, 1, 1), fcc111("Al", (2, 1, 2))]
    frames = [Atoms("H"), Atoms()]
    for index in range(frame_count - 2):
        atoms = templates[index % 4].copy()
        atoms.rattle(0.2, seed=index)
        atoms.info.update(energy=float(index), name=f"frame {index}")
        frames.append(atoms)
    return frames


def make_stores(cutoff=CUTOFFS, **options):
    """Returns the store without edges, and the store with edges."""
    return [
        GraphStore.from_atoms(make_frames(), cutoff=cutoff, store_edges=store_edges, **options)
        for store_edges in (False, True)
    ]


def assert_stores_equal(actual, expected):
    assert_equal(list(actual), list(expected))
    assert_equal(collate(actual), collate(expected))


def assert_edges_match_ase(graph, cutoff):
    geometry = {"cell": graph.globals["cell"][0], "pbc": graph.globals["pbc"][0]}
    atoms = Atoms(positions=graph.nodes["positions"], **geometry)
    expected = np.column_stack(neighbor_list("ijS", atoms, cutoff))
    actual = np.c_[graph.senders, graph.receivers, graph.edges["shift"]]
    assert sorted(actual.tolist()) == sorted(expected.tolist())


def scale_structure(graph, rng=None):
    nodes = graph.nodes | {"positions": 1.2 * graph.nodes["positions"]}
    return graph._replace(
        nodes=nodes, globals=graph.globals | {"cell": 1.2 * graph.globals["cell"]}
    )


def make_scaled_store(cutoff=CUTOFFS):
    frames = make_frames()
    for atoms in frames:
        atoms.positions *= 1.2
        atoms.cell = 1.2 * atoms.cell.complete().array
    return GraphStore.from_atoms(frames, cutoff=cutoff)


def add_weights(graph, rng=None):
    return graph._replace(edges=graph.edges | {"weight": graph.senders * 0.5})


def drop_first_edge(graph, rng=None):
    senders = graph.senders[1:]
    edges = graph.edges | {"shift": graph.edges["shift"][1:]}
    endpoints = {"senders": senders, "receivers": graph.receivers[1:]}
    return graph._replace(edges=edges, n_edge=np.array([len(senders)]), **endpoints)


@pytest.mark.parametrize("edge_order", ["senders", "receivers"])
def test_every_edge_axis_matches_ase_and_is_sorted_under_padding(edge_order):
    frames = make_frames()
    _, store = make_stores(edge_order=edge_order)
    graphs = [radius_graph(atoms, CUTOFFS, edge_order=edge_order) for atoms in frames]
    batch = collate(store)
    assert_equal(collate(graphs).extras, batch.extras)
    assert_equal(collate(graphs).graph.senders, batch.graph.senders)
    long_range = batch.extras["n_long_range"]
    assert long_range.keys() == {"senders", "receivers", "shift"}
    assert (np.diff(long_range[edge_order]) >= 0).all()
    assert (np.diff(getattr(batch.graph, edge_order)) >= 0).all()
    assert_equal(batch.real_graphs()[5].edges, store[5].edges)
    for axis, edges in (("n_edge", batch.graph.edges), ("n_long_range", long_range)):
        lattice = {"shift": edges["shift"], "cell": batch.graph.globals["cell"]}
        lengths = nn.edge_lengths(batch.graph.nodes["positions"], batch, axis=axis, **lattice)
        for atoms, actual in zip(frames[2:], batch.unpad(lengths, per=axis)[2:], strict=True):
            expected = neighbor_list("d", atoms, CUTOFFS[axis])
            np.testing.assert_allclose(np.sort(actual), np.sort(expected), atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True, "stack": 2, "prefetch": 2},
        {"shuffle": True, "weights": np.arange(24.0), "fill": {"edges.shift": 9}},
        {"n_buckets": 2},
        {"shuffle": True, "sharding": jax.sharding.Mesh(np.array(jax.devices()[:2]), "data")},
        {"transform": add_weights},
        {"transform": drop_first_edge},
    ],
)
def test_batches_equal_those_of_store_with_edges(options):
    stores = make_stores(edge_order="receivers")
    actual, expected = (GraphLoader(store, batch_size=3, **options) for store in stores)
    assert_equal(list(actual), list(expected))


def test_predict_zip_and_resume_match_store_with_edges():
    computed, stored = make_stores()
    loader = GraphLoader(computed, batch_size=4, shuffle=True)
    shifts = loader.predict(lambda batch: batch.graph.edges["shift"], per="edge")
    assert_equal(shifts, stored.field("edges.shift"))
    stored_loader = GraphLoader(stored, batch_size=4, shuffle=True)
    iterator = iter(stored_loader)
    next(iterator)
    loader.set_state(stored_loader.get_state())
    assert_equal(list(loader), list(iterator))
    for first, second in GraphLoader((computed, stored), batch_size=4):
        assert_equal(first, second)


def test_other_loaders_compute_edges():
    def read_batches(store):
        return (
            list(jbatch.ItemLoader({"graph": store}, batch_size=5)),
            list(jbatch.GraphStream(store, jbatch.Budget.fit(store.sizes, batch_size=5))),
            list(GraphStore.from_graphs(store, exclude_keys=["energy"])),
            list(jbatch.NeighborLoader(store[5:6], [3], seeds=[0, 2], batch_size=2)),
        )

    assert_equal(*map(read_batches, make_stores(3.0)))


def test_saved_subset_concatenated_and_pickled_stores_have_same_edges(tmp_path):
    computed, stored = make_stores()
    computed[::-1].save(tmp_path / "reversed")
    written, _ = make_stores()
    GraphStore.from_atoms(make_frames(), cutoff=CUTOFFS, store_edges=False, path=tmp_path / "all")
    opened = GraphStore.open([tmp_path / "reversed", tmp_path / "all"])
    opened.verify()
    ids = [30, 3, 51, 70, 3]
    actual = GraphStore.concat([opened, written])[ids]
    expected = GraphStore.concat([stored[::-1], stored, stored])[ids]
    for store in (actual, pickle.loads(pickle.dumps(actual))):
        assert_stores_equal(store, expected)
        assert_equal(store.parts, np.array([0, 0, 1, 1, 0], np.int32))
        assert_equal(store.field("n_long_range.shift"), expected.field("n_long_range.shift"))
        assert store.strings(0) == expected.strings(0)


def test_saved_size_is_independent_of_cutoff_without_edges(tmp_path):
    def measure_bytes(cutoff, store_edges):
        directory = tmp_path / f"{cutoff}-{store_edges}"
        store = GraphStore.from_atoms(
            make_frames(), cutoff=cutoff, store_edges=store_edges, path=directory
        )
        assert (
            store[2].edges["shift"].dtype == collate(store).graph.edges["shift"].dtype == np.int32
        )
        byte_count = sum(path.stat().st_size for path in directory.glob("*.npy"))
        return np.array([byte_count, store.sizes["n_edge"].sum()])

    added_bytes, added_edges = measure_bytes(6, False) - measure_bytes(3, False)
    assert added_bytes == 0 < added_edges
    # One byte for each endpoint and for each component of the shift.
    assert measure_bytes(6, True)[0] - measure_bytes(3, True)[0] == 5 * added_edges


def test_shifts_beyond_one_byte_are_preserved(tmp_path):
    distant = Atoms("H2", [[0, 0, 0], [1001, 0, 0]], cell=[5, 5, 5], pbc=True)
    frames = [molecule("H2"), *[bulk("Cu")] * 600, distant]
    for path in (None, tmp_path / "store"):
        store = GraphStore.from_atoms(frames, cutoff=3, path=path)
        assert collate(store[-1:]).graph.edges["shift"][:2, 0].tolist() == [-200, 200]
        assert_edges_match_ase(store[1], 3)


@pytest.mark.parametrize("store_index", [0, 1])
def test_with_cutoff_shares_atoms_and_keeps_edge_order(store_index, tmp_path):
    store = make_stores(edge_order="receivers")[store_index]
    assert np.shares_memory(store.with_cutoff(4.0).field("positions"), store.field("positions"))
    store.save(tmp_path / "store")
    opened = GraphStore.open(tmp_path / "store")
    for cutoff in (4.0, {"n_edge": 2.5, "n_far": 5.0}):
        _, expected = make_stores(cutoff, edge_order="receivers")
        changed = opened[::-2].with_cutoff(cutoff)
        assert_stores_equal(pickle.loads(pickle.dumps(changed)), expected[::-2])
    assert_stores_equal(store.with_cutoff(CUTOFFS, edge_order="senders"), make_stores()[1])


def test_with_fields_and_map_recount_edges(tmp_path):
    computed, _ = make_stores()
    computed.save(tmp_path / "store")
    opened = GraphStore.open(tmp_path / "store")
    edited = opened.with_fields({"cell": 2 * opened.field("cell")})
    edited = edited.with_fields({name: 1.2 * opened.field(name) for name in ("positions", "cell")})
    mapped = computed.map(scale_structure, path=tmp_path / "mapped")
    expected = make_scaled_store()
    assert (expected.sizes["n_edge"] != computed.sizes["n_edge"]).any()
    for store in (edited, pickle.loads(pickle.dumps(edited)), mapped):
        assert_stores_equal(store, expected)
        GraphStore.concat([store, computed])  # Raises if `store` has stored edges.
    assert_edges_match_ase(opened.with_fields({"pbc": np.zeros((24, 3), bool)})[5], 3.0)


@pytest.mark.parametrize("workers", [0, 1])
def test_transform_that_moves_atoms_gets_new_edges(workers):
    def rattle(graph, rng):
        positions = graph.nodes["positions"]
        graph.nodes["positions"] = positions + rng.normal(0, 0.3, positions.shape)
        return graph

    store, _ = make_stores(3.0)
    loader = GraphLoader(store[2:], batch_size=8, transform=rattle, headroom=0.3, workers=workers)
    graphs = [graph for batch in loader for graph in batch.real_graphs()]
    assert [len(graph.senders) for graph in graphs] != store.sizes["n_edge"][2:].tolist()
    for graph in graphs:
        assert_edges_match_ase(graph, 3.0)


@pytest.mark.parametrize(
    "convert",
    [
        lambda graph: graph._asdict(),
        lambda graph: graph._replace(edges=None, senders=None, receivers=None, n_edge=None),
    ],
)
def test_transform_may_return_dict_or_no_edges(convert):
    store, _ = make_stores(3.0)
    expected = make_scaled_store(3.0)
    budget = jbatch.Budget(n_node=128, n_edge=1024, n_graph=25)
    loader = GraphLoader(store, budget, transform=lambda graph, _: convert(scale_structure(graph)))
    assert_equal(list(loader), [collate(expected, budget)])


def test_transform_that_moves_atoms_and_indexes_old_edges_raises():
    def mark_edges(graph, rng):
        marked = np.arange(len(graph.senders))[:1]
        return scale_structure(graph._replace(globals=graph.globals | {"marked": marked}))

    options = {"axes": {"marked": "n_marked"}, "index_fields": {"marked": "n_edge"}}
    with pytest.raises(ValueError, match="changed the neighbours"):
        GraphLoader(make_stores(3.0)[0], batch_size=4, transform=mark_edges, **options)


def test_edge_features_are_stored_and_survive_translation():
    def translate(graph):
        positions = graph.nodes["positions"] + 1
        return add_weights(graph._replace(nodes=graph.nodes | {"positions": positions}))

    assert_stores_equal(*(store.map(translate)[::-1] for store in make_stores()))
    weighted = [
        store[::-1].with_fields({"edges.weight": np.arange(store.sizes["n_edge"].sum())})[::2]
        for store in make_stores()
    ]
    assert_stores_equal(*weighted)


def test_new_neighbours_with_edge_features_raise():
    computed, _ = make_stores()
    weighted = computed.map(add_weights)
    for edit in (
        lambda store: store.with_fields({"cell": 2 * store.field("cell")}),
        lambda store: store.with_cutoff(4.0),
    ):
        with pytest.raises(ValueError, match=r"with_fields\({'edges.weight': None}\)"):
            edit(weighted)
        assert_stores_equal(edit(weighted.with_fields({"edges.weight": None})), edit(computed))
    for store, function in (
        (weighted, scale_structure),
        (computed, lambda graph, rng: drop_first_edge(scale_structure(graph))),
    ):
        with pytest.raises(ValueError, match="changed the neighbours within cutoff=3"):
            GraphLoader(store, batch_size=4, transform=function)
        stored = GraphStore.from_graphs(iter(store))
        assert list(GraphLoader(stored, batch_size=4, transform=function))


def test_edits_that_need_stored_edges_raise():
    computed, stored = make_stores()
    converted = GraphStore.from_graphs(iter(computed))
    for edit, message in (
        (lambda store: store.map(drop_first_edge), "other senders than cutoff=3 gives"),
        (lambda store: store.with_fields({"cell": None}), "requires globals.cell"),
    ):
        with pytest.raises(ValueError, match=f"{message}.*from_graphs"):
            edit(computed)
        assert_stores_equal(edit(converted), edit(stored))
    with pytest.raises(ValueError, match=r"requires globals\.pbc.*store_edges=True"):
        make_stores(exclude_keys=["pbc"])
    without_pbc = GraphStore.from_atoms(make_frames(), cutoff=CUTOFFS, exclude_keys=["pbc"])
    with pytest.raises(ValueError, match=r"requires globals\.pbc.*with_fields"):
        without_pbc.with_cutoff(CUTOFFS)
    restored = without_pbc.with_fields({"globals.pbc": stored.field("pbc")})
    assert_stores_equal(restored.with_cutoff(CUTOFFS), stored)
    with pytest.raises(ValueError, match="edges of graph 0: its positions or its cell contain NaN"):
        computed.with_fields({"positions": np.nan * computed.field("positions")})


def test_edge_vectors_on_unknown_axis_raise():
    store = GraphStore.from_atoms(bulk("Cu"), cutoff=3)
    batch = collate(store)
    with pytest.raises(ValueError, match=r"axis='n_far' is not an edge axis.*with_cutoff"):
        nn.edge_vectors(batch.graph.nodes["positions"], batch, axis="n_far")
    batch = collate(store.with_cutoff({"n_edge": 3, "n_far": 4}))
    assert nn.edge_vectors(batch.graph.nodes["positions"], batch, axis="n_far").shape == (256, 3)


def test_triplet_recipe_in_manual_matches_comparison_of_all_edges():
    page = (Path(__file__).parents[2] / "docs" / "graphs.md").read_text("utf-8")
    namespace = {"np": np}
    exec(page[page.index("def add_triplets") : page.index("triplets = store.map")], namespace)
    for graph in make_stores(3.0, edge_order="receivers")[0]:
        expected = np.argwhere(graph.receivers[:, None] == graph.senders)
        assert_equal(namespace["add_triplets"](graph).edges["pair"], expected)


def test_excluded_shifts_are_omitted():
    computed, stored = make_stores(exclude_keys=["shift"])
    assert "shift" not in computed[2].edges
    assert_stores_equal(computed, stored)


def test_concat_of_different_edge_definitions_raises():
    computed, stored = make_stores(3.0)
    for other in (stored, computed.with_cutoff(4), computed.with_cutoff(3, edge_order="receivers")):
        with pytest.raises(ValueError, match=r"Part 1 has .* edges.*Call with_cutoff"):
            GraphStore.concat([computed, other])
        parts = [store.with_cutoff(3, edge_order="senders") for store in (computed, other)]
        assert_stores_equal(GraphStore.concat(parts), GraphStore.concat([stored, stored]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cutoff": 3, "edge_order": "sender"}, "edge_order must be 'senders' or 'receivers'"),
        ({"cutoff": {"n_far": 3}}, "keys of cutoff must be 'n_edge'"),
        ({"cutoff": {"n_edge": 3, "far": 4}}, "keys of cutoff"),
        ({"cutoff": {"n_edge": 3, "n_node": 4}}, "keys of cutoff"),
        ({"cutoff": {"n_edge": 3, "n_far": 0}}, r"cutoff\['n_far'\] must be positive"),
        ({"cutoff": {"n_edge": 3, "n_far": 1e6}}, "smaller cutoff"),
    ],
)
def test_invalid_edge_options_raise(options, message):
    store = GraphStore.from_atoms(bulk("Cu"), cutoff=3)
    with pytest.raises(ValueError, match=message):
        GraphStore.from_atoms(bulk("Cu"), **options)
    with pytest.raises(ValueError, match=message):
        store.with_cutoff(**options)
