"""Errors for arguments that are easily confused, and the remedies that they name."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_equal

import jbatch
from jbatch import BPTTLoader, SequenceLoader, SequenceStream

TEXTS = [[1, 2, 3], [4, 5], [6], [7, 8]]
GRAPH = {"x": np.ones((2, 1), np.float32), "edge_index": [[0], [1]], "num_nodes": 2, "y": 1}


def test_label_fill_fixes_tree_structure():
    def get_structure(labels, **options):
        examples = [{"input_ids": [1, 2], "labels": labels}]
        (batch,) = SequenceLoader(examples, 4, batch_size=1, layout="packed", **options)
        return jax.tree.structure(batch)

    expected = get_structure([-100, 2])
    assert get_structure([1, 2]) != expected
    assert get_structure([1, 2], fill={"labels": -100}) == expected
    assert get_structure([-100, 2], fill={"labels": -100}) == expected


def test_mean_rows_lists_all_choices():
    loader = SequenceLoader(TEXTS, batch_size=4)
    with pytest.raises(ValueError, match="'sequence', 'token', 'target', 'label'"):
        loader.mean_rows("targets")
    assert loader.mean_rows("target") == 4


def test_include_keys_accepts_structural_keys():
    batch = jbatch.collate([GRAPH], include_keys=["x", "edge_index", "num_nodes"])
    assert_equal(batch, jbatch.collate([GRAPH], include_keys=["x"]))


def test_empty_budget_list_raises():
    with pytest.raises(ValueError, match="at least one Budget"):
        jbatch.collate([GRAPH], [])
    budget = jbatch.Budget(n_node=3, n_edge=1, n_graph=2)
    assert jbatch.collate([GRAPH], [budget]).graph_mask.sum() == 1


def test_late_field_error_names_whole_remedy():
    examples = [{"input_ids": [1, 2]}] * 10 + [{"input_ids": [1, 2], "weight": 0.5}]
    with pytest.raises(ValueError, match=r"optional=\['globals.weight'\].*template="):
        list(SequenceStream(examples, 4, batch_size=1, lookahead=4))
    options = {"optional": ["globals.weight"], "template": examples[-1]}
    assert len(list(SequenceStream(examples, 4, batch_size=1, lookahead=4, **options))) == 11


def test_state_errors_name_origin_and_argument():
    loader = SequenceLoader(TEXTS, 4, batch_size=1)
    stream = SequenceStream(TEXTS, 4, batch_size=1)
    state = stream.get_state()
    with pytest.raises(ValueError, match="saved by a stream"):
        loader.set_state(state)
    with pytest.raises(ValueError, match="saved by a loader"):
        stream.set_state(loader.get_state())
    with pytest.raises(ValueError, match=r"1 rows in a batch, not 2\. Use the same batch_size or"):
        SequenceStream(TEXTS, 4, batch_size=2).set_state(state)
    stream.set_state(state)
    assert len(list(stream)) == len(TEXTS)


def test_bptt_loader_rejects_stream():
    with pytest.raises(TypeError, match="SequenceStream with layout='concatenated'"):
        BPTTLoader(iter(TEXTS), 2, batch_size=1)
    assert len(list(SequenceStream(iter(TEXTS), 2, batch_size=1, layout="concatenated"))) == 4
    assert len(BPTTLoader(np.concatenate(TEXTS), 2, batch_size=1)) == 4


def test_stacked_train_step_names_stack_option():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    step = jbatch.models.TrainStep(
        model, lambda model, batch: model(batch.tokens[..., None]).sum(), optax.sgd(0), stacked=True
    )
    batches = [jbatch.collate([GRAPH])]
    for layout in ("padded", "packed"):
        batches.append(SequenceLoader(TEXTS, 4, batch_size=2, layout=layout).epoch(0)[0])
    for batch in batches:
        with pytest.raises(ValueError, match="Pass stack= to the loader"):
            step(batch)
    assert step(SequenceLoader(TEXTS, 4, batch_size=2, stack=2).epoch(0)[0]).shape == (2,)
