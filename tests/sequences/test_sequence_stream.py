"""`SequenceStream` against `SequenceLoader`, Grain and its input."""

import itertools

import grain
import jax
import numpy as np
import pytest
from helpers import assert_equal, get_real_ids, get_signature

from jbatch import GraphLoader, SequenceLoader, SequenceStore, SequenceStream

RNG = np.random.default_rng(0)
TEXTS = [RNG.integers(1, 99, count, np.int32) for count in RNG.integers(0, 25, 90)]
PAIRS = [
    {"source": source, "target": target, "score": float(index)}
    for index, (source, target) in enumerate(itertools.pairwise(TEXTS))
]
MESH = jax.sharding.Mesh(jax.devices("cpu"), ("data",))


def list_segments(batches):
    """Returns the sorted ids and tokens of all segments of packed batches."""
    segments = []
    for batch in batches:
        arrays = (batch.ids, batch.tokens, batch.segment_ids)
        rows = (np.reshape(array, (-1, array.shape[-1])) for array in arrays)
        for ids, tokens, segment_ids in zip(*rows, strict=True):
            segments += [
                (int(ids[slot]), tokens[segment_ids == slot + 1].tolist())
                for slot in np.flatnonzero(ids >= 0)
            ]
    return sorted(segments)


@pytest.mark.parametrize("lookahead", [1, 13, 1000])
@pytest.mark.parametrize(
    "options",
    [
        {"length": 24, "fill": {"tokens": 7}, "padding": "post"},
        {"length": 9, "overlong": "truncate", "truncating": "pre"},
        {"length": 9, "overlong": "split", "stack": 2},
        {"length": 24, "layout": "packed", "packing": "in_order", "max_segments": 3},
        {"length": 9, "layout": "concatenated", "max_segments": 9},
        {"length": 30, "layout": "concatenated", "max_segments": 2},
        {"length": 24, "sharding": MESH, "merge_device_axis": True, "prefetch": 1},
    ],
)
def test_ordered_stream_matches_loader(options, lookahead):
    stream = SequenceStream(iter(TEXTS), batch_size=3, lookahead=lookahead, **options)
    loader = SequenceLoader(TEXTS, batch_size=3, **options)
    assert_equal(list(stream), list(loader))
    assert stream.cut_tokens == loader.cut_tokens


@pytest.mark.parametrize("lookahead", [1, 13, 1000])
@pytest.mark.parametrize("overlong", ["split", "truncate", "skip"])
@pytest.mark.parametrize("options", [{}, {"sharding": MESH}, {"stack": 2, "prefetch": 1}])
def test_tight_packing_yields_each_piece_once(overlong, lookahead, options):
    stream = SequenceStream(
        iter(TEXTS),
        10,
        batch_size=2,
        layout="packed",
        overlong=overlong,
        lookahead=lookahead,
        **options,
    )
    batches = list(stream)
    skipped = [index for index, text in enumerate(TEXTS) if overlong == "skip" and len(text) > 10]
    expected = [
        (index, text[start : start + 10].tolist())
        for index, text in enumerate(TEXTS)
        for start in range(0, max(len(text), 1) if overlong == "split" else 1, 10)
        if index not in skipped
    ]
    assert list_segments(batches) == sorted(expected)
    assert stream.skipped == skipped
    assert len(set(map(get_signature, batches))) == 1


@pytest.mark.parametrize("lookahead", [1, 30])
def test_sides_share_rows_and_segments(lookahead):
    lengths = {"source": 40, "target": 30}
    stream = SequenceStream(
        iter(PAIRS), lengths, batch_size=2, layout="packed", lookahead=lookahead
    )
    batches = list(stream)
    for side in lengths:
        expected = [(index, pair[side].tolist()) for index, pair in enumerate(PAIRS)]
        assert list_segments(batch[side] for batch in batches) == expected
    for batch in batches:
        assert_equal(batch["source"].ids, batch["target"].ids)
        assert_equal(batch["source"].globals["score"], batch["source"].ids.clip(0))


def test_store_with_sides_streams_like_its_loader():
    store = SequenceStore.from_sequences(PAIRS, sides=["source", "target"])
    actual = list(SequenceStream(store, 24, batch_size=4, lookahead=10))
    assert_equal(actual, list(SequenceLoader(store, 24, batch_size=4)))


@pytest.mark.parametrize("lookahead", [1, 30])
def test_bucketed_stream_uses_shortest_bucket(lookahead):
    options = {"layout": "bucketed", "buckets": [8, 16, 24], "tokens_per_batch": 48}
    batches = list(SequenceStream(iter(TEXTS), lookahead=lookahead, **options))
    assert sorted(get_real_ids(batches)) == list(range(len(TEXTS)))
    for batch in batches:
        for row in np.flatnonzero(batch.sequence_mask):
            text = TEXTS[batch.ids[row]]
            assert batch.tokens[row][batch.mask[row]].tolist() == text.tolist()
            length = max(-(-len(text) // 8), 1) * 8
            assert batch.tokens.shape == (48 // length, length)


def test_concatenation_matches_grain():
    texts = [text for text in TEXTS if len(text)]
    dataset = grain.MapDataset.source([{"ids": text} for text in texts]).to_iter_dataset()
    rows = grain.experimental.ConcatThenSplitIterDataset(dataset, length_struct={"ids": 16})
    batches = SequenceStream(dataset, 16, batch_size=1, layout="concatenated", lookahead=7)
    for batch, row in zip(batches, rows, strict=True):
        assert_equal(batch.tokens["ids"][0], row["ids"])
        assert_equal(batch.segment_ids[0], row["ids_segment_ids"])


def test_endless_stream_fills_rows_within_lookahead():
    lengths = np.random.default_rng(0).geometric(1 / 30, 1000).clip(1, 128)
    counter = itertools.count()
    texts = (np.ones(lengths[position % 1000], np.int32) for position in counter)
    stream = SequenceStream(texts, 128, batch_size=8, layout="packed", lookahead=2048)
    batches = list(itertools.islice(stream, 200))
    assert np.mean([batch.mask.mean() for batch in batches]) > 0.995
    assert next(counter) <= len(get_real_ids(batches)) + 2048


@pytest.mark.parametrize("padding_side", ["pre", "post"])
@pytest.mark.parametrize("layout", ["padded", "concatenated"])
def test_tokenizer_padding_matches_loader(layout, padding_side):
    def pad_text(text):
        widths = (24 - len(text), 0) if padding_side == "pre" else (0, 24 - len(text))
        return {
            "input_ids": np.pad(text, widths, constant_values=99),
            "attention_mask": np.pad(np.ones_like(text), widths),
            "labels": np.pad(text, widths, constant_values=-100),
        }

    examples = [pad_text(text) for text in TEXTS if len(text)]
    options = {"batch_size": 3, "layout": layout}
    stream = SequenceStream(iter(examples), 30, lookahead=8, **options)
    for actual, expected in zip(stream, SequenceLoader(examples, 30, **options), strict=True):
        for name in ("tokens", "mask", "positions", "targets", "loss_mask"):
            assert_equal(getattr(actual, name), getattr(expected, name))


def test_source_may_reuse_its_buffer():
    def generate_texts():
        buffer = np.zeros(24, np.int32)
        for text in TEXTS:
            buffer[: len(text)] = text
            yield buffer[: len(text)]

    stream = SequenceStream(generate_texts(), 24, batch_size=2, layout="packed", lookahead=9)
    assert list_segments(stream) == [(index, text.tolist()) for index, text in enumerate(TEXTS)]


def test_template_declares_field_that_appears_late():
    examples = [{"ids": [1]}] * 5 + [{"ids": [2], "label": 3}]
    options = {"batch_size": 2, "lookahead": 2, "optional": ["label"]}
    with pytest.raises(ValueError, match=r"globals\.label.*template="):
        list(SequenceStream(iter(examples), 2, **options))
    batches = list(SequenceStream(iter(examples), 2, template=examples[-1], **options))
    assert get_real_ids(batches) == list(range(6))
    assert [batch.present("label").tolist() for batch in batches] == [[0, 0], [0, 0], [0, 1]]
    assert batches[-1].globals["label"].tolist() == [0, 3]


def test_late_ignore_index_raises_until_fill_names_it():
    examples = [{"ids": [1], "labels": [1]}] * 4 + [{"ids": [2], "labels": [-100]}]
    with pytest.raises(ValueError, match=r"fill=\{'tokens.labels': -100\}"):
        list(SequenceStream(examples, 2, batch_size=1, lookahead=2))
    stream = SequenceStream(examples, 2, batch_size=1, lookahead=2, fill={"tokens.labels": -100})
    assert next(iter(stream)).tokens["labels"].tolist() == [[-100, 1]]


def test_overlong_error_names_position_in_stream():
    with pytest.raises(ValueError, match="Sequence 90 has 25 tokens"):
        list(SequenceStream([*TEXTS, np.ones(25, np.int32)], 24, batch_size=2, lookahead=7))


def test_truncation_of_all_labels_raises():
    examples = [{"ids": [1, 2], "labels": [-100, 2]}] * 3
    with pytest.raises(ValueError, match="leaves only -100"):
        list(SequenceStream(examples, 1, batch_size=1, overlong="truncate"))


@pytest.mark.parametrize("layout", ["padded", "packed", "concatenated"])
def test_empty_stream_yields_nothing(layout):
    assert not list(SequenceStream(iter([]), 4, batch_size=1, layout=layout))


@pytest.mark.parametrize(
    ("options", "message", "remedy"),
    [
        ({}, "length=512", {"length": 512}),
        ({"layout": "bucketed"}, r"buckets=\[128", {"buckets": [128, 256, 512]}),
        (
            {"layout": "bucketed", "buckets": [24], "per_host": True},
            "different buckets",
            {"layout": "packed", "buckets": None, "length": 24},
        ),
    ],
)
def test_invalid_options_raise_with_working_remedy(options, message, remedy):
    with pytest.raises((TypeError, ValueError), match=message):
        SequenceStream(TEXTS, batch_size=1, **options)
    assert len(get_real_ids(SequenceStream(TEXTS, batch_size=1, **options | remedy))) == len(TEXTS)


@pytest.mark.parametrize(
    "make_source",
    [
        lambda: grain.MapDataset.source(TEXTS).repeat(),
        lambda: grain.MapDataset.source(TEXTS).repeat().to_iter_dataset(),
        lambda: iter(grain.MapDataset.source(TEXTS).repeat()),
        lambda: itertools.cycle(TEXTS),
    ],
)
def test_loaders_refer_endless_source_to_stream(make_source):
    with pytest.raises(TypeError, match=r"jbatch\.SequenceStream"):
        SequenceLoader(make_source(), 24, batch_size=2)
    with pytest.raises(TypeError, match=r"jbatch\.GraphStream"):
        GraphLoader(make_source(), batch_size=2)
    batch = next(iter(SequenceStream(make_source(), 24, batch_size=2, lookahead=8)))
    assert batch.ids.tolist() == [0, 1]


def test_loader_reads_finite_generator():
    loader = SequenceLoader((text for text in TEXTS), 24, batch_size=2)
    assert get_real_ids(loader) == list(range(len(TEXTS)))
