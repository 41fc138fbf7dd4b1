"""Streams of the `IterableDataset` of Hugging Face and of PyTorch."""

import datasets
import pytest
import torch
from helpers import assert_equal, get_real_ids
from saved_streams import TEXTS
from stream_worker import assert_resumes_at_every_step, record_steps

from jbatch import GraphLoader, SequenceLoader, SequenceStore, SequenceStream

DATASET = datasets.Dataset.from_dict({"ids": TEXTS})


def make_stream(source, **options):
    return SequenceStream(source, 24, batch_size=5, layout="packed", lookahead=9, **options)


@pytest.mark.parametrize(
    "transform",
    [
        lambda dataset: dataset,
        lambda dataset: dataset.map(lambda batch: batch, batched=True, batch_size=7),
        lambda dataset: dataset.shuffle(seed=0, buffer_size=8),
    ],
    ids=["plain", "batched map", "shuffle buffer"],
)
def test_iterable_dataset_resumes_at_every_step(transform):
    assert_resumes_at_every_step(
        lambda: make_stream(transform(DATASET.to_iterable_dataset(3)), prefetch=1)
    )


def test_iterable_dataset_resumes_by_its_own_state_and_then_restarts():
    read_rows = []
    dataset = DATASET.to_iterable_dataset(3).map(lambda row: read_rows.append(row) or row)
    stream = make_stream(dataset)
    expected, states = record_steps(stream)
    read_rows.clear()
    stream.set_state(states[-2])
    assert_equal(list(stream), expected[-1:])
    assert len(read_rows) < len(TEXTS)
    assert_equal(list(stream), expected)


def test_iterable_dataset_of_other_epoch_raises():
    dataset = DATASET.to_iterable_dataset(3).shuffle(seed=0, buffer_size=8)
    stream = make_stream(dataset)
    stream.set_state(record_steps(stream)[1][-2])
    dataset.set_epoch(1)
    with pytest.raises(ValueError, match="same data, seed and epoch"):
        list(stream)
    dataset.set_epoch(0)
    assert len(list(stream)) == 1


def test_loaders_refer_iterable_dataset_to_stream_without_reading_it():
    read_rows = []
    dataset = DATASET.to_iterable_dataset().map(lambda row: read_rows.append(row) or row)
    with pytest.raises(TypeError, match=r"SequenceStream.*SequenceStore\.from_sequences"):
        SequenceLoader(dataset, 24, batch_size=2)
    with pytest.raises(TypeError, match="GraphStream"):
        GraphLoader(dataset, batch_size=2)
    assert not read_rows
    assert len(SequenceStore.from_sequences(dataset)) == len(get_real_ids(make_stream(dataset)))


def test_loader_refers_torch_iterable_dataset_to_stream():
    class TextDataset(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(torch.tensor, TEXTS)

    with pytest.raises(TypeError, match="SequenceStream"):
        SequenceLoader(TextDataset(), 24, batch_size=2)
    assert_equal(list(make_stream(TextDataset())), list(make_stream(TEXTS)))
