"""Trains one model under tight and under in-order packing, and compares test ROC AUC.

Requires integer node features and a binary `globals.label`. The split is random, 80 / 20.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import (
    load_datasets,
    make_argument_parser,
    print_table_header,
    print_table_row,
    print_versions,
)
from flax import nnx

import jbatch
from jbatch.models import GraphNet, TrainStep

SEED_COUNT = 5
EPOCH_COUNT = 6


def compute_roc_auc(scores, labels):
    negative_scores = np.sort(scores[labels == 0])
    positive_scores = scores[labels == 1]
    # The number of negatives below each positive, with ties counted as one half.
    ranks = (
        sum(negative_scores.searchsorted(positive_scores, side) for side in ("left", "right")) / 2
    )
    return ranks.mean() / len(negative_scores)


def stack_node_features(nodes):
    return jnp.column_stack([array for name, array in nodes.items() if name != "label"])


def train_and_evaluate(train_store, test_store, budget, category_counts, packing, seed):
    """Returns the test ROC AUC. `category_counts` has the one-hot width of each node feature."""

    def compute_logits(model, batch):
        columns = stack_node_features(batch.graph.nodes).T
        one_hot_columns = [
            jax.nn.one_hot(column, category_count)
            for column, category_count in zip(columns, category_counts, strict=True)
        ]
        return model(batch, jnp.hstack(one_hot_columns))[:, 0]

    def compute_loss(model, batch):
        logits = compute_logits(model, batch)
        losses = optax.sigmoid_binary_cross_entropy(logits, batch.graph.globals["label"])
        return jbatch.nn.masked_mean(losses, batch.graph_mask)

    loader = jbatch.GraphLoader(train_store, budget, shuffle=True, seed=seed, packing=packing)
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, loader.total_steps(EPOCH_COUNT)))
    initial_model = GraphNet(sum(category_counts), 1, rngs=nnx.Rngs(seed))
    train_step = TrainStep(initial_model, compute_loss, optimizer)
    for _ in range(EPOCH_COUNT):
        for batch in loader:
            train_step(batch)
    trained_model = train_step.model

    @jax.jit
    def compute_logits_and_labels(batch):
        return compute_logits(trained_model, batch), batch.graph.globals["label"]

    logits, labels = jbatch.GraphLoader(test_store, budget).predict(compute_logits_and_labels)
    return compute_roc_auc(logits, labels)


def main():
    args = make_argument_parser(__doc__).parse_args()
    print_versions("flax")
    title = f"Test ROC AUC, {SEED_COUNT} seeds, {EPOCH_COUNT} epochs, batch 32"
    print_table_header(title, "dataset", "packing", "mean", "std", "range")
    for name, store in load_datasets(args.datasets):
        train_store, test_store = store.split([0.8, 0.2])
        budget = jbatch.Budget.fit([train_store.sizes, test_store.sizes], batch_size=32)
        loader = jbatch.GraphLoader(store, budget)
        nodes = loader.predict(lambda batch: batch.graph.nodes, per="node")
        category_counts = (stack_node_features(nodes).max(axis=0) + 1).tolist()
        for packing in ("tight", "in_order"):
            aucs = [
                train_and_evaluate(train_store, test_store, budget, category_counts, packing, seed)
                for seed in range(SEED_COUNT)
            ]
            auc_range = f"{min(aucs):.3f} to {max(aucs):.3f}"
            print_table_row(
                name, packing, f"{np.mean(aucs):.3f}", f"{np.std(aucs, ddof=1):.3f}", auc_range
            )


if __name__ == "__main__":
    main()
