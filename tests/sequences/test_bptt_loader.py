"""`BPTTLoader`: batches for truncated backpropagation through time."""

import jax
import numpy as np
import pytest

import jbatch
from jbatch import BPTTLoader, SequenceStore

MESH = jax.sharding.Mesh(jax.devices("cpu"), ("data",))


def test_last_bptt_batch_preserves_shape_and_row_assignment():
    first_batch, last_batch = BPTTLoader(range(7), 2, batch_size=2, fill=-1)
    assert first_batch.inputs.tolist() == [[0, 1], [4, 5]]
    assert first_batch.targets.tolist() == [[1, 2], [5, 6]]
    assert last_batch.inputs.tolist() == [[2, -1], [-1, -1]]
    assert last_batch.mask.tolist() == [[1, 0], [0, 0]]


@pytest.mark.parametrize("token_count", [0, 1, 5, 100, 101])
@pytest.mark.parametrize("drop_last", [False, True])
def test_bptt_rows_match_array_split_of_memory_mapped_tokens(token_count, drop_last, tmp_path):
    np.save(tmp_path / "text.npy", np.arange(token_count + 1, dtype=np.uint16))
    tokens = np.load(tmp_path / "text.npy", mmap_mode="r")[1:]
    dropped_count = token_count % 8 if drop_last else 0
    streams = np.array_split(tokens[: token_count - dropped_count], 8)
    for options in ({"batch_size": 8}, {"batch_size": 2, "sharding": MESH}):
        batches = [
            jax.tree.map(lambda leaf: np.reshape(leaf, (8, 3)), batch)
            for batch in BPTTLoader(tokens, 3, drop_last=drop_last, **options)
        ]
        assert len(batches) == len(jbatch.bptt_slices(token_count, 3, 8, drop_last=drop_last))
        for row, stream in enumerate(streams):
            inputs = [token for batch in batches for token in batch.inputs[row][batch.mask[row]]]
            targets = [token for batch in batches for token in batch.targets[row][batch.mask[row]]]
            assert inputs == stream[:-1].tolist()
            assert targets == stream[1:].tolist()


def test_bptt_loader_reads_store_and_predicts_per_token():
    loader = BPTTLoader(SequenceStore.from_sequences([[1, 2, 3], [4, 5]]), 2, batch_size=2)
    assert loader.predict(lambda batch: batch.targets, missing=0).tolist() == [2, 3, 0, 5, 0]


@pytest.mark.parametrize("options", [{}, {"sharding": MESH, "stack": 2}])
def test_bptt_report_matches_batch_masks(options):
    loader = BPTTLoader(range(101), 7, batch_size=3, **options)
    masks = np.array([batch.mask for batch in loader]).reshape(-1, 3, 7)
    report = loader.report()
    assert report.fill == pytest.approx({"n_token": masks.mean(), "n_window": masks.any(2).mean()})
    assert f"windows in {len(masks)} batches" in repr(report)
