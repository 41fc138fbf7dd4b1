"""Labels of -100, a tokenizer's `attention_mask`, and options or outputs that are ambiguous."""

import json
import pickle
from itertools import islice
from pathlib import Path

import jax
import numpy as np
import pytest
import saved_tokenized_loaders
from helpers import assert_equal, get_real_ids
from saved_loaders import list_examples

from jbatch import ItemLoader, SequenceLoader, SequenceStore

LAYOUTS = ["padded", "bucketed", "packed"]
ENCODED = {"input_ids": [[5, 6, 7], [8, 9]], "labels": [[-100, -100, 7], [-100, 9]]}
SAVED_STATES = json.loads((Path(__file__).parents[1] / "formats/prepadded-2.json").read_text())


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
@pytest.mark.parametrize("is_saved", [False, True])
def test_field_with_ignore_index_is_padded_with_it(dtype, is_saved, tmp_path):
    source = ENCODED | {"labels": [np.array(row, dtype) for row in ENCODED["labels"]]}
    source = SequenceStore.write(tmp_path, source) if is_saved else source
    (batch,) = SequenceLoader(source, 6, batch_size=1, layout="packed")
    assert batch.targets["labels"].tolist() == [[-100, 7, -100, 9, -100, -100]]
    assert batch.tokens["input_ids"].tolist() == [[5, 6, 7, 8, 9, 0]]
    (batch,) = SequenceLoader(source, 6, batch_size=1, layout="packed", fill={"labels": -1})
    assert batch.targets["labels"].tolist() == [[-100, 7, -1, 9, -1, -1]]


def test_ignore_index_pads_each_side_and_absent_labels_but_not_other_negative_fields():
    pairs = [
        {"a": {"ids": [-200, 2], "labels": [-100, 2]}, "b": [-100]},
        {"a": {"ids": [3]}, "b": [4]},
    ]
    (batch,) = SequenceLoader(pairs, {"a": 2, "b": 2}, batch_size=2, optional=["labels"])
    assert batch["a"].tokens["labels"].tolist() == [[-100, 2], [-100, -100]]
    assert batch["a"].tokens["ids"].tolist() == [[-200, 2], [0, 3]]
    assert batch["b"].tokens.tolist() == [[-100, -100], [-100, 4]]


def add_labels(example, rng):
    ids = example.tokens
    return {"ids": ids, "labels": np.where(ids == 0, -100, ids)}


def test_labels_from_transform_are_padded_with_ignore_index():
    (batch,) = SequenceLoader([[0, 4]], 3, batch_size=1, transform=add_labels)
    assert batch.tokens["labels"].tolist() == [[-100, -100, 4]]


def test_ignore_index_after_probed_examples_raises_until_fill_is_given():
    texts = [[1, 2]] * 1000
    texts[3] = [0, 2]
    options = {"batch_size": 8, "transform": add_labels}
    with pytest.raises(ValueError, match=r"Pass fill={'tokens.labels': -100}"):
        next(iter(SequenceLoader(texts, 3, **options)))
    batch = next(iter(SequenceLoader(texts, 3, fill={"tokens.labels": -100}, **options)))
    assert batch.tokens["labels"][3].tolist() == [-100, -100, 2]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", saved_tokenized_loaders.DATASETS)
def test_padding_is_stripped_whatever_other_columns_hold(name, layout):
    examples = saved_tokenized_loaders.DATASETS[name]
    texts = saved_tokenized_loaders.TEXTS
    loader = SequenceLoader(examples, max(map(len, texts)), batch_size=8, layout=layout)
    actual = np.concatenate([batch.tokens["input_ids"][batch.mask] for batch in loader])
    assert sorted(actual) == sorted(np.concatenate(texts))


def test_labels_that_copy_padded_input_ids_are_stripped():
    example = {"input_ids": [5, 6, 99], "labels": [-100, 6, 99], "attention_mask": [1, 1, 0]}
    (batch,) = SequenceLoader([example], 2, batch_size=1)
    assert batch.targets["labels"].tolist() == [[6, -100]]


def test_target_padded_with_zeros_keeps_tokens_beyond_its_source():
    example = {"input_ids": [5, 9, 9], "labels": [7, 8, 0], "attention_mask": [1, 0, 0]}
    (batch,) = SequenceLoader([example], 2, batch_size=1)
    assert batch.tokens["labels"].tolist() == [[7, 8]]
    assert batch.mask.tolist() == [[True, False]]


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("transform", [None, lambda example, rng: example])
@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_masked_token_is_not_real_and_is_target_only_with_label(layout, transform, dtype):
    example = {
        "input_ids": [1, 2, 3, 4, 9, 9],
        "labels": [1, -100, 3, 4, 9, -100],
        "attention_mask": np.array([1, 0, 1, 1, 0, 0], dtype),
    }
    loader = SequenceLoader([example], 6, batch_size=1, layout=layout, transform=transform)
    (batch,) = loader
    for get_arrays in (lambda function: function, jax.jit):
        mask, targets = get_arrays(lambda batch: (batch.mask, batch.targets["labels"]))(batch)
        assert mask.tolist() == [[1, 0, 1, 1, 0, 0]]
        assert targets.tolist() == [[-100, 3, 4, 9, -100, -100]]
    assert loader.mean_rows("token") == 3
    predictions = loader.predict(lambda batch: batch.tokens["input_ids"], "token", missing=-1)
    assert predictions.tolist() == [1, -1, 3, 4, -1, -1]


@pytest.mark.parametrize("sample", SAVED_STATES, ids=lambda sample: sample["loader"])
def test_released_state_of_prepadded_data_resumes_remaining_examples(sample):
    make_loader = saved_tokenized_loaders.LOADERS[sample["loader"]]
    loader = make_loader()
    loader.set_state(sample["state"])
    assert list_examples(pickle.loads(pickle.dumps(loader))) == sample["remaining"]


def test_state_saved_with_idle_packing_option_resumes_without_it():
    loader = SequenceLoader([[1]] * 6, batch_size=2)
    list(islice(loader, 1))
    state = loader.get_state()
    state["order"]["packing"] = "tight"
    loader.set_state(state)
    assert get_real_ids(loader) == [2, 3, 4, 5]


def test_examples_whose_labels_are_truncated_are_counted_or_raise():
    late = {"ids": [1] * 40, "labels": [-100] * 35 + [1] * 5}
    early = {"ids": [1] * 40, "labels": [-100] * 5 + [1] * 35}
    unlabeled = {"ids": [1] * 40, "labels": [-100] * 40}
    options = {"batch_size": 2, "overlong": "truncate"}
    loader = SequenceLoader([early, late, unlabeled, late], 32, **options)
    assert loader.unlabeled.tolist() == [1, 3]
    assert "Sequences whose labels are all cut: 2." in repr(loader.report())
    with pytest.raises(ValueError, match=r"only -100 in tokens.labels.*length of 40.*'pre'"):
        SequenceLoader([late, unlabeled], 32, **options)
    assert not len(SequenceLoader([late], 40, **options).unlabeled)
    assert not len(SequenceLoader([late], 32, truncating="pre", **options).unlabeled)


def test_predict_requires_per_if_segment_slots_equal_row_length():
    loader = SequenceLoader([[5, 6], [7]], 4, batch_size=1, layout="packed", max_segments=4)
    with pytest.raises(ValueError, match="per='sequence', or per='token'"):
        loader.predict(lambda batch: batch.tokens)
    assert loader.predict(lambda batch: batch.tokens, per="token").tolist() == [5, 6, 7]
    assert loader.predict(lambda batch: batch.ids, per="sequence").tolist() == [0, 1]


@pytest.mark.parametrize(
    ("option", "valid_layouts"),
    [
        ({"n_buckets": 3}, ["bucketed"]),
        ({"max_segments": 4}, ["packed"]),
        ({"packing": "tight"}, ["packed"]),
        ({"padding": "pre"}, ["padded", "bucketed"]),
    ],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_option_of_another_layout_raises(option, valid_layouts, layout):
    if layout in valid_layouts:
        assert len(SequenceLoader([[1]], batch_size=1, layout=layout, **option)) == 1
        return
    with pytest.raises(ValueError, match=f"needs layout='{valid_layouts[0]}'"):
        SequenceLoader([[1]], batch_size=1, layout=layout, **option)


def test_n_buckets_with_buckets_raises():
    with pytest.raises(ValueError, match="Remove n_buckets="):
        SequenceLoader([[1]], batch_size=1, layout="bucketed", buckets=[4], n_buckets=2)


def test_predict_accepts_step_that_donates_its_batch():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",))
    step = jax.jit(lambda batch: batch, donate_argnums=0)
    texts = [[1, 2], [3], [4, 5, 6], [7], [8]]
    loader = SequenceLoader(texts, batch_size=1, sharding=mesh)
    predictions = loader.predict(lambda batch: step(batch).tokens, per="token")
    assert_equal(predictions, np.concatenate(texts))
    loader = ItemLoader(range(5), batch_size=1, sharding=mesh)
    assert loader.predict(lambda batch: step(batch).items).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("as_table", [False, True])
def test_word_level_column_is_named_with_remedies_that_work(as_table):
    examples = [
        {"ner_tags": tags, "input_ids": ids, "attention_mask": [1] * len(ids)}
        for tags, ids in [([1, 2], [5, 6, 7]), ([3], [8, 9])]
    ]
    source = pytest.importorskip("pyarrow").Table.from_pylist(examples) if as_table else examples
    message = r"2 rows in tokens.ner_tags, but 3 in tokens.input_ids.*exclude_keys=\['ner_tags'\]"
    with pytest.raises(ValueError, match=message) as error:
        SequenceLoader(source, batch_size=2)
    assert "axes=" not in str(error.value)
    assert SequenceLoader(source, batch_size=2, exclude_keys=["ner_tags"]).lengths == (3,)
    pairs = [{"words": example.pop("ner_tags"), "text": example} for example in examples]
    (batch,) = SequenceLoader(pairs, {"words": 2, "text": 3}, batch_size=2)
    assert batch["words"].tokens.tolist() == [[1, 2], [0, 3]]


def test_mean_rows_counts_pieces_of_split_sequences():
    loader = SequenceLoader([[1] * 5, [2] * 2], 2, batch_size=3, overlong="split")
    assert loader.mean_rows() == np.mean([batch.sequence_mask.sum() for batch in loader]) == 2


def test_padding_and_truncating_apply_to_each_side():
    pairs = {"source": [[1, 2, 3], [4]], "target": [[5, 6, 7], [8]]}
    options = {"batch_size": 2, "overlong": "truncate"}
    lengths = {"source": 2, "target": 2}
    loader = SequenceLoader(
        pairs, lengths, padding={"target": "post"}, truncating={"source": "pre"}, **options
    )
    (batch,) = loader
    assert batch["source"].tokens.tolist() == [[2, 3], [0, 4]]
    assert batch["target"].tokens.tolist() == [[5, 6], [8, 0]]
    with pytest.raises(ValueError, match="other sampling options"):
        SequenceLoader(pairs, lengths, **options).set_state(loader.get_state())
    with pytest.raises(ValueError, match=r"the sides are \['source', 'target'\]"):
        SequenceLoader(pairs, lengths, padding={"targt": "post"}, **options)
