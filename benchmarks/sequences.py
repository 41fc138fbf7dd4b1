"""Times sequence packing, padding, node sequences and BPTT against their baselines."""

import argparse
import os
from functools import partial
from itertools import pairwise
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

import grain
import jax
import keras
import lightbinpack
import numpy as np
import optax
from common import (
    exhaust_iterable,
    iterate_shuffled,
    measure_min_seconds,
    print_versions,
    report_target,
)
from flax import nnx

import jbatch
from jbatch import models, programl
from jbatch.cli.npz import read_npz

BATCH_SIZE = 32
ROW_LENGTH = 512


def benchmark_histogram_packing(path):
    histogram = np.loadtxt(path, int, delimiter=",", skiprows=1)
    lengths = np.random.default_rng(0).permutation(histogram[:, 0].repeat(histogram[:, 1]))
    capacity = int(histogram[-1, 0])
    length_list = lengths.tolist()
    row_counts = {}
    baseline_seconds, jbatch_seconds = measure_min_seconds(
        lambda: row_counts.update(baseline=len(lightbinpack.obfd(length_list, capacity))),
        lambda: row_counts.update(jbatch=len(jbatch.pack(lengths, capacity))),
        rounds=2,
    )
    name = Path(path).stem
    report_target(
        f"{name}: rows, against best-fit-decreasing",
        row_counts["jbatch"],
        maximum=row_counts["baseline"],
    )
    report_target(
        f"{name}: speedup over lightbinpack.obfd ({baseline_seconds:.3g} s)",
        baseline_seconds / jbatch_seconds,
        minimum=2 if len(lengths) > 10**6 else 1,
    )


def iterate_shuffled_batches(examples):
    examples = list(iterate_shuffled(examples))
    return (examples[start : start + BATCH_SIZE] for start in range(0, len(examples), BATCH_SIZE))


def benchmark_packing(name, examples, length_struct, loader_length):
    """Packs dicts of arrays, to `length_struct` in Grain and to `loader_length` in jbatch."""
    loader = jbatch.SequenceLoader(
        examples, loader_length, batch_size=BATCH_SIZE, layout="packed", shuffle=True
    )
    source = grain.MapDataset.source(examples).shuffle(0).to_iter_dataset(grain.ReadOptions(0, 0))
    grain_datasets = [
        grain.experimental.FirstFitPackIterDataset(
            source, length_struct=length_struct, num_packing_bins=bin_count
        )
        for bin_count in (32, 128, 1024)
    ]
    jbatch_seconds, *grain_seconds = measure_min_seconds(
        partial(exhaust_iterable, loader),
        *(partial(exhaust_iterable, dataset.batch(BATCH_SIZE)) for dataset in grain_datasets),
        rounds=2,
    )
    speedup = min(grain_seconds) / jbatch_seconds
    report_target(f"packed {name}, speedup over Grain's fastest first-fit", speedup, minimum=20)
    row_count = sum(int((ids >= 0).any(axis=1).sum()) for ids in map(get_example_ids, loader))
    grain_row_count = min(len(list(dataset)) for dataset in grain_datasets)
    report_target(
        f"packed {name}: rows, against Grain's minimum", row_count, maximum=grain_row_count
    )
    fills = [
        sum(len(example[key]) for example in examples) / row_count / length
        for key, length in length_struct.items()
    ]
    report_target(f"packed {name}: fill of the limiting field", max(fills), minimum=0.95)


def get_example_ids(batch):
    return batch["source"].ids if isinstance(batch, dict) else batch.ids


def make_text_pairs(texts, max_lengths):
    """Returns examples with each text as the source and the next text as the target."""
    return [
        {"source": source[: max_lengths["source"]], "target": target[: max_lengths["target"]]}
        for source, target in pairwise(texts)
    ]


def benchmark_padding(texts):
    loader = jbatch.SequenceLoader(
        texts, 128, batch_size=BATCH_SIZE, overlong="truncate", shuffle=True
    )
    pad_with_keras = partial(keras.utils.pad_sequences, truncating="post")

    def make_epoch_function(pad_function, sequences, length):
        batches = list(iterate_shuffled_batches(sequences))
        return lambda: exhaust_iterable(pad_function(batch, length) for batch in batches)

    keras_seconds, jbatch_seconds = measure_min_seconds(
        make_epoch_function(pad_with_keras, texts, 128), lambda: exhaust_iterable(loader)
    )
    speedup = keras_seconds / jbatch_seconds
    report_target("padded batches from a store, speedup over Keras on arrays", speedup, minimum=2)
    short_texts = [text[: 1 + index % 16] for index, text in enumerate(texts)]
    for prefix, arrays, length in (("", texts, 128), ("short ", short_texts, 16)):
        inputs = {"arrays": arrays, "lists": [text.tolist() for text in arrays]}
        for input_type, sequences in inputs.items():
            keras_seconds, jbatch_seconds = measure_min_seconds(
                make_epoch_function(pad_with_keras, sequences, length),
                make_epoch_function(jbatch.pad_sequences, sequences, length),
            )
            label = f"pad_sequences on {prefix}{input_type}, speedup over Keras"
            report_target(label, keras_seconds / jbatch_seconds, minimum=2)


def benchmark_bptt(tokens, length=35):
    def run_numpy_epoch():
        for slices in jbatch.bptt_slices(len(tokens), length, BATCH_SIZE):
            inputs, targets = np.zeros((2, BATCH_SIZE, length), tokens.dtype)
            mask = np.zeros((BATCH_SIZE, length), bool)
            for row, window in enumerate(slices):
                token_count = window.stop - window.start
                inputs[row, :token_count] = tokens[window]
                mask[row, :token_count] = True
                targets[row, :token_count] = tokens[window.start + 1 : window.stop + 1]

    loader = jbatch.BPTTLoader(tokens, length, batch_size=BATCH_SIZE)
    numpy_seconds, jbatch_seconds = measure_min_seconds(
        run_numpy_epoch, lambda: exhaust_iterable(loader)
    )
    report_target(
        "BPTT batches, speedup over a loop over rows", numpy_seconds / jbatch_seconds, minimum=10
    )


def benchmark_node_sequences(examples, length=4096, max_nodes=512):
    def run_numpy_epoch():
        for batch_examples in iterate_shuffled_batches(examples):
            rows = []
            node_offset = 0
            for example in batch_examples:
                token_counts = example["token_counts"][:max_nodes]
                node_indices = np.arange(len(example["labels"]))
                selectors = np.eye(2, dtype=np.int32)[example["selectors"][:max_nodes]]
                segment_ids = node_indices[:max_nodes].repeat(token_counts)
                batch_indices = node_indices + node_offset
                rows.append(
                    (example["tokens"], segment_ids, selectors, example["labels"], batch_indices)
                )
                node_offset += len(node_indices)
            columns = zip(*rows, strict=True)
            padded_lengths = (length, length, max_nodes, max_nodes, max_nodes)
            for column, padded_length in zip(columns, padded_lengths, strict=True):
                keras.utils.pad_sequences(column, padded_length, truncating="post")

    loader = jbatch.NodeSequenceLoader(
        examples, length, max_nodes, batch_size=BATCH_SIZE, shuffle=True
    )
    numpy_seconds, jbatch_seconds = measure_min_seconds(
        run_numpy_epoch, lambda: exhaust_iterable(loader)
    )
    report_target(
        "node sequences, speedup over a loop over graphs",
        numpy_seconds / jbatch_seconds,
        minimum=10,
    )


def make_programl_records(store, examples):
    records = []
    for graph_id, (graph, example) in enumerate(zip(store, examples, strict=True)):
        flow_masks = [graph.edges["flow"] == flow for flow in range(3)]
        endpoints = np.stack([graph.senders, graph.receivers], axis=1)
        node_x = np.stack([graph.nodes["text_id"], example["selectors"]], axis=1)
        labels = {
            "node_y": np.eye(3, dtype="f4")[graph.nodes["type"]],
            "graph_y": np.eye(104, dtype="f4")[graph.globals["label"][0]],
        }
        adjacencies = [endpoints[mask] for mask in flow_masks]
        edge_positions = [graph.edges["position"][mask] for mask in flow_masks]
        graph_tuple = programl.GraphTuple(adjacencies, edge_positions, node_x, **labels)
        records.append(programl.GraphRecord(graph_id, graph_tuple))
    return records


def check_programl_builders(store, examples):
    """Trains each ProGraML model for one epoch, and counts graphs not seen exactly once."""
    records = make_programl_records(store, examples)
    vocabulary_size = max(int(example["tokens"].max()) for example in examples) + 1
    node_vocabulary_size = max(int(record.tuple.node_x.max()) for record in records) + 1
    rngs = nnx.Rngs(0)
    lstm_options = {"batch_size": BATCH_SIZE, "padded_sequence_length": 512}

    def encode_record(record):
        example = examples[record.id]
        return example["tokens"], np.arange(record.node_count), example["token_counts"]

    # Each value is (builder, model, get_inputs, apply_model).
    cases = {
        "GGNN": (
            programl.GGNNBuilder(
                jbatch.Budget.fit(store.sizes, batch_size=BATCH_SIZE, packing="in_order")
            ),
            models.GGNN(node_vocabulary_size, 3, 104, rngs=rngs),
            lambda data: data.disjoint_graph,
            lambda model, batch: (
                model(batch, batch.graph.nodes["x"][:, 0], batch.graph.edges["flow"]),
                batch.graph.globals["y"],
                batch.graph_mask,
            ),
        ),
        "graph LSTM": (
            programl.GraphLSTMBuilder(
                lambda record: encode_record(record)[0], vocabulary_size, **lstm_options
            ),
            models.GraphLSTM(vocabulary_size, 104, rngs=rngs),
            lambda data: data,
            lambda model, batch: (
                model(batch.encoded_sequences, batch.mask),
                batch.graph_y,
                batch.graph_mask,
            ),
        ),
        "node LSTM": (
            programl.NodeLSTMBuilder(encode_record, vocabulary_size, max_nodes=128, **lstm_options),
            models.NodeLSTM(vocabulary_size, 3, rngs=rngs),
            lambda data: data.sequences,
            lambda model, batch: (model(batch), batch.node_y, batch.node_mask),
        ),
    }
    for name, (builder, model, get_inputs, apply_model) in cases.items():

        def compute_loss(model, batch, apply_model=apply_model):
            logits, labels, mask = apply_model(model, batch)
            return jbatch.nn.masked_mean(optax.softmax_cross_entropy(logits, labels), mask)

        train_step = models.TrainStep(model, compute_loss, optax.adam(1e-3))
        seen_ids = []
        for batch in builder.epoch("train", records).batches:
            jax.block_until_ready(train_step(get_inputs(batch.data)))
            seen_ids += batch.graph_ids
        mismatch_count = int((np.bincount(seen_ids, minlength=len(store)) != 1).sum())
        report_target(f"{name}: graphs not seen exactly once", mismatch_count, maximum=0)
        report_target(f"{name}: traces", train_step.traces, maximum=1)


def make_node_examples(store, tokens):
    graphs = list(store)
    texts = np.split(tokens, np.cumsum([graph.nodes["n_token"].sum() for graph in graphs])[:-1])
    return [
        {
            "tokens": text,
            "token_counts": graph.nodes["n_token"],
            "labels": np.eye(2, dtype=np.int32)[graph.nodes["type"] % 2],
            "selectors": graph.nodes["type"] % 2,
        }
        for graph, text in zip(graphs, texts, strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help=".npz with lengths and tokens (default: built-in)")
    parser.add_argument(
        "--programl", help=".npz of ProGraML graphs with tokens (default: built-in)"
    )
    parser.add_argument("--histograms", nargs="*", default=[], help="CSV files of length,count")
    parser.add_argument(
        "--pair-lengths", nargs=2, type=int, default=[512, 384], help="source and target lengths"
    )
    args = parser.parse_args()
    print_versions("grain", "keras", "lightbinpack")
    if not (args.text and args.programl):
        texts = [np.array(example.tokens) for example in jbatch.datasets.program_tokens().all]
        store = jbatch.datasets.program_graphs().all
        tokens = np.concatenate(texts)
    if args.text:
        with np.load(args.text) as archive:
            texts = np.split(archive["tokens"], archive["lengths"].cumsum()[:-1])
    if args.programl:
        store = read_npz(args.programl)
        tokens = np.load(args.programl)["tokens"]
    text_examples = [{"tokens": text[:ROW_LENGTH]} for text in texts]
    benchmark_packing("texts", text_examples, {"tokens": ROW_LENGTH}, ROW_LENGTH)
    pair_lengths = dict(zip(("source", "target"), args.pair_lengths, strict=True))
    benchmark_packing("pairs", make_text_pairs(texts, pair_lengths), pair_lengths, pair_lengths)
    benchmark_padding(texts)
    benchmark_bptt(np.concatenate(texts))
    node_examples = make_node_examples(store, tokens)
    if args.programl:
        benchmark_node_sequences(node_examples)
        check_programl_builders(store, node_examples)
    else:
        benchmark_node_sequences(node_examples, length=128, max_nodes=96)
    for path in args.histograms:
        benchmark_histogram_packing(path)


if __name__ == "__main__":
    main()
