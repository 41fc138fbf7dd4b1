"""One process of the test of sharded streams, and the resume check that it shares with others."""

import json
import sys

import jax
import numpy as np
from distributed_worker import initialize_distributed
from helpers import assert_equal, get_signature
from jax.experimental.multihost_utils import process_allgather
from saved_streams import CountingIterator

import jbatch


def record_steps(stream):
    """Returns the batches, and the states before and after each, after a round trip in JSON."""
    batches = []
    states = [stream.get_state()]
    for batch in stream:
        batches.append(batch)
        states.append(stream.get_state())
    return batches, json.loads(json.dumps(states))


def get_local_arrays(batches):
    def get_shards(array):
        is_jax = isinstance(array, jax.Array)
        return [np.asarray(shard.data) for shard in array.addressable_shards] if is_jax else array

    return jax.tree.map(get_shards, batches)


def assert_resumes_at_every_step(make_stream):
    """Returns the states, after checking that each yields the remaining batches."""
    batches, states = record_steps(make_stream())
    assert len(batches) > 2
    for step, state in enumerate(states):
        stream = make_stream()
        stream.set_state(state)
        assert_equal(get_local_arrays(list(stream)), get_local_arrays(batches[step:]))
    return states


def get_size(index):
    return index * 5 % 7 + 1


def make_texts(rank, count):
    return [np.full(get_size(index), 1000 * rank + index + 1, np.int32) for index in range(count)]


def make_sequence_stream(texts, **options):
    options = {"batch_size": 1, "lookahead": 6, "layout": "packed", "per_host": True} | options
    return jbatch.SequenceStream(CountingIterator(texts), 8, **options)


def make_graph_stream(texts, **options):
    graphs = ({"x": text} for text in texts)
    budget = jbatch.Budget(n_node=9, n_edge=1, n_graph=4)
    return jbatch.GraphStream(graphs, budget, lookahead=5, per_host=True, **options)


# The factory of each stream, and the number of examples on each host.
SHARDED_STREAMS = {
    "packed": (
        lambda texts, **options: make_sequence_stream(texts, prefetch=1, **options),
        (26, 9),
    ),
    "concatenated": (
        lambda texts, **options: make_sequence_stream(
            texts, layout="concatenated", merge_device_axis=True, **options
        ),
        (0, 14),
    ),
    "graphs": (make_graph_stream, (7, 20)),
    "graphs on one host": (make_graph_stream, (11, 0)),
}


def list_errors(mesh, rank):
    texts = make_texts(rank, 12)
    behind_stream = make_sequence_stream(texts, sharding=mesh)
    behind_stream.set_state(record_steps(make_sequence_stream(texts, sharding=mesh))[1][rank])
    replicated = jax.NamedSharding(mesh, jax.sharding.PartitionSpec())
    factories = [
        lambda: make_sequence_stream(texts, sharding=mesh, per_host=False),
        lambda: make_sequence_stream(texts + [np.ones(99, np.int32)] * rank, sharding=mesh),
        lambda: behind_stream,
        lambda: make_sequence_stream(texts),
        lambda: make_sequence_stream(texts, sharding=replicated, merge_device_axis=True),
    ]
    messages = []
    for make_stream in factories:
        try:
            list(make_stream())
        except (ValueError, RuntimeError) as error:
            messages.append(str(error))
    return messages


def main(port, rank):
    initialize_distributed(port, rank)
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    result = {}
    for name, (factory, counts) in SHARDED_STREAMS.items():

        def make_stream(factory=factory, counts=counts):
            return factory(make_texts(rank, counts[rank]), sharding=mesh)

        assert_resumes_at_every_step(make_stream)
        batches = list(make_stream())
        assert len(set(map(get_signature, batches))) == 1
        arrays = [batch.graph.nodes["x"] if "graphs" in name else batch.tokens for batch in batches]
        values = np.ravel(process_allgather(arrays, tiled=True))
        result[name] = sorted(values[values > 0].tolist())
    examples = [{"ids": [1]} | ({"label": 7} if rank else {})] * 2
    (batch,) = make_sequence_stream(examples, sharding=mesh, layout="padded", optional=["label"])
    result["labels"] = process_allgather(batch.globals["label"], tiled=True).reshape(2, 2).tolist()
    result["errors"] = list_errors(mesh, rank)
    print(json.dumps(result))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
