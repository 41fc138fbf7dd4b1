"""The built-in datasets, the reference models and the command-line demo."""

import re
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

import jbatch
from jbatch import datasets, models, nn

VOCABULARY_SIZE = datasets.VOCABULARY_SIZE


def get_source_files(store):
    return {store.strings(index)["globals.name"].partition(":")[0] for index in range(len(store))}


def test_builtin_dataset_is_heavy_tailed_and_split_by_file():
    train_store, test_store, full_store = datasets.program_graphs()
    node_counts = full_store.sizes["n_node"]
    assert len(full_store) > 10_000
    assert node_counts.max() > 20 * node_counts.mean()
    test_files = get_source_files(test_store)
    assert test_files
    assert not get_source_files(train_store) & test_files
    # No node type leaks the label: every frequent type occurs with both labels.
    node_types = np.concatenate([graph.nodes["type"] for graph in full_store])
    graph_labels = np.concatenate([graph.globals["label"] for graph in full_store])
    type_counts = np.bincount(node_types)
    positive_counts = np.bincount(node_types, graph_labels.repeat(node_counts))
    is_frequent = type_counts > 1000
    positive_rates = positive_counts[is_frequent] / type_counts[is_frequent]
    assert positive_rates.min() > 0
    assert positive_rates.max() < 0.99


def train_model(model, compute_loss, loader, epochs=1):
    train_step = models.TrainStep(model, compute_loss, optax.adam(1e-2))
    for _ in range(epochs):
        for batch in loader:
            train_step(batch)
    assert train_step.traces == 1
    return train_step.model


def assert_batch_invariant_and_above_baseline(logits, rebatched_logits, labels):
    np.testing.assert_allclose(logits, rebatched_logits, atol=1e-4)
    accuracy = (logits.argmax(-1) == labels).mean()
    majority_accuracy = np.bincount(labels).max() / len(labels)
    assert accuracy > majority_accuracy + 0.02


def test_layer_parameters_are_keyed_by_layer_index():
    graph_net = nnx.state(models.GraphNet(1, 1, layers=2, rngs=nnx.Rngs(0)), nnx.Param)
    force_field = nnx.state(models.ForceField(layers=2, rngs=nnx.Rngs(0)), nnx.Param)
    expected = [(index, ["bias", "kernel"]) for index in (0, 1)]
    for layers in (graph_net["updates"], force_field["updates"], force_field["filters"]):
        assert [(index, sorted(layers[index])) for index in layers] == expected


def test_zero_r_predicts_majority_class():
    store = datasets.program_graphs().train
    model = models.ZeroR(2)
    loader = jbatch.GraphLoader(store, batch_size=512)
    for batch in loader:
        model.update(batch.graph.globals["label"], batch.graph_mask)
    class_counts = np.bincount([graph.globals["label"][0] for graph in store])
    assert model.counts[...].tolist() == class_counts.tolist()
    predictions = loader.predict(jax.jit(lambda batch: model(batch.graph_mask))).argmax(-1)
    assert (predictions == class_counts.argmax()).all()


def test_ggnn_beats_majority_baseline():
    splits = datasets.program_graphs()

    def compute_logits(model, batch):
        return model(batch, batch.graph.nodes["type"], batch.graph.edges["type"])

    def compute_loss(model, batch):
        losses = cross_entropy(compute_logits(model, batch), batch.graph.globals["label"])
        return nn.masked_mean(losses, batch.graph_mask)

    model = models.GGNN(len(datasets.NODE_TYPES), 4, 2, width=16, steps=2, rngs=nnx.Rngs(0))
    train_loader = jbatch.GraphLoader(splits.train[::2], batch_size=48, shuffle=True)
    model = train_model(model, compute_loss, train_loader)
    test_loaders = [
        jbatch.GraphLoader(splits.test, batch_size=batch_size, shuffle=True)
        for batch_size in (64, 99)
    ]
    predict_logits = jax.jit(lambda batch: compute_logits(model, batch))
    logits, rebatched_logits = (loader.predict(predict_logits) for loader in test_loaders)
    labels = test_loaders[0].predict(lambda batch: batch.graph.globals["label"])
    assert_batch_invariant_and_above_baseline(logits, rebatched_logits, labels)


def test_graph_lstm_beats_majority_baseline():
    splits = datasets.program_tokens()

    def compute_loss(model, batch):
        losses = cross_entropy(model(batch.tokens, batch.mask), batch.globals["label"])
        return nn.masked_mean(losses, batch.sequence_mask)

    options = {"batch_size": 64, "overlong": "truncate", "shuffle": True}
    model = models.GraphLSTM(VOCABULARY_SIZE, 2, width=16, rngs=nnx.Rngs(0))
    model = train_model(model, compute_loss, jbatch.SequenceLoader(splits.train, 64, **options))
    test_loaders = [
        jbatch.SequenceLoader(splits.test, 64, padding=padding, **options)
        for padding in ("pre", "post")
    ]
    predict_logits = jax.jit(lambda batch: model(batch.tokens, batch.mask))
    logits, rebatched_logits = (loader.predict(predict_logits) for loader in test_loaders)
    labels = test_loaders[0].predict(lambda batch: batch.globals["label"])
    assert_batch_invariant_and_above_baseline(logits, rebatched_logits, labels)


def test_node_lstm_beats_majority_baseline():
    def make_loader(split_index, batch_size):
        graphs = datasets.program_graphs()[split_index][::2]
        sequences = datasets.program_tokens()[split_index][::2]
        examples = [
            {
                "tokens": sequence.tokens,
                "token_counts": graph.nodes["n_token"],
                "labels": graph.nodes["label"],
            }
            for graph, sequence in zip(graphs, sequences, strict=True)
        ]
        return jbatch.NodeSequenceLoader(
            examples, 64, 48, batch_size=batch_size, pad_token=VOCABULARY_SIZE, shuffle=True
        )

    def compute_loss(model, batch):
        return nn.masked_mean(cross_entropy(model(batch), batch.node_y), batch.node_mask)

    model = models.NodeLSTM(VOCABULARY_SIZE, 2, width=16, rngs=nnx.Rngs(0))
    model = train_model(model, compute_loss, make_loader(0, 64))
    predict_logits_and_labels = jax.jit(lambda batch: (model(batch), batch.node_y))
    (logits, labels), mask = make_loader(1, 64).predict(predict_logits_and_labels)
    (rebatched_logits, _), _ = make_loader(1, 50).predict(predict_logits_and_labels)
    assert_batch_invariant_and_above_baseline(logits[mask], rebatched_logits[mask], labels[mask])


def test_language_model_beats_unigram_baseline_and_carries_state():
    splits = datasets.program_tokens()

    def compute_loss(model, batch):
        logits, _ = model(batch.inputs, batch.mask)
        return nn.masked_mean(cross_entropy(logits, batch.targets), batch.mask)

    model = models.LanguageModel(VOCABULARY_SIZE, width=32, rngs=nnx.Rngs(0))
    train_loader = jbatch.BPTTLoader(splits.train[::6], 16, batch_size=32)
    model = train_model(model, compute_loss, train_loader)
    test_tokens = np.concatenate([sequence.tokens for sequence in splits.test[::20]])
    apply_model = jax.jit(model.__call__)

    def compute_token_losses(window_length):
        state = model.initial_state(8)

        def score_batch(batch):
            nonlocal state
            logits, state = apply_model(batch.inputs, batch.mask, state)
            return cross_entropy(logits, batch.targets)

        loader = jbatch.BPTTLoader(test_tokens, window_length, batch_size=8)
        return loader.predict(score_batch, missing=np.nan)

    np.testing.assert_allclose(compute_token_losses(16), compute_token_losses(50), atol=1e-3)
    train_tokens = np.concatenate([sequence.tokens for sequence in splits.train])
    token_counts = np.bincount(train_tokens, minlength=VOCABULARY_SIZE) + 1
    unigram_loss = -np.log(token_counts[test_tokens] / token_counts.sum()).mean()
    assert np.nanmean(compute_token_losses(50)) < unigram_loss


def test_demo_compiles_once_and_beats_majority_baseline():
    command = [sys.executable, "-m", "jbatch", "demo", "--epochs", "1"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=400, check=True).stdout
    accuracy_match = re.search(r"accuracy: (.+)% \(majority class: (.+)%", output)
    accuracy, baseline = map(float, accuracy_match.groups())
    assert accuracy > baseline + 5
    assert re.search(r"Compilations: +1 ", output)
    assert float(re.search(r"Fill: +([\d.]+)%", output)[1]) == pytest.approx(99.5, abs=1)
