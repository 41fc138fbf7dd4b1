"""The saved states of streams, on one host and on two."""

import hashlib
import itertools
import json
import pickle
from pathlib import Path

import grain
import jax
import numpy as np
import pytest
import stream_worker
from distributed_worker import run_two_workers
from helpers import assert_equal, get_real_ids, make_graph, make_random_graphs
from saved_streams import STREAMS, TEXTS, CountingIterator
from stream_worker import assert_resumes_at_every_step, record_steps

from jbatch import Budget, GraphStream, SequenceLoader, SequenceStream

GRAPHS = make_random_graphs(50)
BUDGET = Budget(n_node=24, n_edge=50, n_graph=6)
MESH = jax.sharding.Mesh(jax.devices("cpu"), ("data",))
SOURCES = {
    "list": list,
    "generator": lambda examples: (example for example in examples),
    "stateful iterator": CountingIterator,
}


def make_packed_stream(source, **options):
    options = {"batch_size": 2, "layout": "packed", "lookahead": 9} | options
    return SequenceStream(source, 24, **options)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    "options",
    [{"lookahead": 1}, {"lookahead": 12, "prefetch": 1}, {"lookahead": 20, "sharding": MESH}],
)
def test_graph_stream_resumes_at_every_step(source, options):
    assert_resumes_at_every_step(lambda: GraphStream(SOURCES[source](GRAPHS), BUDGET, **options))


@pytest.mark.parametrize("source", ["generator", "stateful iterator"])
@pytest.mark.parametrize(
    "options",
    [
        {"length": 24, "layout": "packed", "prefetch": 1},
        {"length": 9, "layout": "packed", "overlong": "split"},
        {"length": 9, "layout": "concatenated", "prefetch": 1, "lookahead": 2},
        {"length": 16, "overlong": "skip", "template": TEXTS[0]},
        {"layout": "bucketed", "buckets": [2, 12, 24]},
    ],
)
def test_sequence_stream_resumes_at_every_step(source, options):
    options = {"batch_size": 5, "lookahead": 9} | options
    assert_resumes_at_every_step(lambda: SequenceStream(SOURCES[source](TEXTS), **options))


@pytest.mark.parametrize("to_source", [lambda dataset: dataset, iter])
def test_grain_source_resumes_by_its_own_state(to_source):
    dataset = grain.MapDataset.source(TEXTS).shuffle(0).to_iter_dataset(grain.ReadOptions(0, 0))
    states = assert_resumes_at_every_step(
        lambda: make_packed_stream(to_source(dataset), prefetch=1)
    )
    assert states[-1]["window"]["checkpoint"]["position"] > 18


def test_grain_data_loader_resumes_by_its_state_of_bytes():
    sampler = grain.samplers.IndexSampler(len(TEXTS), num_epochs=1)
    data_loader = grain.DataLoader(data_source=TEXTS, sampler=sampler)
    states = assert_resumes_at_every_step(lambda: make_packed_stream(data_loader, batch_size=8))
    assert "bytes" in states[-1]["window"]["checkpoint"]["state"]


@pytest.mark.parametrize("source", SOURCES)
def test_stream_resumes_after_each_step_of_resumed_stream(source):
    expected, states = record_steps(make_packed_stream(SOURCES[source](TEXTS)))
    state = states[0]
    for batch in expected:
        stream = make_packed_stream(SOURCES[source](TEXTS))
        stream.set_state(state)
        assert_equal(next(iter(stream)), batch)
        state = stream.get_state()


def test_source_with_state_is_not_read_forward():
    texts = TEXTS * 50
    stream = make_packed_stream(CountingIterator(texts), lookahead=50)
    expected = list(itertools.islice(stream, 600))[-1]
    state = stream.get_state()
    state_size = len(json.dumps(state))
    stream = make_packed_stream(CountingIterator(texts), lookahead=50)
    list(itertools.islice(stream, 599))
    source = CountingIterator(texts)
    resumed = make_packed_stream(source, lookahead=50)
    resumed.set_state(stream.get_state())
    assert_equal(next(iter(resumed)), expected)
    assert source.read_count <= 200 < source.index
    assert state_size < 1000


def test_set_state_rewinds_stateful_iterator_and_invalidates_earlier_iteration():
    expected, states = record_steps(make_packed_stream(CountingIterator(TEXTS)))
    stream = make_packed_stream(CountingIterator(TEXTS), prefetch=1)
    earlier_iterator = iter(stream)
    next(earlier_iterator)
    stream.set_state(states[8])
    assert_equal(list(stream), expected[8:])
    with pytest.raises(RuntimeError, match="later iteration"):
        list(earlier_iterator)


def test_state_survives_single_batch_and_applies_to_one_iteration():
    stream = make_packed_stream(TEXTS)
    expected, states = record_steps(stream)
    stream.set_state(states[5])
    assert stream.get_state() == states[5]
    assert_equal(next(iter(stream)), expected[5])
    assert_equal(list(stream), expected[5:])
    assert_equal(list(stream), expected)


def test_resumed_stream_keeps_fields_of_first_window():
    examples = [{"ids": [0], "label": 1.5}] + [{"ids": [index]} for index in range(12)]
    assert_resumes_at_every_step(
        lambda: SequenceStream(iter(examples), 1, batch_size=2, lookahead=3, optional=["label"])
    )


def test_template_declares_graph_label_that_appears_late():
    labelled = make_graph(3)
    graphs = [labelled._replace(globals=None)] * 20 + [labelled]
    options = {"lookahead": 4, "optional": ["y"]}
    with pytest.raises(ValueError, match="template="):
        list(GraphStream(iter(graphs), BUDGET, **options))
    batches = list(GraphStream(iter(graphs), BUDGET, template=make_graph(1), **options))
    assert sorted(get_real_ids(batches)) == list(range(21))
    labels = [batch.graph.globals["y"][batch.present("y")] for batch in batches]
    assert_equal(np.concatenate(labels), labelled.globals["y"])


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("step", [1, 10])
@pytest.mark.parametrize(
    "other_texts", [[text + 1 for text in TEXTS], TEXTS[1:], TEXTS[:5], TEXTS[:8] * 2, []]
)
def test_source_that_replays_other_data_raises(source, step, other_texts):
    _, states = record_steps(make_packed_stream(SOURCES[source](TEXTS)))
    stream = make_packed_stream(SOURCES[source](other_texts))
    stream.set_state(states[step])
    with pytest.raises(ValueError, match="source yields other examples"):
        next(iter(stream))


def test_invalid_states_raise():
    stream = make_packed_stream(TEXTS)
    state = record_steps(stream)[1][3]
    invalid_states = {
        "not a state": [json.dumps(state)],
        "saved by a loader": [SequenceLoader(TEXTS, batch_size=1).get_state()],
        "Upgrade jbatch": [state | {"version": 2}],
        "corrupt": [state | {"window_step": 0}, state | {"window": None}],
        "lookahead=10, not 9": [make_packed_stream(TEXTS, lookahead=10).get_state()],
        "devices=4, not 1": [make_packed_stream(TEXTS, sharding=MESH).get_state()],
    }
    for message, states in invalid_states.items():
        for invalid_state in states:
            with pytest.raises(ValueError, match=message):
                stream.set_state(invalid_state)


def test_state_of_other_packing_raises():
    stream = make_packed_stream(TEXTS)
    state = record_steps(stream)[1][3]
    state["window"]["plan"] = "0" * 16
    del state["check"]
    checksum = hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()[:8]
    stream.set_state(state | {"check": checksum})
    with pytest.raises(ValueError, match="packs the saved window differently"):
        list(stream)


def test_pickled_stream_keeps_state_and_batches():
    stream = GraphStream(GRAPHS, BUDGET, lookahead=12)
    next(iter(stream))
    unpickled = pickle.loads(pickle.dumps(stream))
    assert unpickled.get_state() == stream.get_state()
    assert_equal(list(unpickled), list(stream))


@pytest.mark.parametrize("name", STREAMS)
def test_version_1_state_yields_remaining_ids(name):
    path = Path(__file__).parents[1] / "formats" / "stream-states-1.json"
    sample = json.loads(path.read_text())[name]
    stream = STREAMS[name]()
    stream.set_state(sample["state"])
    assert get_real_ids(stream) == sample["remaining_ids"]


def test_two_processes_stream_unequal_shards_and_resume():
    results = run_two_workers(stream_worker.__file__)
    for name, (_, counts) in stream_worker.SHARDED_STREAMS.items():
        # Each process reports the global batches, so equal results imply equal step counts.
        assert results[0][name] == results[1][name]
        expected = [
            1000 * rank + index + 1
            for rank, count in enumerate(counts)
            for index in range(count)
            for _ in range(stream_worker.get_size(index))
        ]
        assert results[0][name] == expected
    assert results[0]["labels"] == results[1]["labels"] == [[0, 0], [7, 7]]
    messages = [
        ["per_host=True", "per_host=True"],
        ["Process 1 could not read", "Sequence 12 has 99 tokens"],
        ["their position", "their position"],
        ["needs the mesh", "needs the mesh"],
        ["on one host", "on one host"],
    ]
    for rank, result in enumerate(results):
        for actual, expected in zip(result["errors"], messages, strict=True):
            assert expected[rank] in actual
