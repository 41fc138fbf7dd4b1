"""Loaders with weights, transforms, workers and zipped stores."""

import os
import pickle
import re
from itertools import islice

import jax
import numpy as np
import pytest
from helpers import (
    LazyDataset,
    assert_equal,
    assert_obeys_jraph,
    get_real_ids,
    make_graph,
    make_random_graphs,
    run_python,
)

import jbatch
from jbatch import Budget, GraphLoader, GraphStore, SequenceLoader

GRAPHS = make_random_graphs(60)
STORE = GraphStore.from_graphs(GRAPHS)
SEQUENCES = [list(range(1, 2 + index % 9)) for index in range(60)]
WEIGHTS = np.arange(60) % 7 * 0.5
MESH = jax.sharding.Mesh(jax.devices("cpu"), ("data",))
EXPLICIT_MESH = jax.make_mesh((4,), ("d",), devices=jax.devices("cpu"))
LOADER_FACTORIES = {
    "graphs": lambda **options: GraphLoader(STORE, batch_size=6, shuffle=True, **options),
    **{
        layout: lambda layout=layout, **options: SequenceLoader(
            SEQUENCES, 16, batch_size=2, layout=layout, shuffle=True, **options
        )
        for layout in ("padded", "bucketed", "packed")
    },
}


@pytest.mark.parametrize("options", [{}, {"sharding": MESH, "stack": 2}])
@pytest.mark.parametrize("loader_name", LOADER_FACTORIES)
def test_weighted_epoch_matches_expected_example_counts(loader_name, options):
    make_loader = LOADER_FACTORIES[loader_name]
    loader = make_loader(weights=WEIGHTS, epoch_size=100, **options)
    resumed_loader = make_loader(weights=WEIGHTS, epoch_size=100, **options)
    for _ in range(3):
        batches = list(loader)
        example_counts = np.bincount(get_real_ids(batches), minlength=60)
        assert len(batches) == len(loader)
        assert example_counts.sum() == 100
        assert np.abs(example_counts - 100 * WEIGHTS / WEIGHTS.sum()).max() < 1
    list(islice(loader, 1))
    state = loader.get_state()
    resumed_loader.set_state(state)
    assert_equal(list(resumed_loader), list(loader.epoch(3))[1:])
    per = "graph" if loader_name == "graphs" else "sequence"
    assert loader.predict(lambda batch: batch.ids, per).tolist() == list(range(60))
    assert_equal(list(loader.to_grain(1)), list(loader.epoch(0)))
    with pytest.raises(ValueError, match="Cannot resume"):
        make_loader(weights=WEIGHTS[::-1], epoch_size=100).set_state(state)
    with pytest.raises(ValueError, match="non-negative"):
        make_loader(weights=-WEIGHTS)


def test_mean_rows_averages_real_rows_over_steps():
    loader = LOADER_FACTORIES["graphs"](weights=WEIGHTS, stack=2, sharding=MESH)
    batches = list(loader)
    step_count = 2 * len(batches)
    assert loader.mean_rows() == 60 / step_count
    assert loader.mean_rows("node") == sum(batch.node_mask.sum() for batch in batches) / step_count


def randomize_example(example, rng):
    if hasattr(example, "tokens"):
        return example._replace(tokens=rng.integers(1, 10**6, len(example.tokens)))
    return example._replace(globals={"y": rng.random(1, np.float32)})


def get_random_values(batches):
    """Returns the values that `randomize_example` sampled, in batch order."""
    batch_values = [
        np.asarray(batch.tokens)[np.asarray(batch.mask)]
        if hasattr(batch, "tokens")
        else np.asarray(batch.graph.globals["y"])[np.asarray(batch.graph_mask)]
        for batch in batches
    ]
    return np.concatenate(batch_values).tolist()


@pytest.mark.parametrize("loader_name", LOADER_FACTORIES)
def test_transform_rng_depends_only_on_seed_epoch_and_sample(loader_name):
    def make_loader(**options):
        factory = LOADER_FACTORIES[loader_name]
        return factory(transform=randomize_example, weights=WEIGHTS, **options)

    loader = make_loader()
    first_epoch_values = get_random_values(loader)
    second_epoch_values = get_random_values(loader)
    other_seed_values = get_random_values(make_loader(seed=1))
    distinct_values = {*first_epoch_values, *second_epoch_values, *other_seed_values}
    assert len(distinct_values) > 2.9 * len(first_epoch_values)
    for equivalent_loader in (
        make_loader(sharding=MESH),
        make_loader(stack=3, prefetch=2),
        pickle.loads(pickle.dumps(make_loader())),
    ):
        assert sorted(get_random_values(equivalent_loader)) == sorted(first_epoch_values)
    consumed_values = get_random_values(islice(loader, 2))
    resumed_loader = make_loader(stack=2)
    resumed_loader.set_state(loader.get_state())
    remaining_values = get_random_values(resumed_loader)
    assert sorted(consumed_values + remaining_values) == sorted(get_random_values(loader.epoch(2)))
    assert_equal(loader.epoch(0)[3], list(loader.epoch(0))[3])


def add_self_loops(graph, rng):
    loop_nodes = np.arange(graph.n_node[0], dtype=np.int32)[: graph.n_edge[0]]
    endpoints = {
        name: np.append(getattr(graph, name), loop_nodes) for name in ("senders", "receivers")
    }
    return graph._replace(**endpoints, edges=None, n_edge=graph.n_edge + len(loop_nodes))


def test_transform_overflow_error_suggests_sufficient_headroom():
    make_loader = LOADER_FACTORIES["graphs"]
    with pytest.raises(ValueError, match="on n_edge") as exc_info:
        list(make_loader(transform=add_self_loops))
    headroom = float(re.search(r"headroom=(\d\.\d+)", str(exc_info.value))[1])
    loader = make_loader(transform=add_self_loops, headroom=headroom)
    transformed_graphs = [add_self_loops(graph, None) for graph in GRAPHS]
    for batch in (*loader, *loader):
        assert_obeys_jraph(batch, transformed_graphs, loader.budget)
    explicit_budget_loader = GraphLoader(
        STORE, loader.budget, shuffle=True, transform=add_self_loops, headroom=headroom
    )
    assert_equal(list(explicit_budget_loader), list(loader.epoch(0)))
    senders = loader.predict(lambda batch: batch.graph.senders, "edge")
    assert len(senders) == sum(graph.n_edge for graph in transformed_graphs)
    reported_fill = loader.report().fill["n_edge"]
    assert reported_fill == pytest.approx(np.mean([batch.edge_mask for batch in loader]))
    for invalid_headroom in (-0.1, 1, "much"):
        with pytest.raises((ValueError, TypeError), match="headroom"):
            make_loader(headroom=invalid_headroom)


@pytest.mark.parametrize("layout", ["padded", "bucketed", "packed"])
def test_headroom_allows_transform_to_lengthen_sequences(layout):
    def repeat_tokens(sequence, rng):
        return sequence.tokens.repeat(2)

    options = {"batch_size": 2, "layout": layout, "transform": repeat_tokens}
    with pytest.raises(ValueError, match=r"headroom=0\.5"):
        list(SequenceLoader(SEQUENCES, **options))
    loader = SequenceLoader(SEQUENCES, headroom=0.5, **options)
    actual = loader.predict(lambda batch: batch.tokens, "token")
    assert_equal(actual, np.concatenate(SEQUENCES).repeat(2))


def test_transform_may_add_rows_to_empty_axis():
    def add_edges(graph, rng):
        endpoints = np.arange(graph.n_node[0])
        return graph._replace(senders=endpoints, receivers=endpoints, n_edge=graph.n_node)

    store = GraphStore.from_graphs([make_graph(n_node, 0, edges=None) for n_node in range(1, 30)])
    loader = GraphLoader(store, batch_size=4, shuffle=True, transform=add_edges)
    assert sum(batch.edge_mask.sum() for batch in loader) == sum(range(30))


def test_workers_match_main_process_and_propagate_errors():
    def fail_in_worker(graph, rng):
        if os.getpid() != parent_pid:
            random_value = rng.random()
            if random_value < 0.02:
                raise KeyError(random_value)
        return randomize_example(graph, rng)

    def make_loader(worker_count):
        # Unlike a module-level function, a lambda cannot be pickled by reference.
        return LOADER_FACTORIES["graphs"](
            transform=lambda graph, rng: randomize_example(graph, rng), workers=worker_count
        )

    parent_pid = os.getpid()
    parallel_loader = make_loader(2)
    serial_loader = make_loader(0)
    assert_equal([*parallel_loader, *parallel_loader], [*serial_loader, *serial_loader])
    with pytest.raises(KeyError) as exc_info:
        list(
            GraphLoader(LazyDataset(GRAPHS * 9), batch_size=6, transform=fail_in_worker, workers=1)
        )
    location_note, traceback_note = exc_info.value.__notes__
    assert "In transform" in location_note
    assert "in fail_in_worker" in traceback_note


def test_worker_exit_raises_in_script_without_main_guard(tmp_path):
    script_path = tmp_path / "train.py"
    script_path.write_text("""
import os, jbatch
print("start")
parent_pid = os.getpid()
exit_in_worker = lambda graph, rng: graph if os.getpid() == parent_pid else os._exit(3)
graphs = [{"num_nodes": 1}] * 9
try:
    list(jbatch.GraphLoader(graphs, batch_size=1, transform=exit_in_worker, workers=1))
except RuntimeError as error:
    print(error)
""")
    output = run_python(f"import runpy; runpy.run_path({str(script_path)!r}, None, '__main__')")
    assert output.startswith("start\nA worker process died")


@pytest.mark.parametrize("options", [{}, {"stack": 2}, {"transform": lambda graph, rng: graph}])
def test_zipped_stores_are_packed_jointly(options):
    second_graphs = make_random_graphs(60, seed=1, max_nodes=30)
    stores = (STORE, GraphStore.from_graphs(second_graphs))
    loader = GraphLoader(stores, batch_size=6, shuffle=True, **options)
    assert sorted(get_real_ids(first_batch for first_batch, _ in loader)) == list(range(60))
    for first_batch, second_batch in GraphLoader(stores, loader.budget, shuffle=True):
        assert_equal(first_batch.ids, second_batch.ids)
        assert_obeys_jraph(first_batch, GRAPHS, loader.budget[0])
        assert_obeys_jraph(second_batch, second_graphs, loader.budget[1])
    actual = loader.predict(
        lambda batches: (batches[0].ids, batches[1].graph.nodes["x"]), per=("graph", "node[1]")
    )
    assert_equal(actual, (np.arange(60), stores[1].field("x")))
    assert loader.report().fill["n_node[1]"] > 0.7


def test_zipped_stores_use_independent_transform_rngs():
    budget = Budget(n_node=40, n_edge=90, n_graph=7)
    loader = jbatch.GraphLoader((STORE, STORE), budget, transform=randomize_example)
    first_batch, second_batch = loader.epoch(0)[0]
    assert not set(get_random_values([first_batch])) & set(get_random_values([second_batch]))
    with pytest.raises(ValueError, match="need one length"):
        GraphLoader((STORE, STORE[1:]), budget)


@pytest.mark.parametrize("options", [{}, {"stack": 2}, {"sharding": EXPLICIT_MESH}])
def test_mean_rows_counts_rows_after_transform(options):
    graphs = [{"num_nodes": 10}] * 64
    sequences = [[1] * 10] * 64
    store = jbatch.GraphStore.from_graphs(graphs)
    options = options | {"batch_size": 8}
    graph_loader = GraphLoader(store, transform=lambda graph, rng: {"num_nodes": 5}, **options)
    sequence_loader = jbatch.SequenceLoader(
        sequences, transform=lambda sequence, rng: sequence.tokens[:5], **options
    )
    assert graph_loader.mean_rows("node") == 5 * graph_loader.mean_rows()
    assert sequence_loader.mean_rows("token") == 5 * sequence_loader.mean_rows()
