"""`sharding=` with one `Device`, and `merge_device_axis=True`."""

import jax
import numpy as np
import pytest
import saved_loaders
from helpers import assert_equal, make_random_graphs
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jbatch import BPTTLoader, Budget, GraphLoader, GraphStream, ItemLoader, SequenceLoader

DEVICES = jax.devices("cpu")
MESH = Mesh(np.reshape(DEVICES, (2, 2)), ("fsdp", "tp"))
EXPLICIT_MESH = jax.make_mesh((2, 2), ("fsdp", "tp"), devices=DEVICES)
BUDGET = Budget(n_node=24, n_edge=50, n_graph=6)
TEXTS = [list(range(index, index + 1 + index % 7)) for index in range(300)]
SHARD_COUNT_BY_SPEC = {
    P("fsdp"): 2,
    P("fsdp", "tp"): 2,
    P(("tp", "fsdp")): 4,
    P(None, "tp"): 1,
    P(): 1,
}


@pytest.mark.parametrize("stack", [None, 2])
@pytest.mark.parametrize("device", [jax.devices()[0], DEVICES[-1]], ids=["default", "other"])
@pytest.mark.parametrize("graph_count", [20, 400])  # The second is transferred in blocks.
def test_single_device_adds_no_axis(graph_count, device, stack):
    graphs = make_random_graphs(graph_count)
    expected = list(GraphLoader(graphs, BUDGET, stack=stack))
    loader = GraphLoader(graphs, BUDGET, sharding=device, stack=stack)
    for batches in (list(loader), [loader.epoch(0)[step] for step in range(len(loader))]):
        assert_equal(batches, expected)
        assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(batches))
    assert loader.predict(lambda batch: batch.ids).tolist() == list(range(graph_count))


@pytest.mark.parametrize("name", [*saved_loaders.LOADERS, "neighbors"])
def test_every_loader_takes_single_device(name):
    make_loader = (saved_loaders.LOADERS | saved_loaders.LOADERS_SINCE_FORMAT_2)[name]
    assert_equal(list(make_loader(sharding=DEVICES[1])), list(make_loader()))


def test_stream_takes_single_device_inside_mesh_context():
    graphs = make_random_graphs(400, seed=1)
    with jax.set_mesh(EXPLICIT_MESH):
        batches = list(GraphStream(graphs, Budget(BUDGET, n_node=25), sharding=DEVICES[1]))
    assert_equal(batches, list(GraphStream(graphs, Budget(BUDGET, n_node=25))))


@pytest.mark.parametrize("item_count", [4, 400])
def test_step_on_default_device_compiles_once(item_count):
    batches = list(ItemLoader(range(item_count), batch_size=1, sharding=jax.devices()[0]))
    add_batch = jax.jit(lambda total, batch: total + batch.ids.sum())
    total = jax.numpy.zeros((), np.int32)
    for batch in batches:
        total = add_batch(total, batch)
    assert total == sum(range(item_count))
    assert add_batch._cache_size() == 1


def merge_axes(batch, axis):
    return jax.tree.map(
        lambda leaf: np.reshape(leaf, (*leaf.shape[:axis], -1, *leaf.shape[axis + 2 :])), batch
    )


@pytest.mark.parametrize("stack", [None, 3])
@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("spec", SHARD_COUNT_BY_SPEC, ids=str)
def test_merged_batches_equal_reshaped_batches(spec, layout, stack):
    options = {"batch_size": 3, "layout": layout, "shuffle": True, "stack": stack}
    sharding = NamedSharding(EXPLICIT_MESH if stack else MESH, spec)
    loader = SequenceLoader(TEXTS, 8, sharding=sharding, merge_device_axis=True, **options)
    reference_mesh = Mesh(DEVICES[: SHARD_COUNT_BY_SPEC[spec]], ("data",))
    reference_batches = jax.device_get(
        list(SequenceLoader(TEXTS, 8, sharding=reference_mesh, **options))
    )
    axis = int(stack is not None)
    batches = [*loader, loader.epoch(0)[-1]]
    assert_equal(batches, merge_axes([*reference_batches, reference_batches[-1]], axis))
    expected_sharding = sharding.update(spec=P(*[None] * axis, *spec))
    for batch in batches:
        assert batch.tokens.shape[axis:] == (3 * SHARD_COUNT_BY_SPEC[spec], 8)
        assert batch.tokens.sharding.is_equivalent_to(expected_sharding, batch.tokens.ndim)
    tokens = loader.predict(lambda batch: batch.tokens, per="token")
    assert tokens.tolist() == [token for text in TEXTS for token in text]
    assert loader.predict(lambda batch: batch.ids, "sequence").tolist() == list(range(len(TEXTS)))


def test_merged_bptt_and_item_batches_match_one_large_batch():
    options = {"sharding": NamedSharding(MESH, P("fsdp", "tp")), "merge_device_axis": True}
    assert_equal(
        list(BPTTLoader(range(500), 4, batch_size=3, **options)),
        list(BPTTLoader(range(500), 4, batch_size=6)),
    )
    items = np.arange(96).reshape(24, 4), np.arange(24)
    assert_equal(
        list(ItemLoader(items, batch_size=3, **options)), list(ItemLoader(items, batch_size=6))
    )


def test_indivisible_sequence_axis_raises_before_first_step():
    options = {"sharding": NamedSharding(MESH, P("fsdp", "tp")), "merge_device_axis": True}
    with pytest.raises(ValueError, match=r"length is 7\. Use lengths that are multiples of 2"):
        SequenceLoader(TEXTS, 7, batch_size=2, **options)


def test_bucket_lengths_divide_sequence_axis():
    sharding = NamedSharding(Mesh(np.reshape(DEVICES, (1, 4)), ("fsdp", "tp")), P("fsdp", "tp"))
    loader = SequenceLoader(
        TEXTS,
        batch_size=2,
        layout="bucketed",
        buckets=[4, 8],
        sharding=sharding,
        merge_device_axis=True,
    )
    assert {batch.tokens.addressable_shards[0].data.shape for batch in loader} == {(2, 1), (2, 2)}


def test_merging_graph_column_raises():
    with pytest.raises(ValueError, match="column of graphs"):
        ItemLoader(make_random_graphs(4), batch_size=2, sharding=MESH, merge_device_axis=True)
