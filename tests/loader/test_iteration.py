"""Iteration over a loader: epoch length, slot occupancy, iterator state and resource release."""

import gc
import queue
import threading
import time
import tracemalloc
from itertools import islice

import jax
import numpy as np
import pytest
import saved_loaders
from helpers import (
    LazyDataset,
    assert_equal,
    get_real_ids,
    make_graph,
    make_random_graphs,
    run_python,
)
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jbatch
from jbatch import Budget, GraphLoader, GraphStream, SequenceLoader, SequenceStore
from jbatch._src.sampling.schedule import Schedule, StepShape

GRAPHS = make_random_graphs(40)
BUDGET = Budget(n_node=24, n_edge=50, n_graph=6)
MESH = Mesh(jax.devices("cpu"), ("data",))


@pytest.mark.parametrize("stack", [None, 3])
@pytest.mark.parametrize("loader_name", saved_loaders.LOADERS)
def test_all_epochs_have_equal_length(loader_name, stack):
    loader = saved_loaders.LOADERS[loader_name](stack=stack)
    assert {len(loader.epoch(epoch)) for epoch in range(25)} == {len(loader)}
    assert loader.total_steps(7) == 7 * len(list(loader))


def test_packed_sequences_are_repacked_every_epoch():
    for packing in ("tight", "in_order"):
        options = {"batch_size": 1, "layout": "packed", "shuffle": True, "packing": packing}
        loader = SequenceLoader(saved_loaders.TEXTS, 60, **options)
        epoch_rows = [{frozenset(get_real_ids([row])) for row in loader} for _ in range(3)]
        repeated_count = len(epoch_rows[0] & epoch_rows[1]) + len(epoch_rows[1] & epoch_rows[2])
        assert repeated_count < len(loader) / 2


def has_example_in_every_slot(batch):
    """Returns whether every index of the leading (stack or device) axis has real data."""
    if isinstance(batch, dict):
        mask = np.concatenate([field.mask for field in batch.values()], -1)
    elif getattr(batch, "ids", None) is None:
        mask = batch.mask
    else:
        mask = batch.ids >= 0
    return np.reshape(mask, (len(mask), -1)).any(axis=1).all()


@pytest.mark.parametrize("options", [{"stack": 8}, {"stack": 5}, {"sharding": MESH}])
@pytest.mark.parametrize("loader_name", saved_loaders.LOADERS)
def test_every_slot_has_real_example(loader_name, options):
    make_loader = saved_loaders.LOADERS[loader_name]
    if loader_name == "bptt" and "sharding" in options:
        options = {"stack": 7}
    if loader_name == "graphs lazy" and "stack" in options:
        options = {"stack": 5}  # 60 graphs at one per bin cannot fill the 64 slots of stack=8.
    batches = list(make_loader(**options))
    assert all(map(has_example_in_every_slot, batches))
    assert saved_loaders.list_examples(batches) == saved_loaders.list_examples(make_loader())


@pytest.mark.parametrize("graph_count", range(40, 52))
def test_stream_ends_with_real_graph_on_every_device(graph_count):
    budget = Budget(BUDGET, n_graph=4)
    graphs = iter([make_graph(2)] * graph_count)
    steps = list(GraphStream(graphs, budget, lookahead=12, sharding=MESH))
    assert all(map(has_example_in_every_slot, steps))
    assert sorted(get_real_ids(steps)) == list(range(graph_count))


@pytest.mark.parametrize("seed", range(60))
def test_schedule_never_merges_bins_and_counts_consumed_examples(seed):
    rng = np.random.default_rng(seed)
    bin_sizes = rng.integers(1, rng.integers(2, 6), rng.integers(1, 40))
    shape_count = rng.integers(1, 4)
    shape_indices = rng.geometric(0.7, len(bin_sizes)).clip(1, shape_count) - 1
    plan = jbatch.Plan(np.arange(bin_sizes.sum()), np.cumsum([0, *bin_sizes]), shape_indices)
    step_shape = StepShape(*rng.integers(1, 4, 3))
    schedule = Schedule(plan, [step_shape] * shape_count, [0] * shape_count)
    scheduled_bins = schedule.get_bins_in_step_order()
    original_bin_indices = np.arange(len(bin_sizes)).repeat(bin_sizes)
    assert sorted(scheduled_bins.ids) == list(plan.ids)
    assert all(len(set(original_bin_indices[ids])) <= 1 for ids in scheduled_bins)
    for step in range(len(schedule) + 1):
        consumed_ids = scheduled_bins._slice_bins(0, step * step_shape.bin_count).ids
        resumed_schedule = Schedule(
            plan, [StepShape()] * shape_count, schedule.count_consumed(step)
        )
        remaining_ids = resumed_schedule.get_bins_in_step_order().ids
        assert sorted([*consumed_ids, *remaining_ids]) == list(plan.ids)
    if shape_count == 1 and bin_sizes.sum() >= len(schedule) * step_shape.batch_count:
        assert scheduled_bins.counts.reshape(-1, step_shape.rows).any(axis=1).all()


def test_nested_iter_preserves_state():
    loader = GraphLoader(GRAPHS, BUDGET, shuffle=True)
    reference_loader = GraphLoader(GRAPHS, BUDGET, shuffle=True)
    for _ in range(2):
        for actual, expected in zip(loader, reference_loader, strict=True):
            next(iter(loader))
            nested_iterator = iter(loader)
            next(nested_iterator)
            assert loader.get_state() == reference_loader.get_state()
            assert len(loader) == len(reference_loader)
            assert_equal(actual, expected)
        del nested_iterator


def test_peek_after_set_state_skips_no_batch():
    loader = GraphLoader(GRAPHS, BUDGET, shuffle=True)
    resumed_loader = GraphLoader(GRAPHS, BUDGET, shuffle=True)
    iterator = iter(loader)
    list(islice(iterator, 3))
    resumed_loader.set_state(loader.get_state())
    next(iter(resumed_loader))
    assert len(resumed_loader) == len(loader) - 3
    assert_equal(list(resumed_loader), list(iterator))
    assert_equal(list(resumed_loader), list(loader))


def test_unfinished_iterator_does_not_block_epoch_advance():
    loader = GraphLoader(GRAPHS, BUDGET, shuffle=True)
    unfinished_iterator = iter(loader)
    next(unfinished_iterator)
    assert_equal(list(loader), list(loader.epoch(1)))
    list(islice(loader, 3))
    assert loader.get_state()["epoch"] == 2


def test_prefetch_inherits_caller_jax_context():
    graphs = [make_graph(1, globals=np.array([2**40 + 5]))] * 9
    with jax.enable_x64():
        for source in (graphs, LazyDataset(graphs)):
            loader = GraphLoader(source, BUDGET, sharding=MESH, prefetch=2)
            assert next(iter(loader)).graph.globals[0, 0] == 2**40 + 5


@pytest.mark.parametrize("convert_output", [np.asarray, jax.device_put])
def test_predict_reads_each_output_before_next_call(convert_output):
    allocation = np.zeros(BUDGET.n_graph + 16, np.int32)
    # With 64-byte alignment, JAX aliases the buffer instead of copying it.
    aligned_start = -allocation.ctypes.data % 64 // 4
    buffer = allocation[aligned_start:][: BUDGET.n_graph]

    def overwrite_buffer(batch):
        buffer[:] = batch.ids
        return convert_output(buffer)

    predictions = GraphLoader(GRAPHS, BUDGET, shuffle=True).predict(overwrite_buffer)
    assert predictions.tolist() == list(range(40))


def test_report_and_predict_count_real_rows_when_sizes_overestimate():
    graphs = [make_graph(2, seed=seed) for seed in range(30)]
    sizes = {"n_node": [20] * 30, "n_edge": [20] * 30}
    loader = GraphLoader(LazyDataset(graphs), batch_size=10, sizes=sizes, shuffle=True)
    assert loader.report().fill["n_node"] == pytest.approx(0.1, abs=0.01)
    actual = loader.predict(lambda batch: batch.graph.nodes["x"], per="node")
    assert_equal(actual, np.concatenate([graph.nodes["x"] for graph in graphs]))


def test_early_exit_does_not_wait_for_blocked_source():
    class BlockingSource(LazyDataset):
        def __getitem__(self, index):
            return self.queue.get() if self.queue and index > 5 else self.graphs[index]

    source = BlockingSource(GRAPHS)
    source.queue = None
    loader = GraphLoader(source, Budget(BUDGET, n_graph=2), prefetch=9)
    source.queue = queue.SimpleQueue()
    for _ in islice(loader, 6):
        pass
    source.queue.put(GRAPHS[6])
    while any(thread.name.startswith("jbatch") for thread in threading.enumerate()):
        time.sleep(0.01)


def test_interpreter_exits_without_errors_during_iteration():
    output = run_python("""
import sys, threading, jbatch
sys.stderr = sys.stdout
def generate_graphs():
    yield from [{"num_nodes": 1}] * 8
    threading.Event().wait()
budget = jbatch.Budget(n_node=3, n_edge=0, n_graph=2)
iterators = [iter(jbatch.GraphStream(generate_graphs(), budget, lookahead=8, prefetch=2))]
iterators.append(iter(jbatch.GraphLoader([{"num_nodes": 1}] * 9, budget, prefetch=2)))
print([next(iterator).graph_mask.sum().item() for iterator in iterators])
""")
    assert output == "[1, 1]\n"


@pytest.mark.parametrize("cache_fault", ["empty", "unwritable"])
def test_corrupt_compilation_cache_triggers_recompilation(cache_fault, tmp_path):
    (tmp_path / "loop.py").write_text(
        "from jbatch._src.kernel.compilation import CompiledFunction\n"
        "@CompiledFunction\ndef double_value(value):\n    return 2 * value\n"
    )
    code = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); "
        "import loop; print(loop.double_value.call(4))"
    )
    run_python(code)
    for cache_path in tmp_path.glob("__pycache__/*.nb[ci]"):
        cache_path.unlink()
        if cache_fault == "empty":
            cache_path.touch()
        else:
            cache_path.mkdir()
    assert run_python(code) == "8\n"


def test_label_references_do_not_retain_node_buffers():
    loader = GraphLoader([make_graph(2000)] * 2000, batch_size=8)
    list(islice(loader, 99))
    tracemalloc.start()
    labels = [(batch.graph.globals, batch.ids) for batch in loader]
    gc.collect()
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(labels) == 250
    assert retained_bytes < 10e6  # The complete batches total 96 MB.


def test_bptt_reads_split_of_opened_store_without_copying(tmp_path):
    lengths = np.random.default_rng(0).integers(0, 4000, 2000)
    tokens = np.arange(lengths.sum(), dtype="i4")
    SequenceStore.from_arrays(lengths=lengths, tokens=tokens).save(tmp_path)
    train_store, test_store = SequenceStore.open(tmp_path).split([0.9, 0.1])
    store = SequenceStore.concat([train_store, test_store[:3]])
    expected_epoch = jbatch.BPTTLoader(np.array(store.field("tokens")), 500, batch_size=4).epoch(0)
    expected_epoch[0]  # Excludes first-call allocations from the measurement.
    tracemalloc.start()
    loader = jbatch.BPTTLoader(store, 500, batch_size=4)
    loader.epoch(0)[7]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < lengths.sum() / 2
    for actual, expected in zip(loader, expected_epoch, strict=True):
        assert np.array_equal(actual, expected)


def test_terabyte_batch_raises_before_allocation():
    wide_graphs = [make_graph(1, nodes=np.ones((1, 999)))]
    int32_max = 2**31 - 1
    for make_oversized in (
        lambda: GraphLoader(wide_graphs, Budget(n_node=int32_max, n_edge=1, n_graph=2)),
        lambda: jbatch.collate(wide_graphs, Budget(n_node=int32_max, n_edge=1, n_graph=2)),
        lambda: GraphLoader(wide_graphs, batch_size=1, stack=int32_max),
        lambda: SequenceLoader([[1]], 10**6, batch_size=10**6),
        lambda: jbatch.BPTTLoader(range(9), 10**6, batch_size=10**9),
        lambda: jbatch.ItemLoader(np.ones((2, 999)), batch_size=int32_max),
    ):
        with pytest.raises(ValueError, match=r"would take [\d,]+ GB"):
            make_oversized()


def test_batches_preserve_sharding_memory_kind():
    memory_kinds = {memory.kind for memory in MESH.devices[0].addressable_memories()}
    for memory_kind in memory_kinds:
        sharding = NamedSharding(MESH, PartitionSpec("data"), memory_kind=memory_kind)
        loader = GraphLoader(GRAPHS, BUDGET, sharding=sharding)
        batches = [*loader, loader.epoch(0)[0]]
        assert {batch.ids.sharding.memory_kind for batch in batches} == {memory_kind}


def test_closed_grain_iterator_raises():
    iterator = iter(GraphLoader(GRAPHS, BUDGET).to_grain())
    next(iterator)
    iterator.close()
    with pytest.raises(ValueError, match="closed"):
        next(iterator)


def test_packed_targets_use_fill_value():
    sequences = [{"labels": [-100, 6], "ids": [1, 2]}, {"labels": [-100], "ids": [3]}]
    (batch,) = SequenceLoader(sequences, 4, batch_size=1, layout="packed", fill={"labels": -100})
    get_targets = jax.jit(lambda traced_batch: traced_batch.targets)
    for targets in (batch.targets, get_targets(batch)):
        assert targets["labels"].tolist() == [[6, -100, -100, -100]]
        assert targets["ids"].tolist() == [[2, 0, 0, 0]]
