"""Every host-to-device transfer path produces the same arrays as `jax.device_put`."""

import gc
from contextlib import ExitStack

import jax
import ml_dtypes
import numpy as np
import optax
import pytest
import saved_loaders
from flax import nnx
from helpers import make_graph, make_random_graphs
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jbatch import Budget, GraphLoader, GraphStream, SequenceLoader, models
from jbatch._src.loader import block_transfer, jax_internals

DEVICES = jax.devices("cpu")
MESH = Mesh(DEVICES, ("data",))
BUDGET = Budget(n_node=24, n_edge=50, n_graph=6)
SEQUENCES = [[1] * (1 + index % 40) for index in range(600)]
SHARDINGS = {
    "one_device": Mesh(DEVICES[-1:], ("data",)),
    "four_devices": MESH,
    "default": Mesh(jax.devices()[:1], ("data",)),  # An accelerator, if available.
    "explicit": jax.make_mesh((4,), ("data",), devices=DEVICES),
    "replicated": NamedSharding(Mesh(np.reshape(DEVICES, (2, 2)), ("model", "data")), P("data")),
    "two_axes": Mesh(np.reshape(DEVICES[::-1], (2, 2)), ("a", "b")),
    "pinned": NamedSharding(MESH, P("data"), memory_kind="pinned_host"),
}


@pytest.fixture(params=["_CPU_LIMITS", "_ACCELERATOR_LIMITS"])
def platform_limits(request, monkeypatch):
    """Applies the transfer limits of each platform to the CPU devices."""
    monkeypatch.setattr(block_transfer, "_CPU_LIMITS", getattr(block_transfer, request.param))


def describe_batch(batch):
    """Returns the tree structure, and the type, placement and bytes of every leaf."""
    leaf_descriptions = [
        (jax.typeof(leaf), leaf.sharding, leaf.committed, np.asarray(leaf).tobytes())
        for leaf in jax.tree.leaves(batch)
    ]
    return jax.tree.structure(batch), leaf_descriptions


def assert_iteration_matches_indexing(epoch):
    """Compares iteration with `epoch[step]`, which calls `jax.device_put`."""
    assert len(epoch)
    actual = list(map(describe_batch, epoch))
    expected = [describe_batch(epoch[step]) for step in range(len(epoch))]
    assert actual == expected


@pytest.mark.parametrize("stack", [None, 2])
@pytest.mark.parametrize("sharding_name", SHARDINGS)
# 60 graphs are transferred step by step, and 999 in blocks that are split on the devices.
@pytest.mark.parametrize("graph_count", [60, 999])
def test_transfer_matches_device_put_for_every_sharding(sharding_name, stack, graph_count):
    graphs = make_random_graphs(graph_count)
    loader = GraphLoader(graphs, BUDGET, sharding=SHARDINGS[sharding_name], stack=stack)
    assert_iteration_matches_indexing(loader.epoch(0))


@pytest.mark.parametrize("graph_count", [5, 20, 60])
def test_short_epoch_matches_device_put_under_platform_limits(graph_count, platform_limits):
    loader = GraphLoader(make_random_graphs(graph_count), BUDGET, sharding=SHARDINGS["default"])
    assert_iteration_matches_indexing(loader.epoch(0))


@pytest.mark.parametrize("sharding_name", ["four_devices", "replicated", "two_axes", "default"])
def test_large_odd_length_shards_are_not_overwritten(sharding_name):
    graphs = [make_graph(5, 3, seed, nodes=np.full((5, 1001), seed, "f4")) for seed in range(400)]
    loader = GraphLoader(graphs, Budget(BUDGET, n_node=21), sharding=SHARDINGS[sharding_name])
    retained_batches = list(loader)
    for _ in loader:  # A second epoch reuses every released buffer.
        pass
    reference_loader = GraphLoader(graphs, loader.budget, stack=len(retained_batches[0].ids))
    for actual, expected in zip(retained_batches, reference_loader, strict=True):
        jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("sharding_name", ["default", "four_devices"])
def test_pairwise_fields_and_odd_byte_counts_match_device_put(sharding_name):
    rng = np.random.default_rng(0)
    graphs = [
        {
            "x": rng.integers(9, size=(n_node, 3), dtype=np.int8),
            "near": rng.random((n_node, n_node)) < 0.5,
        }
        for n_node in rng.integers(1, 6, 400)
    ]
    loader = GraphLoader(
        graphs,
        Budget(n_node=13, n_edge=1, n_graph=5, max_nodes=5),
        axes={"near": ("n_node", "n_node")},
        sharding=SHARDINGS[sharding_name],
    )
    assert_iteration_matches_indexing(loader.epoch(0))


@pytest.mark.parametrize("loader_name", ["graphs lazy", "bucketed", "packed tight", "bptt"])
def test_transfer_matches_device_put_for_every_loader(loader_name):
    loader = saved_loaders.LOADERS[loader_name](sharding=SHARDINGS["default"], prefetch=2)
    assert_iteration_matches_indexing(loader.epoch(1))


@pytest.mark.parametrize("sharding_name", ["default", "four_devices"])
@pytest.mark.parametrize("graph_count", [50, 400])
def test_transfer_is_bitwise_exact_in_any_jax_context(graph_count, sharding_name):
    rng = np.random.default_rng(0)
    mesh = SHARDINGS[sharding_name]
    dtypes = ["i1", "u2", "f2", "f4", "c8", ml_dtypes.bfloat16]

    def make_node_features():
        random_bits = [np.frombuffer(rng.bytes(3 * 80), dtype).reshape(3, -1) for dtype in dtypes]
        return [*random_bits, np.array([np.nan, np.inf, 0.1]), np.ones(3, bool), np.ones((3, 0))]

    graphs = [make_graph(3, nodes=make_node_features()) for _ in range(graph_count)]
    epoch = GraphLoader(graphs, BUDGET, sharding=mesh).epoch(0)
    assert_iteration_matches_indexing(epoch)
    with jax.enable_x64(True) if hasattr(jax, "enable_x64") else jax.experimental.enable_x64():
        assert_iteration_matches_indexing(epoch)
    with ExitStack() as exit_stack:
        for context in [
            jax.debug_nans(True),
            jax.debug_infs(True),
            jax.transfer_guard("disallow"),
            jax.disable_jit(),
            jax.set_mesh(jax.make_mesh((2,), ("other",), devices=DEVICES[:2])),
        ]:
            exit_stack.enter_context(context)
        batches = list(epoch)
        new_shape_batches = list(GraphLoader(graphs[10:], Budget(BUDGET, n_edge=51), sharding=mesh))
    assert list(map(describe_batch, batches)) == list(map(describe_batch, epoch))
    assert new_shape_batches


@pytest.mark.parametrize(
    ("make_loader", "shape_count"),
    [
        (lambda: GraphLoader(make_random_graphs(999), Budget(BUDGET, n_edge=77), sharding=MESH), 1),
        (
            lambda: GraphStream(
                make_random_graphs(1500), Budget(BUDGET, n_edge=78), sharding=MESH, lookahead=600
            ),
            1,
        ),
        (lambda: SequenceLoader(SEQUENCES, layout="bucketed", batch_size=1, sharding=MESH), 4),
    ],
)
def test_each_shape_compiles_at_most_once_before_first_step(make_loader, shape_count, caplog):
    def count_compilations():
        return sum("Finished XLA compilation" in message for message in caplog.messages)

    with jax.log_compiles():
        loader = make_loader()
        iterator = iter(loader)
        next(iterator)
        initial_compilation_count = count_compilations()
        assert 1 <= initial_compilation_count <= shape_count
        assert list(iterator)
        with jax.set_mesh(MESH):
            assert list(loader)
    assert count_compilations() == initial_compilation_count


@pytest.mark.parametrize("sharding_name", ["default", "four_devices"])
@pytest.mark.parametrize("feature_count", [1, 3_000, 20_000, 200_000])
def test_prefetch_device_memory_is_bounded(feature_count, sharding_name, platform_limits):
    mesh = SHARDINGS[sharding_name]

    def count_live_bytes():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays(mesh.devices[0].platform))

    graphs = [make_graph(2, nodes=np.ones((2, feature_count), "f4"))] * 200
    initial_bytes = count_live_bytes()
    loader = GraphLoader(graphs, Budget(BUDGET, n_graph=2), sharding=mesh, prefetch=8)
    iterator = iter(loader)
    batch = next(iterator)
    batch_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(batch))
    assert batch_bytes <= count_live_bytes() - initial_bytes <= max(2**25, 2 * batch_bytes)
    assert loader.get_state()["consumed"] == [mesh.size]
    iterator.close()


def test_direct_shard_transfer_is_available_and_fallback_matches_device_put(monkeypatch):
    assert jax_internals.get_batched_device_put() is not None
    monkeypatch.setattr(jax_internals, "get_batched_device_put", lambda: None)
    loader = GraphLoader(make_random_graphs(60), BUDGET, sharding=MESH)
    assert_iteration_matches_indexing(loader.epoch(0))


@pytest.mark.parametrize("sharding_name", ["default", "four_devices"])
@pytest.mark.parametrize("graph_count", [20, 400])
def test_batch_donation_preserves_later_batches(graph_count, sharding_name):
    loader = GraphLoader(make_random_graphs(graph_count), BUDGET, sharding=SHARDINGS[sharding_name])
    overwrite_batch = jax.jit(
        lambda batch: jax.tree.map(jax.numpy.zeros_like, batch), donate_argnums=0
    )
    for step, batch in enumerate(loader):
        assert describe_batch(batch) == describe_batch(loader.epoch(0)[step])
        overwrite_batch(batch)


def test_train_step_compiles_once_on_sharded_batches():
    def compute_loss(model, batch):
        return model(batch.graph.n_node[..., None] / 1).mean()

    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    train_step = models.TrainStep(model, compute_loss, optax.adam(0.1))
    loader = GraphLoader(make_random_graphs(99), BUDGET, sharding=MESH)
    losses = [float(train_step(batch)) for batch in loader]
    assert train_step.traces == 1
    assert losses[-1] < losses[0]
