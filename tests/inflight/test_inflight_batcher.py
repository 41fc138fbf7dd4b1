"""`InFlightBatcher`: edges against ASE, results against single structures, and failures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ase import Atoms
from ase.neighborlist import neighbor_list

import jbatch
from jbatch import nn
from jbatch._src.inflight import verlet

CUTOFF = 1.6
SKIN = 0.3


def make_frames(count, seed=0, max_repeats=3):
    """Returns rattled simple cubic lattices with a spacing of 1, a third of them not periodic."""
    rng = np.random.default_rng(seed)
    frames = []
    for index in range(count):
        repeats = rng.integers(1, max_repeats + 1, 3)
        grid = np.indices(repeats).reshape(3, -1).T
        positions = grid + rng.normal(0, 0.04, grid.shape)
        pbc = [(True, True, True), (True, False, True), False][index % 3]
        frames.append(Atoms(np.ones(len(grid)), positions, cell=repeats, pbc=pbc))
    return frames


def make_batcher(frames, budget=None, **options):
    batch_size = None if budget else 4
    defaults = {"cutoff": CUTOFF, "skin": SKIN, "batch_size": batch_size}
    return jbatch.InFlightBatcher(frames, budget, **defaults | options)


def assert_edges_match_ase(graph, cutoff, edges=None):
    positions = graph.nodes["positions"]
    cell = graph.globals["cell"][0]
    edges = edges or {"senders": graph.senders, "receivers": graph.receivers} | graph.edges
    senders, receivers, shift = (edges[key] for key in ("senders", "receivers", "shift"))
    lengths = np.linalg.norm(positions[receivers] - positions[senders] + shift @ cell, axis=1)
    actual = np.column_stack([senders, receivers, shift])[lengths < cutoff]
    atoms = Atoms(positions=positions, cell=cell, pbc=graph.globals["pbc"][0])
    expected = np.column_stack(neighbor_list("ijS", atoms, cutoff))
    assert sorted(actual.tolist()) == sorted(expected.tolist())


def scale_geometry(batch, scales):
    return {
        "positions": batch.graph.nodes["positions"] * scales[batch.node_graph, None],
        "cell": batch.graph.globals["cell"] * scales[:, None, None],
    }


@pytest.fixture
def searched_ids(monkeypatch):
    ids = []
    write_edges = verlet.write_edges

    def record_search(structures, *arguments, **options):
        ids.extend(structures.ids.tolist())
        write_edges(structures, *arguments, **options)

    monkeypatch.setattr(verlet, "write_edges", record_search)
    return ids


@pytest.mark.parametrize("motion", ["atoms", "cell", "affine"])
def test_edges_within_cutoff_match_ase_during_motion(motion):
    rng = np.random.default_rng(1)
    batcher = make_batcher(make_frames(5, max_repeats=2), max_steps=8, batch_size=3)
    for batch in batcher:
        assert (np.diff(batch.graph.senders) >= 0).all()
        for graph in batch.real_graphs():
            assert_edges_match_ase(graph, CUTOFF)
        positions = batch.graph.nodes["positions"]
        deformation = 0.96 * np.eye(3) + rng.normal(0, 0.03, (3, 3))
        fields = {"cell": batch.graph.globals["cell"] @ deformation}
        if motion == "affine":
            fields["positions"] = positions @ deformation
        if motion == "atoms":
            fields = {"positions": positions + rng.normal(0, 0.05, positions.shape)}
        batcher.update_fields(fields)
    for graph in batcher.get_results():
        assert_edges_match_ase(graph, CUTOFF)


def test_several_cutoffs_and_receiver_order_match_ase():
    cutoffs = {"n_edge": 1.2, "n_long_range": 2.1}
    frames = make_frames(3, max_repeats=2)
    batcher = make_batcher(frames, cutoff=cutoffs, edge_order="receivers", max_steps=5)
    for batch in batcher:
        assert (np.diff(batch.graph.receivers) >= 0).all()
        for graph in batch.real_graphs():
            assert_edges_match_ase(graph, 1.2)
            assert_edges_match_ase(graph, 2.1, graph.edges["n_long_range"])
        batcher.update_fields(scale_geometry(batch, np.full(len(batch.ids), 0.95)))


def test_edges_are_searched_only_after_motion_beyond_skin(searched_ids):
    batcher = make_batcher(make_frames(3), max_steps=6)
    search_steps = []
    for step, batch in enumerate(batcher):
        search_steps += [(step, index) for index in searched_ids]
        searched_ids.clear()
        is_moving = (batch.ids == 1)[batch.node_graph, None]
        positions = batch.graph.nodes["positions"] + is_moving * [0.04, 0, 0]
        cell = batch.graph.globals["cell"] * 0.999
        batcher.update_fields({"positions": positions, "cell": cell})
    assert search_steps == [(0, 0), (0, 1), (0, 2), (4, 1)]


def compute_relaxation_step(batch):
    """Returns one step of damped descent on a soft pair potential, with a growing step size."""
    graph = batch.graph

    def compute_energy(positions):
        lattice = {"shift": graph.edges["shift"], "cell": graph.globals["cell"]}
        lengths = nn.edge_lengths(positions, batch, **lattice)
        envelope = jnp.maximum(1 - lengths / 1.3, 0) ** 2
        return jnp.sum(envelope * (0.9 - lengths) ** 2 * batch.edge_mask) * 4

    forces = -jax.grad(compute_energy)(graph.nodes["positions"])
    dt = jnp.minimum(graph.globals["dt"] * 1.1, 0.3)
    velocities = 0.5 * graph.nodes["velocities"] + dt[batch.node_graph, None] * forces
    positions = graph.nodes["positions"] + velocities
    return {"positions": positions, "velocities": velocities, "dt": dt}


def test_thousand_structures_compile_once_fill_edges_and_end_as_alone():
    trace_count = 0

    @jax.jit
    def run_step(batch):
        nonlocal trace_count
        trace_count += 1
        step_limits = batch.graph.globals["step_limit"]
        return compute_relaxation_step(batch), batch.graph.globals["step_count"] + 1 >= step_limits

    frames = sorted(make_frames(1000, max_repeats=4), key=lambda atoms: atoms.pbc.sum())
    step_limits = np.random.default_rng(0).integers(1, 12, len(frames))
    store = jbatch.GraphStore.from_atoms(frames, cutoff=CUTOFF, store_edges=False)
    store = store.with_fields({"globals.step_limit": step_limits})
    state = {"nodes.velocities": np.zeros(3), "globals.dt": 0.1}
    batcher = make_batcher(store, state=state, batch_size=32)
    unfinished_count = len(frames)
    fills = []
    for batch in batcher:
        if batch.graph_mask.sum() < unfinished_count:
            fills.append(batch.edge_mask.mean())
        fields, done = run_step(batch)
        unfinished_count -= (np.asarray(done) & batch.graph_mask).sum()
        batcher.update_fields(fields, done=done)
    assert trace_count == 1
    assert min(fills) >= 0.85
    results = batcher.get_results()
    np.testing.assert_array_equal(results.field("step_count"), step_limits)
    assert results.field("done").all()

    budget = jbatch.Budget(n_node=65, n_edge=2048, n_graph=2)
    step_alone = jax.jit(compute_relaxation_step)
    for index in range(0, len(frames), 20):
        atoms = frames[index].copy()
        atoms.arrays["velocities"] = np.zeros((len(atoms), 3))
        atoms.info["dt"] = 0.1
        for _ in range(step_limits[index]):
            fields = step_alone(jbatch.collate([jbatch.radius_graph(atoms, CUTOFF)], budget))
            atoms.info["dt"] = float(fields["dt"][0])
            for name in ("positions", "velocities"):
                atoms.arrays[name][:] = np.asarray(fields[name])[: len(atoms)]
        np.testing.assert_allclose(results[index].nodes["positions"], atoms.positions, atol=1e-5)


def test_growing_structures_are_deferred_with_their_state():
    frames = [Atoms("H", cell=[1, 1, 1], pbc=True)] * 6
    budget = jbatch.Budget(n_node=8, n_edge=200, n_graph=8)
    batcher = make_batcher(frames, budget, state={"globals.scale": 1.0})
    batch_sizes = []
    for batch in batcher:
        batch_sizes.append(batch.graph_mask.sum())
        for graph in batch.real_graphs():
            assert_edges_match_ase(graph, CUTOFF)
        scales = np.full(8, 0.87)
        fields = scale_geometry(batch, scales) | {"scale": batch.graph.globals["scale"] * scales}
        batcher.update_fields(fields, done=batch.graph.globals["step_count"] == 3)
    assert batch_sizes[0] == 6
    assert len(batch_sizes) > 4
    assert sum(batch_sizes) == 6 * 4
    results = batcher.get_results()
    assert results.field("done").all()
    np.testing.assert_allclose(results.field("scale"), 0.87**4)
    np.testing.assert_allclose(results.field("cell")[:, 0, 0], 0.87**4)


def run_with_scaled_structure(frames, scale, budget=None):
    batcher = make_batcher(frames, budget)
    for batch in batcher:
        step_counts = batch.graph.globals["step_count"]
        scales = np.where((batch.ids == 0) & (step_counts == 1), scale, 1.01)
        with np.errstate(invalid="ignore"):
            fields = scale_geometry(batch, scales)
        batcher.update_fields(fields, done=step_counts == 2)
    return batcher.get_results()


@pytest.mark.parametrize(
    ("scale", "reason"),
    [
        (np.nan, "became NaN or infinite"),
        (np.inf, "became NaN or infinite"),
        (0.0, "has no volume"),
        (1e-4, "cell collapsed"),
        (0.3, "edges within cutoff + skin, but the budget has n_edge="),
    ],
)
def test_failed_structure_keeps_last_values_and_others_finish(scale, reason):
    frames = make_frames(6)
    results = run_with_scaled_structure(frames, scale)
    assert results.field("failed").tolist() == [True] + [False] * 5
    assert results.field("done").tolist() == [False] + [True] * 5
    assert reason in results.field("failure_reason")[0]
    assert results.field("failure_reason")[1] == ""
    for graph, atoms, step_count in zip(results, frames, [1] + [3] * 5, strict=True):
        np.testing.assert_allclose(graph.nodes["positions"], atoms.positions * 1.01**step_count)


def test_singular_cell_of_molecule_fails():
    batcher = make_batcher(make_frames(3)[2:])
    for batch in batcher:
        batcher.update_fields({"cell": 0 * batch.graph.globals["cell"]}, done=batch.graph_mask)
    assert "has no volume" in batcher.get_results().field("failure_reason")[0]


def test_budget_from_failure_reason_is_sufficient():
    frames = make_frames(1)
    reason = run_with_scaled_structure(frames, 0.5).field("failure_reason")[0]
    budget = jbatch.Budget(n_node=32, n_edge=int(reason.split()[-1][:-1]), n_graph=2)
    assert run_with_scaled_structure(frames, 0.5, budget).field("done").all()


def test_nan_state_fails_but_infinite_state_and_nan_padding_do_not():
    batcher = make_batcher(make_frames(3), state={"globals.best": np.inf})
    for batch in batcher:
        best = np.where(batch.ids <= 0, np.nan, np.inf)
        batcher.update_fields({"best": best}, done=np.ones(len(best), bool))
    assert batcher.get_results().field("failed").tolist() == [True, False, False]


def test_max_steps_fails_unfinished_structures_and_results_can_restart():
    batcher = make_batcher(make_frames(3), max_steps=2)
    for batch in batcher:
        batcher.update_fields({}, done=batch.ids == 1)
    results = batcher.get_results()
    assert results.field("step_count").tolist() == [2, 1, 2]
    assert results.field("failure_reason")[0] == "It reached max_steps=2."
    restarted = make_batcher(results[results.field("failed")])
    for batch in restarted:
        restarted.update_fields({}, done=batch.graph_mask)
    assert restarted.get_results().field("failure_reason").tolist() == ["", ""]


def test_labels_strings_and_pair_fields_are_carried():
    frames = make_frames(3)
    frames[1].info["energy"] = 2.0
    for index, atoms in enumerate(frames):
        atoms.info |= {"name": f"s{index}", "hessian": np.eye(len(atoms))}
    axes = {"hessian": ("n_node", "n_node")}
    store = jbatch.GraphStore.from_atoms(frames, cutoff=1.0, axes=axes)
    batcher = make_batcher(store)
    for batch in batcher:
        fields = {
            "energy": batch.graph.globals["energy"] + 1,
            "hessian": batch.pairs["hessian"] * 2,
        }
        batcher.update_fields(fields, done=batch.graph_mask)
    results = batcher.get_results()
    assert results.field("energy").tolist() == [1, 3, 1]
    assert results.field("name").tolist() == ["s0", "s1", "s2"]
    np.testing.assert_array_equal(results.field("hessian"), 2 * store.field("hessian"))


def test_break_resumes_and_yielded_arrays_never_change():
    frames = make_frames(3)
    batcher = make_batcher(frames, max_steps=3)
    first_batch = next(iter(batcher))
    first_results = batcher.get_results()
    expected = jax.tree.map(np.copy, first_batch)
    for batch in batcher:
        batcher.update_fields({"positions": batch.graph.nodes["positions"] * 1.3})
    jax.tree.map(np.testing.assert_array_equal, first_batch, expected)
    assert first_results.field("step_count").tolist() == [0, 0, 0]
    np.testing.assert_array_equal(first_results[0].nodes["positions"], frames[0].positions)
    assert batcher.get_results().field("step_count").tolist() == [3, 3, 3]


@pytest.mark.parametrize("has_mesh", [False, True])
def test_device_batches_give_same_results(has_mesh):
    frames = make_frames(30)
    sharding = jax.sharding.Mesh(jax.devices(), ("data",)) if has_mesh else jax.devices()[0]
    batcher = make_batcher(frames, sharding=sharding, batch_size=2)
    for batch in batcher:
        assert isinstance(batch.ids, jax.Array)
        graph = jax.device_get(batch.graph)
        done = graph.globals["step_count"] == np.asarray(batch.ids) % 3
        batcher.update_fields({"positions": graph.nodes["positions"] + 0.1}, done=done)
    for index, graph in enumerate(batcher.get_results()):
        expected = frames[index].positions + 0.1 * (index % 3 + 1)
        np.testing.assert_allclose(graph.nodes["positions"], expected, atol=1e-5)


def test_initial_overflow_raises_with_sufficient_budget():
    frames = make_frames(6)
    with pytest.raises(jbatch.BudgetError, match="Structure 0 has the sizes") as error:
        make_batcher(frames, jbatch.Budget(n_node=4, n_edge=8, n_graph=2))
    make_batcher(frames, error.value.budget)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": None}, TypeError, "exactly one of budget and batch_size"),
        ({"skin": -1}, ValueError, "skin must be non-negative"),
        ({"state": {"dt": 0.1}}, ValueError, "'globals.dt' for a row per structure"),
        ({"state": {"globals.done": 0}}, ValueError, "reserved"),
        ({"frames": []}, ValueError, "frames has no structures"),
    ],
)
def test_invalid_option_raises(options, error, message):
    with pytest.raises(error, match=message):
        make_batcher(**{"frames": make_frames(2)} | options)


def test_invalid_update_raises_and_can_be_corrected():
    batcher = make_batcher(make_frames(2), state={"globals.count": 0, "globals.dt": 0.0})
    iterator = iter(batcher)
    batch = next(iterator)
    halves = np.full(len(batch.ids), 0.5)
    for fields, message in [
        ({"alpha": halves}, "Declare a new field in state="),
        ({"shift": batch.graph.edges["shift"]}, "edges.shift is read-only"),
        ({"dt": halves[:2]}, "with its padding"),
        ({"dt": halves, "globals.dt": halves}, "names globals.dt twice"),
        ({"count": halves}, "initial value of dtype float64"),
    ]:
        with pytest.raises(ValueError, match=message):
            batcher.update_fields(fields)
    with pytest.raises(TypeError, match="done must have dtype bool"):
        batcher.update_fields({}, done=halves)
    batcher.update_fields({"dt": halves})
    assert batcher.get_results().field("dt").tolist() == [0.5, 0.5]
    with pytest.raises(RuntimeError, match="no batch to update"):
        batcher.update_fields({})
    next(iterator)
    with pytest.raises(RuntimeError, match="previous batch was not updated"):
        next(iterator)
