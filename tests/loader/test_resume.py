"""Saving and restoring loader state, and shutting down the prefetch thread."""

import json
import threading
from itertools import islice
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import saved_loaders
from flax import nnx
from helpers import assert_equal, get_real_ids, make_graph, make_random_graphs
from jax.sharding import Mesh

import jbatch
from jbatch import Budget, GraphLoader, GraphStore

GRAPHS = make_random_graphs(40)
STORE = GraphStore.from_graphs([*GRAPHS, make_graph(50), make_graph(60)])
BUDGET = Budget(n_node=24, n_edge=50, n_graph=6)
SEQUENCES = [list(range(index * 7 % 30)) for index in range(25)]
NODE_SEQUENCES = [
    {"tokens": tokens, "token_counts": [len(tokens)], "labels": [1]} for tokens in SEQUENCES
]

LOADER_FACTORIES = {
    "graphs": lambda **options: GraphLoader(STORE[:40], BUDGET, shuffle=True, **options),
    "separate": lambda **options: GraphLoader(
        STORE, BUDGET, shuffle=True, oversize="separate", **options
    ),
    "buckets": lambda **options: jbatch.SequenceLoader(
        SEQUENCES, batch_size=2, layout="bucketed", shuffle=True, **options
    ),
    "packed": lambda **options: jbatch.SequenceLoader(
        SEQUENCES, batch_size=2, layout="packed", shuffle=True, **options
    ),
    "items": lambda **options: jbatch.ItemLoader(range(25), batch_size=3, shuffle=True, **options),
    "nodes": lambda **options: jbatch.NodeSequenceLoader(
        NODE_SEQUENCES, 9, 2, batch_size=3, shuffle=True, **options
    ),
    "bptt": lambda **options: jbatch.BPTTLoader(range(50), 4, batch_size=2, **options),
}

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"
STATE_SAMPLES = [
    sample
    for path in FORMATS_DIRECTORY.glob("states-*.json")
    for sample in json.loads(path.read_text())
]


def round_trip_json(state):
    return json.loads(json.dumps(state))


def make_mesh(device_count):
    return Mesh(jax.devices("cpu")[:device_count], ("data",))


@pytest.mark.parametrize("options", [{}, {"prefetch": 3}, {"stack": 2}])
@pytest.mark.parametrize("loader_name", LOADER_FACTORIES)
def test_resume_at_every_step_of_two_epochs_yields_remaining_batches(loader_name, options):
    make_loader = LOADER_FACTORIES[loader_name]
    loader = make_loader(**options)
    states = [loader.get_state()]
    batches = []
    for _ in range(2):
        for batch in loader:
            batches.append(batch)
            states.append(loader.get_state())
    batches += loader
    for step, state in enumerate(states):
        resumed_loader = make_loader(**options)
        resumed_loader.set_state(round_trip_json(state))
        assert resumed_loader.get_state() == state
        reported_length = len(resumed_loader)
        remaining_batches = list(resumed_loader)
        assert len(remaining_batches) == reported_length > 0
        for _ in range(2 - state["epoch"]):
            remaining_batches += resumed_loader
        assert_equal(remaining_batches, batches[step:])


@pytest.mark.parametrize("loader_name", sorted(LOADER_FACTORIES.keys() - {"bptt"}))
def test_resume_with_different_device_count_yields_each_example_once(loader_name):
    make_loader = LOADER_FACTORIES[loader_name]
    expected_ids = sorted(get_real_ids(make_loader()))
    step_count = len(make_loader(sharding=make_mesh(2)))
    for step in range(step_count - 1):
        two_device_loader = make_loader(sharding=make_mesh(2))
        single_device_loader = make_loader(sharding=make_mesh(1))
        three_device_loader = make_loader(sharding=make_mesh(3))
        consumed_ids = get_real_ids(islice(two_device_loader, step))
        single_device_loader.set_state(two_device_loader.get_state())
        consumed_ids += get_real_ids(islice(single_device_loader, 1))
        three_device_loader.set_state(single_device_loader.get_state())
        assert sorted(consumed_ids + get_real_ids(three_device_loader)) == expected_ids


def test_incompatible_state_raises_with_cause_and_remedy():
    make_loader = LOADER_FACTORIES["graphs"]
    loader = make_loader()
    list(loader)
    list(islice(loader, 2))
    state = loader.get_state()
    for target_loader, saved_state, cause in [
        (GraphLoader(STORE[1:40], BUDGET, shuffle=True), state, "other data"),
        (GraphLoader(STORE[:40], Budget(BUDGET, n_node=25), shuffle=True), state, "another budget"),
        (make_loader(seed=1), state, "another seed"),
        (make_loader(), {**state, "plan": "0" * 16}, "plans that epoch differently"),
    ]:
        with pytest.raises(ValueError, match=f"{cause}.*restart=True"):
            target_loader.set_state(saved_state)
        target_loader.set_state(saved_state, restart=True)
        assert_equal(list(target_loader), list(target_loader.epoch(1)))
    for overrides, message in [
        ({"version": 3}, "Upgrade jbatch"),
        ({"consumed": [999]}, "corrupt"),
        ({"epoch": -1}, "corrupt"),
        ({"version": None}, "not a state"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.set_state({**state, **overrides})


def test_state_round_trips_through_orbax_with_model(tmp_path):
    loader = LOADER_FACTORIES["graphs"]()
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    list(islice(loader, 3))
    weights = nnx.to_pure_dict(nnx.state(model))
    with ocp.CheckpointManager(tmp_path) as manager:
        save_args = ocp.args.Composite(
            model=ocp.args.StandardSave(weights), data=ocp.args.JsonSave(loader.get_state())
        )
        manager.save(3, args=save_args)
        manager.wait_until_finished()
        restore_args = ocp.args.Composite(
            model=ocp.args.StandardRestore(weights), data=ocp.args.JsonRestore()
        )
        checkpoint = manager.restore(3, args=restore_args)
    resumed_loader = LOADER_FACTORIES["graphs"]()
    resumed_loader.set_state(checkpoint["data"])
    assert_equal(list(resumed_loader), list(loader.epoch(0))[3:])
    assert_equal(checkpoint["model"], weights)


def get_prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("jbatch")]


def test_prefetch_thread_stops_after_break_or_interrupt():
    loader = LOADER_FACTORIES["graphs"](prefetch=2)
    for _ in loader:
        assert get_prefetch_threads()
        break
    assert not get_prefetch_threads()
    with pytest.raises(KeyboardInterrupt):
        for _ in loader:
            raise KeyboardInterrupt
    assert not get_prefetch_threads()


def test_prefetch_error_propagates_and_preserves_state():
    class FailingSource(list):
        should_fail = False

        def __getitem__(self, index):
            if self.should_fail and index == 20:
                raise OSError("disk")
            return super().__getitem__(index)

    source = FailingSource(GRAPHS)
    loader = GraphLoader(source, BUDGET, prefetch=4)
    source.should_fail = True
    consumed_ids = []
    with pytest.raises(OSError, match="disk"):
        for batch in loader:
            consumed_ids += get_real_ids([batch])
    assert not get_prefetch_threads()
    source.should_fail = False
    loader.set_state(loader.get_state())
    np.testing.assert_array_equal(consumed_ids + get_real_ids(loader), np.arange(40))


@pytest.mark.parametrize("stack", [None, 4])
@pytest.mark.parametrize("loader_name", saved_loaders.LOADERS)
def test_saved_state_resumes_with_remaining_examples(loader_name, stack):
    make_loader = saved_loaders.LOADERS[loader_name]
    samples = [sample for sample in STATE_SAMPLES if sample["loader"] == loader_name]
    assert samples
    for sample in samples:
        loader = make_loader(stack=stack)
        resumed_loader = make_loader(stack=stack)
        loader.set_state(sample["state"])
        step_count = 1 if len(loader) > 1 else 0  # The last step would complete the epoch.
        consumed_batches = list(islice(loader, step_count))
        resumed_loader.set_state(round_trip_json(loader.get_state()))
        assert (
            saved_loaders.list_examples([*consumed_batches, *resumed_loader]) == sample["remaining"]
        )
