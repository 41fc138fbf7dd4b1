"""Examples with several sequences of independent lengths (`sides=`)."""

import json
import pickle
from itertools import islice

import jax
import numpy as np
import pytest
from helpers import assert_equal, get_real_ids, get_signature

from jbatch import SequenceLoader, SequenceStore

RNG = np.random.default_rng(1)
SIDES = ["source", "target"]
LENGTHS = {"source": 40, "target": 30}
LAYOUTS = ["padded", "bucketed", "packed"]
MESH = jax.sharding.Mesh(jax.devices("cpu"), ("data",))


def make_pair(label):
    source = RNG.integers(1, 99, RNG.integers(33)).tolist()
    target = RNG.integers(1, 99, RNG.integers(25)).tolist()
    target_fields = {"ids": target, "labels": [-token for token in target]}
    return {"source": source, "target": target_fields, "label": label}


PAIRS = list(map(make_pair, range(120)))
COLUMNS = {key: [pair[key] for pair in PAIRS] for key in PAIRS[0]}
STORE = SequenceStore.from_sequences(PAIRS, sides=SIDES)


def extract_pairs(batches):
    """Returns the pairs in `batches`, sorted by label. Sides are matched by row and segment id."""
    pairs = []
    for batch in jax.device_get(list(batches)):
        source = batch["source"]
        target = batch["target"]
        assert_equal((source.ids, source.globals), (target.ids, target.globals))
        for slot in map(tuple, np.argwhere(source.sequence_mask)):
            if hasattr(source, "segment_ids"):
                row = slot[:-1]
                segment_id = slot[-1] + 1
                source_mask = source.segment_ids[row] == segment_id
                target_mask = target.segment_ids[row] == segment_id
            else:
                row = slot
                source_mask = source.mask[row]
                target_mask = target.mask[row]
            assert target.positions[row][target_mask].tolist() == list(range(target_mask.sum()))
            target_fields = {
                field: values[row][target_mask].tolist() for field, values in target.tokens.items()
            }
            pairs.append(
                {
                    "source": source.tokens[row][source_mask].tolist(),
                    "target": target_fields,
                    "label": source.globals["label"][slot],
                }
            )
    return sorted(pairs, key=lambda pair: pair["label"])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"sharding": MESH, "stack": 2}])
def test_pairs_round_trip_and_predict_preserves_order(layout, options):
    loader = SequenceLoader(PAIRS, LENGTHS, batch_size=3, layout=layout, shuffle=True, **options)
    assert extract_pairs(loader) == PAIRS
    expected_shape_count = 4 if layout == "bucketed" else 1
    assert len(set(map(get_signature, loader))) == len(loader.lengths) == expected_shape_count
    outputs = loader.predict(
        lambda batch: (batch["source"].tokens, batch["target"].tokens["ids"], batch["target"].ids),
        per=("token.source", "token.target", "sequence"),
    )
    targets = [target["ids"] for target in COLUMNS["target"]]
    assert_equal(outputs, (np.hstack(COLUMNS["source"]), np.hstack(targets), np.arange(120)))


def generate_equivalent_sources(directory):
    target_columns = {
        field: [target[field] for target in COLUMNS["target"]] for field in ("ids", "labels")
    }
    yield COLUMNS
    yield iter(PAIRS)
    yield COLUMNS | {"target": target_columns}
    yield COLUMNS | {side: SequenceStore.from_sequences(COLUMNS[side]) for side in SIDES}
    yield SequenceStore.from_sequences(list(STORE))
    yield SequenceStore.concat([STORE[:50], STORE[50:]])
    yield STORE.map(lambda pair: pair)
    yield SequenceStore.from_arrays(
        lengths={side: STORE.sizes[f"n_token.{side}"] for side in SIDES},
        tokens={
            "source": STORE.field("source"),
            "target": {field: STORE.field(field) for field in target_columns},
        },
        globals={"label": range(120)},
    )
    STORE.save(directory / "saved")
    yield pickle.loads(pickle.dumps(SequenceStore.open(directory / "saved")))
    yield SequenceStore.write(directory / "written", iter(PAIRS), sides=SIDES)


def test_loader_reads_pairs_in_every_input_format(tmp_path):
    for source in generate_equivalent_sources(tmp_path):
        loader = SequenceLoader(source, LENGTHS, batch_size=4, layout="packed")
        assert extract_pairs(loader) == PAIRS
    assert SequenceLoader(STORE, batch_size=1).lengths == ({"source": 32, "target": 24},)
    assert SequenceLoader(STORE, 50, batch_size=1).lengths == ({"source": 50, "target": 50},)
    for layout in LAYOUTS:
        for empty_source in ([], STORE[:0], SequenceStore.from_sequences([])):
            assert list(SequenceLoader(empty_source, LENGTHS, batch_size=2, layout=layout)) == []


def test_loader_reads_pairs_from_hugging_face_dataset():
    import datasets

    dataset = datasets.Dataset.from_list([pair | {"text": "hello"} for pair in PAIRS])
    assert extract_pairs(SequenceLoader(dataset, LENGTHS, batch_size=4, layout="packed")) == PAIRS
    columns = {"target": datasets.Dataset.from_list(COLUMNS["target"]), "source": COLUMNS["source"]}
    assert_equal(SequenceStore.from_sequences(columns, sides=SIDES).sizes, STORE.sizes)
    with pytest.raises(TypeError, match="Choose one of its splits"):
        SequenceLoader(datasets.DatasetDict(a=dataset, b=dataset), batch_size=2)
    scored_dataset = datasets.Dataset.from_list([{"a": [1], "b": [2, 3], "scores": [4, 5]}] * 3)
    store = SequenceStore.from_sequences(scored_dataset, sides=["a", "b"])
    assert store.field("scores").shape == (3, 2)


def test_per_example_values_keep_shape_and_side():
    columns = {
        "chosen": SequenceStore.from_sequences([[1, 2]], globals={"score": [0.5]}),
        "rejected": [{"ids": [3], "score": 0.25}],
        "pair": [[7, 8]],
        "name": ["a"],
    }
    store = SequenceStore.from_sequences(columns, sides=["rejected", "chosen"])
    assert store.sides == ("chosen", "rejected")
    assert store.strings(0) == {"globals.name": "a"}
    (batch,) = SequenceLoader(store, batch_size=1)
    assert jax.tree.map(np.ndarray.tolist, batch["chosen"].globals) == {
        "chosen": {"score": [0.5]},
        "rejected": {"score": [0.25]},
        "pair": [[7, 8]],
    }


def test_sides_of_equal_length_stay_independent():
    pairs = [{"a": [1, 2, 3], "b": [4, 5, 6]}]
    for source in (pairs, SequenceStore.from_sequences(pairs)):
        loader = SequenceLoader(source, {"a": 2, "b": 4}, batch_size=1, overlong="truncate")
        (batch,) = loader
        assert batch["a"].tokens.tolist() == [[1, 2]]
        assert batch["b"].tokens.tolist() == [[0, 4, 5, 6]]
        assert loader.cut_tokens == 1


def test_store_with_sides_supports_editing():
    edited = STORE.with_fields({"tokens.target.twice": 2 * STORE.field("ids"), "labels": None})
    expected_tokens = [2 * token for token in PAIRS[5]["target"]["ids"]]
    assert edited[5].tokens["target"]["twice"].tolist() == expected_tokens
    for target_store in (
        STORE.map(lambda pair: pair.tokens["target"]),
        SequenceStore.from_sequences(STORE, exclude_keys=["source"]),
    ):
        assert_equal(target_store.sizes, {"n_token": STORE.sizes["n_token.target"]})
    prompt_store = STORE.map(lambda pair: pair.tokens | {"prompt": [1, 2, 3]})
    assert_equal(prompt_store.sizes, STORE.sizes | {"n_token.prompt": np.full(120, 3)})


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_unqualified_fill_key_applies_to_every_side(layout):
    fields = {"ids": [1, 2], "labels": [3, 4]}
    (batch,) = SequenceLoader(
        [{"a": fields, "b": fields}],
        {"a": 3, "b": 3},
        batch_size=1,
        layout=layout,
        padding="post",
        fill={"b.ids": 8, "ids": 9, "labels": -100},
    )
    for side, pad_id in (("a", 9), ("b", 8)):
        expected = {"ids": np.array([[2, pad_id, pad_id]]), "labels": np.array([[4, -100, -100]])}
        assert_equal(batch[side].targets, expected)


def test_optional_field_presence_is_per_side():
    pairs = [
        {"a": {"x": [1], "w": [1.0]}, "b": {"x": [1, 2], "w": weights}}
        for weights in (None, [1.0, 2.0])
    ]
    store = SequenceStore.from_sequences(pairs, sides=["a", "b"], optional=["w"])
    (batch,) = SequenceLoader(store, {"a": 2, "b": 4}, batch_size=1, layout="packed")
    assert batch["a"].present("w").tolist() == [[True, True]]
    assert batch["b"].present("w").tolist() == [[False, False, True, True]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weighted_pairs_resume_on_different_device_count(layout):
    options = {"layout": layout, "shuffle": True, "weights": np.arange(120) % 3}
    loader = SequenceLoader(STORE, LENGTHS, tokens_per_batch=280, **options)
    consumed_pairs = extract_pairs(islice(loader, 3))
    resumed_loader = SequenceLoader(STORE, LENGTHS, tokens_per_batch=140, sharding=MESH, **options)
    resumed_loader.set_state(json.loads(json.dumps(loader.get_state())))
    labels = [pair["label"] for pair in consumed_pairs + extract_pairs(resumed_loader)]
    assert_equal(np.bincount(labels), np.arange(120) % 3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("workers", [0, 1])
def test_transform_receives_both_sides(layout, workers):
    def truncate_source(pair, rng):
        target = pair.tokens["target"]
        source = pair.tokens["source"][: len(target["ids"])]
        return pair._replace(tokens={"source": source, "target": target})

    loader = SequenceLoader(
        STORE, LENGTHS, batch_size=8, layout=layout, transform=truncate_source, workers=workers
    )
    expected = [pair | {"source": pair["source"][: len(pair["target"]["ids"])]} for pair in PAIRS]
    assert extract_pairs(loader) == expected
    tokens = loader.predict(lambda batch: batch["source"].tokens, per="token.source")
    assert_equal(tokens, np.hstack([pair["source"] for pair in expected]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pair_is_skipped_if_either_side_is_overlong(layout):
    loader = SequenceLoader(
        STORE, {"source": 25, "target": 16}, batch_size=4, layout=layout, overlong="skip"
    )
    fits = [len(pair["source"]) <= 25 and len(pair["target"]["ids"]) <= 16 for pair in PAIRS]
    assert extract_pairs(loader) == [pair for pair in PAIRS if fits[pair["label"]]]
    assert loader.skipped.tolist() == [index for index in range(120) if not fits[index]]


@pytest.mark.parametrize("lengths", [{"source": 40, "target": 32}, {"source": 400, "target": 300}])
def test_packed_pairs_need_no_more_rows_than_grain(lengths):
    import grain

    pair_lengths = np.random.default_rng(0).geometric(0.1, (2000, 2)).clip(1, 32)
    pairs = [
        {"source": np.ones(source_length, np.int32), "target": np.ones(target_length, np.int32)}
        for source_length, target_length in pair_lengths
    ]
    loader = SequenceLoader(pairs, lengths, batch_size=1, layout="packed", shuffle=True)
    grain_dataset = grain.MapDataset.source(pairs).to_iter_dataset(grain.ReadOptions(0, 0))
    grain_rows = grain.experimental.FirstFitPackIterDataset(
        grain_dataset, length_struct=lengths, num_packing_bins=128
    )
    assert len(loader) <= len(list(grain_rows))
    assert np.mean([batch["target"].mask for batch in loader]) >= 0.95
    epochs = [[batch["source"] for batch in loader] for _ in range(2)]
    assert all(sorted(get_real_ids(epoch)) == list(range(2000)) for epoch in epochs)
    first_bins = {frozenset(get_real_ids([batch])) for batch in epochs[0]}
    second_bins = {frozenset(get_real_ids([batch])) for batch in epochs[1]}
    assert len(first_bins & second_bins) < len(first_bins) / 2


def test_packed_triples_appear_once_and_respect_max_segments():
    lengths = dict(zip("abc", np.random.default_rng(0).integers(0, 9, (3, 20_000)), strict=True))
    tokens = {side: np.ones(lengths[side].sum(), np.int32) for side in lengths}
    store = SequenceStore.from_arrays(lengths=lengths, tokens=tokens)
    loader = SequenceLoader(
        store, 16, batch_size=512, layout="packed", max_segments=4, shuffle=True
    )
    assert sorted(get_real_ids(batch["c"] for batch in loader)) == list(range(20_000))
    assert max(batch["b"].segment_ids.max() for batch in loader) == 4


@pytest.mark.parametrize(
    ("source", "length", "options", "message"),
    [
        (PAIRS, {"source": 40, "targt": 30}, {}, "No example has the side 'targt'"),
        (PAIRS, {"source": 40}, {}, "If 'target' is a sequence, name it as a side"),
        (STORE, {"source": 40}, {}, r"The sides are \['source'\], but"),
        (PAIRS, {"source": 40, "target": 3}, {}, r"Sequence \d+ has \d+ tokens in target"),
        (PAIRS, LENGTHS, {"overlong": "split"}, "belong together"),
        (PAIRS, {"source": 40, "target": 0}, {}, "length of target must be at least 1"),
        (PAIRS, LENGTHS, {"fill": {"nothing": 1}}, "unknown field 'nothing'"),
        ([([1], [2])], LENGTHS, {}, "Sequence 0 is a tuple, but must be a dict"),
        ([{"source": [1], "target": "hi"}], LENGTHS, {}, "turn text into ids"),
        ([{"source": [1], "target": 2}], LENGTHS, {}, "2 in tokens.target, not a sequence"),
        ([{"source": [1], "target": [2]}, {"source": [1]}], LENGTHS, {}, "Sequence 1 has None"),
        ({"source": [[1]], "target": []}, LENGTHS, {}, "column of one length"),
        (PAIRS, LENGTHS, {"layout": "bucketed", "buckets": [{"source": 8}]}, "for each side"),
        (PAIRS, None, {"layout": "bucketed", "buckets": [LENGTHS, 35]}, "on every side"),
    ],
)
def test_invalid_pairs_raise(source, length, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SequenceLoader(source, length, batch_size=2, **options)
