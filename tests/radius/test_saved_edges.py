"""The sample of a saved store without edges opens, and a corrupt one raises."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from jbatch import GraphLoader, GraphStore, collate
from jbatch._src.store.manifest import compute_checksum

# One atom with a period of 2 along x, and a molecule with atoms at x = 0, 1 and 4.
SAMPLE = Path(__file__).parents[1] / "formats" / "store-3-computed-edges"


def copy_sample(directory, edit_entries):
    """Returns a copy of the sample, with a valid checksum after `edit_entries(computed_edges)`."""
    manifest_path = shutil.copytree(SAMPLE, directory / "store") / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    edit_entries(manifest["computed_edges"])
    manifest_path.write_text(json.dumps(manifest | {"checksum": compute_checksum(manifest)}))
    return manifest_path.parent


def test_sample_has_edges_of_both_cutoffs():
    store = GraphStore.open(SAMPLE)
    store.verify()
    (batch,) = GraphLoader(store, batch_size=2)
    graph = batch.graph
    edges = np.c_[graph.senders, graph.receivers, graph.edges["shift"][:, 0]]
    assert edges[batch.edge_mask].tolist() == [[0, 0, -1], [0, 0, 1], [2, 1, 0], [1, 2, 0]]
    assert batch.extras["n_far"]["senders"][batch.mask("n_far")].tolist() == [0, 0, 2, 1, 3, 2]


def test_stale_edge_counts_raise_until_recounted(tmp_path):
    directory = copy_sample(tmp_path, lambda entries: entries["n_edge"].update(cutoff=3.5))
    store = GraphStore.open(directory)
    for read_edges in (list, collate, lambda store: store.field("edges.shift")):
        with pytest.raises(ValueError, match=r"Graph 1 has 4 edges .* recorded 2.*with_cutoff"):
            read_edges(store)
    assert collate(store.with_cutoff(3.5)).edge_mask.sum() == 6


@pytest.mark.parametrize(
    "edit_entries",
    [
        lambda entries: entries.pop("n_far"),
        lambda entries: entries["n_edge"].update(cutoff=-1),
        lambda entries: entries["n_edge"].update(edge_order="none"),
        lambda entries: entries["n_edge"].update(fields=["senders"]),
    ],
)
def test_invalid_computed_edges_entry_raises(edit_entries, tmp_path):
    with pytest.raises(ValueError, match="is corrupt"):
        GraphStore.open(copy_sample(tmp_path, edit_entries))
