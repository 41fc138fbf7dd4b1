"""Seeded inputs and slow, obvious answers that several test files share."""

import os
import subprocess
import sys

import jax
import jraph
import numpy as np


def make_graph(n_node, n_edge=None, seed=0, **parts):
    rng = np.random.default_rng(seed)
    n_edge = n_node if n_edge is None else n_edge
    graph = jraph.GraphsTuple(
        nodes={"x": rng.normal(size=(n_node, 3)).astype(np.float32)},
        edges={"kind": rng.integers(1, 9, n_edge, np.int32)},
        globals={"y": rng.normal(size=1).astype(np.float32)},
        senders=rng.integers(0, max(n_node, 1), n_edge, np.int32),
        receivers=np.sort(rng.integers(0, max(n_node, 1), n_edge, np.int32)),
        n_node=np.array([n_node], np.int32),
        n_edge=np.array([n_edge], np.int32),
    )
    return graph._replace(**parts)


def make_random_graphs(count, seed=0, max_nodes=12):
    """Includes graphs without nodes and graphs without edges."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, max_nodes, count)
    return [make_graph(n, rng.integers(3 * n + 1), (seed, i)) for i, n in enumerate(sizes)]


class LazyDataset:
    def __init__(self, graphs):
        self.graphs = list(graphs)
        self.reads = 0

    def __len__(self):
        return len(self.graphs)

    def __getitem__(self, index):
        self.reads += 1
        return self.graphs[index]


def make_molecule_sizes(count, seed=0):
    rng = np.random.default_rng(seed)
    n_node = rng.lognormal(3.1, 0.45, count).astype(int) + 2
    return {"n_node": n_node, "n_edge": (n_node * rng.uniform(1.8, 2.5, count)).astype(int)}


def assert_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def get_signature(batch):
    leaves, structure = jax.tree.flatten(batch)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def get_real_ids(batches):
    return [int(i) for batch in batches for i in np.asarray(batch.ids).ravel() if i >= 0]


def pack_next_fit(sizes, capacity):
    bins = []
    used = None
    for index, size in enumerate(sizes):
        if used is None or np.any(used + size > capacity):
            bins.append([])
            used = 0
        bins[-1].append(index)
        used = used + np.asarray(size)
    return bins


def assert_obeys_jraph(batch, graphs, budget):
    """Checks one batch against jraph's own padding and masks."""
    graph = batch.graph
    ids = batch.ids[batch.ids >= 0]
    assert_equal(jraph.get_graph_padding_mask(graph), batch.graph_mask)
    assert_equal(jraph.get_node_padding_mask(graph), batch.node_mask)
    assert_equal(jraph.get_edge_padding_mask(graph), batch.edge_mask)
    assert (graph.n_node.sum(), graph.n_edge.sum()) == (budget.n_node, budget.n_edge)
    for endpoints in (graph.senders, graph.receivers):
        assert endpoints.dtype == np.int32
        assert not batch.node_mask[endpoints[~batch.edge_mask]].any()
    if len(ids):
        expected = jraph.pad_with_graphs(jraph.batch_np([graphs[i] for i in ids]), **budget)
        endpoints = {
            side: np.where(batch.edge_mask, getattr(expected, side), getattr(graph, side))
            for side in ("senders", "receivers")
        }
        assert_equal(graph, expected._replace(**endpoints))


def run_python(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
