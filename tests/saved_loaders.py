"""The loaders whose states are kept in `formats/states-*.json`. Never change one; add others.

Run as a script, it prints samples of the present state format.
"""

import json
from functools import partial
from itertools import islice

import jax
import numpy as np

import jbatch

SIZES = [1 + n * n * 7 % 11 + n % 3 for n in range(60)]
GRAPHS = [
    {"n_node": n, "senders": [0] * (n * k % 13), "receivers": [0] * (n * k % 13)}
    for k, n in enumerate(SIZES)
]
GRAPHS_WITH_OVERSIZED = [
    *GRAPHS[:30],
    {**GRAPHS[0], "n_node": 40},
    *GRAPHS[30:],
    {**GRAPHS[0], "n_node": 33},
]
TEXTS = [list(range(1, 2 * n)) for n in SIZES]
NODES = [{"tokens": text, "token_counts": [len(text)], "labels": [1]} for text in TEXTS]
BUDGET = jbatch.Budget(n_node=22, n_edge=20, n_graph=6)

WEIGHTS = [1 + k % 4 for k in range(60)]
TEXT_PAIRS = [{"source": text, "target": TEXTS[-1 - k]} for k, text in enumerate(TEXTS)]
TOKENIZED_TEXTS = [
    {
        "input_ids": text + [0] * (26 - len(text)),
        "attention_mask": [1] * len(text) + [0] * (26 - len(text)),
    }
    for text in TEXTS
]
LINKS = [(node, (node + offset) % 50) for node in range(50) for offset in (1, 7, 49)]
LARGE_GRAPH = {"x": np.arange(50.0, dtype=np.float32)[:, None], "edge_index": np.array(LINKS).T}


def make_heterogeneous_graph(index):
    """Returns a graph of atoms. One graph in twenty also has nodes of a rare type."""
    rare_count = 3 if index % 20 == 19 else 0
    return {
        "n_node": {"atom": SIZES[index % 60], "metal": rare_count},
        "senders": {("metal", "binds", "atom"): np.arange(rare_count)},
        "receivers": {("metal", "binds", "atom"): np.zeros(rare_count, int)},
    }


def make_graph_factory(source=GRAPHS, budget=BUDGET, **options):
    return partial(jbatch.GraphLoader, source, budget, seed=5, **options)


def make_text_factory(length=None, source=TEXTS, **options):
    return partial(jbatch.SequenceLoader, source, length, batch_size=3, **options)


def make_neighbor_factory(fanouts, **options):
    return partial(
        jbatch.NeighborLoader, LARGE_GRAPH, fanouts, batch_size=4, shuffle=True, **options
    )


def make_zipped_loader(**options):
    stores = jbatch.GraphStore.from_graphs(GRAPHS), jbatch.GraphStore.from_graphs(GRAPHS[::-1])
    return jbatch.GraphLoader(stores, batch_size=5, shuffle=True, **options)


def keep_example(example, rng):
    return example


LOADERS = {
    "graphs": make_graph_factory(),
    "graphs tight": make_graph_factory(shuffle=True),
    "graphs tight unshuffled": make_graph_factory(packing="tight"),
    "graphs in order": make_graph_factory(shuffle=True, packing="in_order"),
    "graphs fitted": make_graph_factory(budget=None, batch_size=5, shuffle=True),
    "graphs fitted in order": make_graph_factory(
        budget=None, batch_size=5, shuffle=True, packing="in_order"
    ),
    "graphs exact": make_graph_factory(budget=None, batch_size=7, shuffle=True, exact=True),
    "graphs skip": make_graph_factory(GRAPHS_WITH_OVERSIZED, shuffle=True, oversize="skip"),
    "graphs separate": make_graph_factory(GRAPHS_WITH_OVERSIZED, shuffle=True, oversize="separate"),
    "graphs lazy": make_graph_factory(sizes={"n_node": SIZES, "n_edge": [12] * 60}, shuffle=True),
    "padded": make_text_factory(shuffle=True),
    "bucketed": make_text_factory(shuffle=True, layout="bucketed"),
    "packed tight": make_text_factory(40, shuffle=True, layout="packed"),
    "packed in order": make_text_factory(40, shuffle=True, layout="packed", packing="in_order"),
    "packed split": make_text_factory(9, shuffle=True, layout="packed", overlong="split"),
    "items": partial(jbatch.ItemLoader, range(60), batch_size=7, shuffle=True),
    "typed items": partial(
        jbatch.ItemLoader, {"a": range(25), "b": range(9)}, batch_size=4, shuffle=True
    ),
    "node sequences": partial(jbatch.NodeSequenceLoader, NODES, 9, 2, batch_size=7, shuffle=True),
    "bptt": partial(jbatch.BPTTLoader, range(101), 4, batch_size=3),
}

LOADERS_SINCE_FORMAT_2 = {
    "graphs weighted": make_graph_factory(shuffle=True, weights=WEIGHTS, epoch_size=90),
    "graphs bucketed": make_graph_factory(budget=None, batch_size=5, n_buckets=3, shuffle=True),
    "graphs bucketed weighted unshuffled": make_graph_factory(
        budget=None, batch_size=5, n_buckets=3, weights=WEIGHTS, epoch_size=60
    ),
    "graphs transformed": make_graph_factory(shuffle=True, transform=keep_example, headroom=0.1),
    "graphs zipped": make_zipped_loader,
    "graphs heterogeneous skip": make_graph_factory(
        [make_heterogeneous_graph(index) for index in range(400)],
        budget=None,
        batch_size=8,
        shuffle=True,
        oversize="skip",
    ),
    "packed weighted": make_text_factory(40, shuffle=True, layout="packed", weights=WEIGHTS),
    "packed pairs": make_text_factory(
        {"source": 40, "target": 40}, TEXT_PAIRS, shuffle=True, layout="packed"
    ),
    "packed tokenized": make_text_factory(40, TOKENIZED_TEXTS, shuffle=True, layout="packed"),
    "padded truncated": make_text_factory(9, shuffle=True, overlong="truncate"),
    "neighbors": make_neighbor_factory([2, 2]),
    "neighbors unsampled": make_neighbor_factory([-1, 1]),
    "neighbors links": make_neighbor_factory([2], seeds=np.array(LINKS[:40]), negatives=2),
    "neighbors links unsampled": make_neighbor_factory([-1], seeds=np.array(LINKS[:40])),
}


def list_examples(batches):
    """Returns the sorted values that identify the real examples of `batches`."""
    values = []
    for batch in batches:
        if type(batch) is tuple:
            values += list_examples(batch[:1])
        elif isinstance(batch, dict):
            for index, part in enumerate(batch.values()):
                values += [100 * index + value for value in list_examples([part])]
        elif hasattr(batch, "inputs"):
            values += np.asarray(batch.inputs)[np.asarray(batch.mask)].tolist()
        else:
            seed_fields = (getattr(batch, "extras", None) or {}).get("n_seed")
            ids = seed_fields["id"] if seed_fields else batch.ids
            values += [value for value in np.ravel(jax.device_get(ids)).tolist() if value >= 0]
    return sorted(values)


def generate_samples(make_loader):
    """Yields states from the middle of several epochs, with the examples that remain."""
    for stack, steps in [(None, 1), (None, 3), (2, 2), (None, 6)]:
        loader = make_loader(stack=stack)
        for _ in range(steps):
            list(loader)
        batches = iter(loader)
        list(islice(batches, steps))
        yield {"state": loader.get_state(), "remaining": list_examples(batches)}


if __name__ == "__main__":
    lines = [
        json.dumps({"loader": name, **sample})
        for name, make_loader in (LOADERS | LOADERS_SINCE_FORMAT_2).items()
        for sample in generate_samples(make_loader)
    ]
    print("[\n" + ",\n".join(lines) + "\n]")
