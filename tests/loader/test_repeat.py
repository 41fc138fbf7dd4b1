"""`Loader.repeat`, and iterators that run concurrently on one loader."""

import json
import pickle
import threading
from itertools import chain, islice

import numpy as np
import pytest
import saved_loaders
from helpers import assert_equal, get_real_ids, make_random_graphs, run_python

from jbatch import Budget, GraphLoader, ItemLoader
from jbatch._src.sampling.packed_epochs import PackedEpochs

GRAPHS = make_random_graphs(30)
BUDGET = Budget(n_node=24, n_edge=50, n_graph=6)


def make_loader(**options):
    return GraphLoader(GRAPHS, BUDGET, shuffle=True, **options)


def chain_epochs(loader, epoch_count):
    return list(chain.from_iterable(map(loader.epoch, range(epoch_count))))


@pytest.mark.parametrize("name", [*saved_loaders.LOADERS, "neighbors", "graphs bucketed"])
def test_repeat_chains_epochs(name):
    loader = (saved_loaders.LOADERS | saved_loaders.LOADERS_SINCE_FORMAT_2)[name]()
    expected = chain_epochs(loader, 3)[:-1]
    assert_equal(list(loader.repeat(steps=len(expected))), expected)


@pytest.mark.parametrize("options", [{}, {"stack": 2, "prefetch": 2}])
def test_repeat_continues_after_break(options):
    loader = make_loader(**options)
    expected = chain_epochs(loader, 8)
    actual = []
    for count in [1, 0, 3, 1, len(loader), 2 * len(loader) + 1, 1]:
        actual += islice(loader.repeat(), count)
    assert_equal(actual, expected[: len(actual)])


@pytest.mark.parametrize("seed", range(20))
def test_restored_loader_repeats_like_live_loader(seed):
    rng = np.random.default_rng(seed)
    loader = make_loader()
    for _ in range(4):
        list(islice(loader.repeat() if rng.random() < 0.6 else loader, rng.integers(2, 20)))
        restored_loader = make_loader()
        restored_loader.set_state(json.loads(json.dumps(loader.get_state())))
        assert_equal(list(restored_loader.repeat(steps=7)), list(loader.repeat(steps=7)))
        assert len(restored_loader) == len(loader)
        assert_equal(list(restored_loader), list(loader))
        assert restored_loader.get_state() == loader.get_state()


def test_repeat_ignores_nested_iterations_and_peeks():
    loader = make_loader()
    expected = chain_epochs(loader, 3)
    actual = []
    for step, batch in enumerate(loader.repeat(steps=len(expected))):
        actual.append(batch)
        list(islice(loader, step % 4))
        loader.predict(lambda batch: batch.ids)
    assert_equal(actual, expected)


def test_peek_after_set_state_does_not_advance_repeat():
    loader = make_loader()
    list(loader.repeat(steps=3))
    restored_loader = make_loader()
    restored_loader.set_state(loader.get_state())
    next(iter(restored_loader))
    assert_equal(list(restored_loader.repeat(steps=4)), list(loader.repeat(steps=4)))


def test_set_state_redirects_running_repeat():
    loader = make_loader()
    expected = chain_epochs(loader, 2)
    batches = loader.repeat()
    next(batches)
    state = loader.get_state()
    list(islice(batches, len(expected)))
    loader.set_state(state)
    assert_equal(list(islice(batches, len(expected) - 1)), expected[1:])


def test_concurrent_repeats_share_one_sequence_of_batches():
    loader = make_loader()
    expected = chain_epochs(loader, 4)
    iterators = [loader.repeat(), loader.repeat()]
    assert_equal([next(iterators[step % 2]) for step in range(len(expected))], expected)


def test_repeat_plans_later_epochs_on_another_thread(monkeypatch):
    thread_names = {}
    make_plan = PackedEpochs.epoch

    def record_thread(sampler, epoch):
        thread_names[epoch] = threading.current_thread().name
        return make_plan(sampler, epoch)

    loader = make_loader()
    monkeypatch.setattr(PackedEpochs, "epoch", record_thread)
    for _ in loader.repeat(steps=3 * len(loader)):
        loader.get_state()
    assert [thread_names[epoch] for epoch in (1, 2)] == ["jbatch-plan"] * 2


def test_loader_pickles_during_repeat():
    loader = make_loader()
    batches = loader.repeat()
    next(batches)
    copied_loader = pickle.loads(pickle.dumps(loader))
    assert_equal(list(copied_loader.repeat(steps=20)), list(islice(batches, 20)))


def test_repeat_of_empty_dataset_raises():
    with pytest.raises(ValueError, match="has no batches"):
        next(ItemLoader(np.zeros(0), batch_size=2).repeat())


@pytest.mark.parametrize(("steps", "error"), [(-1, ValueError), (1e4, TypeError)])
def test_invalid_steps_raise_at_call(steps, error):
    with pytest.raises(error, match="steps"):
        make_loader().repeat(steps=steps)


def test_zipped_iterators_take_different_epochs():
    loader = make_loader()
    actual = list(zip(*zip(loader, loader, loader, strict=True), strict=True))
    for epoch, batches in enumerate(actual):
        assert_equal(list(batches), list(loader.epoch(epoch)))
    assert_equal(list(loader), list(loader.epoch(3)))


@pytest.mark.parametrize("step_count", [0, 1])
def test_early_grain_checkpoint_resumes_each_worker_slice(step_count):
    import grain

    dataset = ItemLoader(range(6), batch_size=1).to_grain(epochs=1)
    dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=2))
    iterator = iter(dataset)
    ids = get_real_ids(islice(iterator, step_count))
    state = iterator.get_state()
    iterator.close()
    restored_iterator = iter(dataset)
    restored_iterator.set_state(state)
    assert ids + get_real_ids(restored_iterator) == list(range(6))


def test_exit_with_live_prefetch_iterator_is_quiet():
    output = run_python("""
import os, jbatch
os.dup2(1, 2)
loader = jbatch.ItemLoader(range(99), batch_size=1, prefetch=2)
loader.cycle = loader.iterators = [iter(loader), loader.repeat(), loader]
print([next(iterator).ids.item() for iterator in loader.iterators[:2]])
""")
    assert output == "[0, 1]\n"
