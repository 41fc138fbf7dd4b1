"""Times `SequenceStream` against Grain's packers, and checks that its memory stays flat.

Both libraries read the same shuffled texts from one list-backed Grain dataset, into 32 rows of 512
tokens. Grain's first-fit is the fastest of 8 to 1,024 bins. Fill counts rows that are not empty.
"""

import argparse
import itertools
import resource
from functools import partial

import grain
import numpy as np
from common import exhaust_iterable, measure_min_seconds, print_versions, report_target

import jbatch

BATCH_SIZE = 32
ROW_LENGTH = 512


def make_source(texts, count):
    """Returns a Grain dataset of `count` shuffled texts, which both libraries read."""
    dataset = grain.MapDataset.source([{"tokens": text} for text in texts])
    examples = list(dataset.shuffle(0).repeat()[:count].to_iter_dataset(grain.ReadOptions(0, 0)))
    return ListDataset(examples)


class ListDataset(grain.IterDataset):
    """A source with almost no cost per example, so that the packers' own time is measured."""

    def __init__(self, examples):
        super().__init__()
        self.examples = examples

    def __iter__(self):
        return ListIterator(self.examples)


class ListIterator(grain.DatasetIterator):
    def __init__(self, examples):
        super().__init__()
        self.examples = examples
        self.index = 0

    def __next__(self):
        if self.index >= len(self.examples):
            raise StopIteration
        self.index += 1
        return self.examples[self.index - 1]

    def get_state(self):
        return {"index": self.index}

    def set_state(self, state):
        self.index = state["index"]


def make_stream(source, layout):
    return jbatch.SequenceStream(source, ROW_LENGTH, batch_size=BATCH_SIZE, layout=layout)


def measure_speedup(stream, grain_datasets):
    jbatch_seconds, *grain_seconds = measure_min_seconds(
        partial(exhaust_iterable, stream),
        *(partial(exhaust_iterable, dataset.batch(BATCH_SIZE)) for dataset in grain_datasets),
        rounds=2,
    )
    return min(grain_seconds) / jbatch_seconds


def benchmark_packing(texts, count):
    source = make_source([text[:ROW_LENGTH] for text in texts], count)
    stream = make_stream(source, "packed")
    row_loads = np.concatenate([batch.mask.sum(axis=1) for batch in stream])
    fill = row_loads[row_loads > 0].mean() / ROW_LENGTH
    report_target("packed stream: fill of the rows that are not empty", fill, minimum=0.995)
    grain_datasets = [
        grain.experimental.FirstFitPackIterDataset(
            source, length_struct={"tokens": ROW_LENGTH}, num_packing_bins=bin_count
        )
        for bin_count in (8, 32, 128, 1024)
    ]
    speedup = measure_speedup(stream, grain_datasets)
    report_target("packed stream, speedup over Grain's fastest first-fit", speedup, minimum=5)


def benchmark_concatenation(texts, count):
    source = make_source(texts, count)
    stream = make_stream(source, "concatenated")
    dataset = grain.experimental.ConcatThenSplitIterDataset(
        source, length_struct={"tokens": ROW_LENGTH}
    )
    expected = np.stack([row["tokens"] for row in dataset])
    actual = np.concatenate([batch.tokens["tokens"] for batch in stream])[: len(expected)]
    mismatch_count = int((actual != expected).sum())
    report_target("concatenated stream: tokens that differ from Grain's", mismatch_count, maximum=0)
    speedup = measure_speedup(stream, [dataset])
    report_target("concatenated stream, speedup over concat-then-split", speedup, minimum=10)


def benchmark_memory(texts, count):
    """Compares the peak resident size after a tenth of `count` sequences and after all."""
    peak_sizes = []

    def generate_texts():
        examples = itertools.cycle([text[:ROW_LENGTH] for text in texts])
        for _ in range(10):
            yield from itertools.islice(examples, count // 10)
            peak_sizes.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

    exhaust_iterable(make_stream(generate_texts(), "packed"))
    label = f"peak memory after {count:,} sequences, over that after a tenth"
    report_target(label, peak_sizes[-1] / peak_sizes[0], maximum=1.05)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help=".npz with lengths and tokens (default: built-in)")
    parser.add_argument("--sequences", type=int, default=50_000, help="the number to time")
    parser.add_argument("--memory-sequences", type=int, default=10**7, help="the number to stream")
    args = parser.parse_args()
    print_versions("grain")
    if args.text:
        with np.load(args.text) as archive:
            texts = np.split(archive["tokens"], archive["lengths"].cumsum()[:-1])
    else:
        texts = [np.array(example.tokens) for example in jbatch.datasets.program_tokens().all]
    # It runs first, since the peak of a process never falls.
    benchmark_memory(texts, args.memory_sequences)
    benchmark_packing(texts, args.sequences)
    benchmark_concatenation(texts, args.sequences)


if __name__ == "__main__":
    main()
