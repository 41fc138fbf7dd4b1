"""Times concatenated rows against Grain's concat-then-split, and compares their tokens.

One shuffled epoch is timed, with segment ids and positions. Grain reads a list of arrays without
threads, at the faster setting of `split_full_length_features`.
"""

import argparse
from functools import partial

import grain
import numpy as np
from common import exhaust_iterable, measure_min_seconds, print_versions, report_target

import jbatch

BATCH_SIZE = 8


def make_grain_batches(examples, row_length, shuffle, split_full_length=True):
    source = grain.MapDataset.source(examples)
    source = source.shuffle(0) if shuffle else source
    rows = grain.experimental.ConcatThenSplitIterDataset(
        source.to_iter_dataset(grain.ReadOptions(0, 0)),  # Threads only slow down a list.
        length_struct={"tokens": row_length},
        split_full_length_features=split_full_length,
    )
    return rows.batch(BATCH_SIZE)


def count_mismatches(loader, grain_batches):
    """Returns the number of entries that differ in the tokens, segment ids and positions."""
    actual = np.hstack(
        [[batch.tokens["tokens"], batch.segment_ids, batch.positions] for batch in loader]
    )
    keys = ("tokens", "tokens_segment_ids", "tokens_positions")
    expected = np.hstack([[batch[key] for key in keys] for batch in grain_batches])
    # Grain's last batch has fewer rows, where that of jbatch has rows of padding.
    return int((actual[:, actual[1].any(axis=1)] != expected).sum())


def benchmark_concatenation(examples, row_length):
    make_loader = partial(
        jbatch.SequenceLoader, examples, row_length, batch_size=BATCH_SIZE, layout="concatenated"
    )
    label = f"rows of {row_length}"
    mismatch_count = count_mismatches(
        make_loader(), make_grain_batches(examples, row_length, False)
    )
    report_target(f"{label}: entries that differ from Grain's", mismatch_count, maximum=0)
    loader = make_loader(shuffle=True)
    epoch_seconds, first_epoch_seconds, *grain_seconds = measure_min_seconds(
        partial(exhaust_iterable, loader),
        lambda: exhaust_iterable(make_loader(shuffle=True)),
        *(
            partial(exhaust_iterable, make_grain_batches(examples, row_length, True, split))
            for split in (True, False)
        ),
        rounds=3,
    )
    speedup = min(grain_seconds) / epoch_seconds
    report_target(f"{label}: speedup over Grain's concat-then-split", speedup, minimum=10)
    speedup = min(grain_seconds) / first_epoch_seconds
    report_target(f"{label}: the same, with the loader's construction", speedup, minimum=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help=".npz with lengths and tokens (default: built-in)")
    parser.add_argument("--lengths", nargs="+", type=int, default=[512, 2048], help="row lengths")
    parser.add_argument("--max-texts", type=int, help="use only the first texts")
    args = parser.parse_args()
    print_versions("grain")
    if args.text:
        with np.load(args.text) as archive:
            texts = np.split(archive["tokens"], archive["lengths"].cumsum()[:-1])
    else:
        texts = [np.array(example.tokens) for example in jbatch.datasets.program_tokens().all]
    examples = [{"tokens": text} for text in texts[: args.max_texts] if len(text)]
    for row_length in args.lengths:
        benchmark_concatenation(examples, row_length)


if __name__ == "__main__":
    main()
