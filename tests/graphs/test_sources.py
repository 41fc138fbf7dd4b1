"""LazyDataset sources, streams and Grain."""

import itertools
import json

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from absl import flags
from helpers import (
    LazyDataset,
    assert_equal,
    assert_obeys_jraph,
    get_real_ids,
    get_signature,
    make_graph,
    make_molecule_sizes,
    make_random_graphs,
)

from jbatch import Budget, GraphLoader, GraphStore, GraphStream

GRAPHS = make_random_graphs(90)
STORE = GraphStore.from_graphs(GRAPHS)
BUDGET = Budget(n_node=30, n_edge=60, n_graph=7)


@pytest.mark.parametrize("sizes", [None, STORE.sizes])
@pytest.mark.parametrize("stack", [None, 4])
def test_lazy_source_batches_match_store(sizes, stack):
    source = LazyDataset(GRAPHS)
    loader = GraphLoader(source, BUDGET, shuffle=True, sizes=sizes, stack=stack)
    assert (source.reads == 90) == (sizes is None)
    assert_equal(list(loader), list(GraphLoader(STORE, BUDGET, shuffle=True, stack=stack)))


def test_lazy_graph_may_change_or_shrink_but_not_grow():
    source = LazyDataset([make_graph(3), make_graph(4)])
    loader = GraphLoader(source, BUDGET)
    expected_signature = get_signature(loader.epoch(0)[0])
    source.graphs = [make_graph(2, 0, edges={"kind": []}, globals={"y": 2}), make_graph(4, 0)]
    (batch,) = loader
    assert get_signature(batch) == expected_signature
    assert batch.graph.globals["y"][0] == 2
    for graph, message in [
        (make_graph(5, 4), "Graph 1 now has n_node=5, but 4 was recorded"),
        (make_graph(4, edges={"kind": np.full(4, 0.5)}), r"float64\[\] rows in edges.kind"),
    ]:
        source.graphs = [make_graph(3), graph]
        with pytest.raises(ValueError, match=message):
            list(loader)


def test_lazy_source_scan_selects_one_dtype_for_all_batches():
    source = LazyDataset([make_graph(29, globals=label) for label in (1, 1.5)])
    assert [batch.graph.globals.dtype for batch in GraphLoader(source, BUDGET)] == ["f8", "f8"]
    with pytest.raises(TypeError, match="GraphStream"):
        GraphLoader(iter(GRAPHS), BUDGET)


@pytest.mark.parametrize("lookahead", [1, 20, 45, 1000])
@pytest.mark.parametrize("packing", ["tight", "in_order"])
def test_stream_yields_each_graph_once(packing, lookahead):
    batches = list(GraphStream(iter(GRAPHS), BUDGET, lookahead=lookahead, packing=packing))
    assert sorted(get_real_ids(batches)) == list(range(90))
    for batch in batches:
        assert_obeys_jraph(batch, GRAPHS, BUDGET)
    if packing == "in_order":
        assert_equal(batches, list(GraphLoader(STORE, BUDGET)))
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("data",))
    sharded_batches = list(
        GraphStream(GRAPHS, BUDGET, lookahead=lookahead, packing=packing, sharding=mesh)
    )
    assert sorted(get_real_ids(sharded_batches)) == list(range(90))
    assert all(batch.graph_mask.any(axis=1).all() for batch in sharded_batches[:-1])


def test_infinite_stream_fills_batches_within_lookahead():
    sizes = make_molecule_sizes(500)
    budget = Budget.fit(sizes, batch_size=32)
    read_counter = itertools.count()
    graphs = [make_graph(n_node, n_edge) for n_node, n_edge in zip(*sizes.values(), strict=True)]
    infinite_source = (graphs[position * 7 % 500] for position in read_counter)
    batches = list(itertools.islice(GraphStream(infinite_source, budget, lookahead=512), 60))
    assert np.mean([batch.node_mask.mean() for batch in batches]) > 0.98
    assert next(read_counter) <= len(get_real_ids(batches)) + 512


def test_stream_reports_oversized_graphs_and_raises_when_exhausted():
    graphs = [*GRAPHS, make_graph(99)]
    with pytest.raises(ValueError, match="Graph 90 has 99 nodes"):
        list(GraphStream(graphs, BUDGET, lookahead=16))
    stream = GraphStream(iter(graphs), BUDGET, lookahead=16, oversize="skip")
    assert len(get_real_ids(stream)) == 90
    assert stream.skipped == [90]
    with pytest.raises(ValueError, match="exhausted"):
        list(stream)


@pytest.fixture
def _mark_flags_parsed():
    # Grain's worker processes read absl flags, which only absl's test runner parses.
    flags.FLAGS.mark_as_parsed()


@pytest.mark.usefixtures("_mark_flags_parsed")
@pytest.mark.parametrize("worker_count", [0, 2])
def test_grain_datasets_match_loader_epochs_and_resume(worker_count, tmp_path):
    loader = GraphLoader(GraphStore.write(tmp_path, GRAPHS), BUDGET, shuffle=True)
    options = grain.MultiprocessingOptions(num_workers=worker_count)
    epoch_dataset = grain.MapDataset.source(loader.epoch(1)).to_iter_dataset().mp_prefetch(options)
    assert_equal(list(epoch_dataset), list(loader.epoch(1)))
    expected = [batch for epoch_index in range(3) for batch in loader.epoch(epoch_index)]
    dataset = loader.to_grain(epochs=3).mp_prefetch(options)
    iterator = iter(dataset)
    resumed_iterator = iter(dataset)
    resume_step = len(loader) + 3
    assert_equal(list(itertools.islice(iterator, resume_step)), expected[:resume_step])
    resumed_iterator.set_state(json.loads(json.dumps(iterator.get_state())))
    assert_equal(list(resumed_iterator), expected[resume_step:])
    iterator.close()
    resumed_iterator.close()


def test_grain_iterator_resumes_from_orbax_checkpoint(tmp_path):
    dataset = GraphLoader(STORE, BUDGET, shuffle=True).to_grain()
    iterator = iter(dataset)
    resumed_iterator = iter(dataset)
    list(itertools.islice(iterator, 30))
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=grain.checkpoint.CheckpointSave(iterator))
        manager.wait_until_finished()
        manager.restore(0, args=grain.checkpoint.CheckpointRestore(resumed_iterator))
    assert_equal(list(itertools.islice(resumed_iterator, 30)), list(itertools.islice(iterator, 30)))


@pytest.mark.parametrize("graph_count", range(1, 8))
def test_stream_of_python_lists_yields_partial_last_window(graph_count):
    stream = GraphStream([{"x": [1, 2]}] * graph_count, BUDGET, lookahead=3)
    assert sorted(get_real_ids(stream)) == list(range(graph_count))
