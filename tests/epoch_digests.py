"""Digests of the batches of every loader and layout, which `formats/digests.json` records.

Run as a script, it prints the present digests. Record them again only for a change that is
meant to alter batches, and give its upgrade step in the changelog.
"""

import hashlib
import json

import jax
import numpy as np
import saved_loaders
from helpers import make_random_graphs

import jbatch

GRAPHS = make_random_graphs(70, seed=3)
BUDGET = jbatch.Budget(n_node=40, n_edge=90, n_graph=9)


def add_noise(graph, rng):
    noise = rng.normal(size=graph.nodes["x"].shape).astype(np.float32)
    return graph._replace(nodes={"x": graph.nodes["x"] + noise})


def make_mesh():
    return jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), ("data",))


def make_graph_loader(**options):
    return jbatch.GraphLoader(GRAPHS, batch_size=6, shuffle=True, **options)


BATCH_FACTORIES = {
    **saved_loaders.LOADERS,
    **saved_loaders.LOADERS_SINCE_FORMAT_2,
    "features": make_graph_loader,
    "features with fill": lambda: make_graph_loader(fill={"nodes.x": -1.0}),
    "features transformed": lambda: make_graph_loader(transform=add_noise),
    "features stacked": lambda: make_graph_loader(stack=3),
    "features sharded": lambda: make_graph_loader(sharding=make_mesh(), stack=2),
    "stream": lambda: jbatch.GraphStream(GRAPHS, BUDGET, lookahead=25),
    "stream in order": lambda: jbatch.GraphStream(GRAPHS, BUDGET, packing="in_order", stack=2),
    "stream sharded": lambda: jbatch.GraphStream(GRAPHS, BUDGET, sharding=make_mesh()),
    "collate": lambda: [jbatch.collate(GRAPHS[:9])],
    "dynamically_batch": lambda: jbatch.dynamically_batch(iter(GRAPHS), 40, 90, 9),
    "pad_sequences": lambda: [jbatch.pad_sequences(saved_loaders.TEXTS)],
}


def compute_digest(batches):
    """Returns a hash of the path, dtype, shape and values of every array of `batches`."""
    digest = hashlib.sha256()
    for batch in batches:
        for path, leaf in jax.tree.leaves_with_path(batch):
            array = np.asarray(leaf)
            digest.update(f"{jax.tree_util.keystr(path)} {array.dtype} {array.shape}".encode())
            digest.update(array.tobytes())
    return digest.hexdigest()[:16]


if __name__ == "__main__":
    digests = {name: compute_digest(factory()) for name, factory in BATCH_FACTORIES.items()}
    print(json.dumps(digests, indent=1))
