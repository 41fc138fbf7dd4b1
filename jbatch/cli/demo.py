"""`jbatch demo`: trains a graph network to classify functions by nested control flow."""

import time
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

from jbatch import datasets
from jbatch._src.core.validation import check_integer
from jbatch._src.graphs.batch import Batch
from jbatch._src.graphs.loader import GraphLoader
from jbatch._src.sampling.budget import Budget
from jbatch.models import GraphNet, TrainStep
from jbatch.nn import masked_mean

_NODE_TYPE_COUNT = len(datasets.NODE_TYPES)
_EDGE_TYPE_COUNT = len(datasets.EDGE_TYPES)


def _compute_logits(model: GraphNet, batch: Batch) -> jax.Array:
    nodes = jax.nn.one_hot(batch.graph.nodes["type"], _NODE_TYPE_COUNT)
    edges = jax.nn.one_hot(batch.graph.edges["type"], _EDGE_TYPE_COUNT)
    return model(batch, nodes, edges)


def _compute_loss(model: GraphNet, batch: Batch) -> jax.Array:
    labels = batch.graph.globals["label"]
    logits = _compute_logits(model, batch)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return masked_mean(losses, batch.graph_mask)


def _train_model(
    step: TrainStep, loader: GraphLoader, epochs: int, stack: int
) -> tuple[int, float, int]:
    """Runs `step` on every stack of `loader` for `epochs` epochs.

    Returns:
        The number of graphs and the elapsed seconds, both excluding the first call, which
        compiles; and the total number of compilations.
    """
    compile_durations = []
    graph_count = 0
    start_time = 0.0

    def record_compilation(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            compile_durations.append(duration_secs)

    next(iter(loader.epoch(0)))  # Compiles the transfer, so that only the step is counted.
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    call_count = loader.total_steps(epochs)
    with tqdm(total=call_count * stack, desc="Training", unit="step") as progress_bar:
        for batches in loader.repeat(steps=call_count):
            mean_loss = np.asarray(step(batches)).mean()
            progress_bar.set_postfix(loss=f"{mean_loss:.3f}", refresh=False)
            if start_time:
                graph_count += int((np.asarray(batches.ids) >= 0).sum())
            else:
                start_time = time.perf_counter()
            progress_bar.update(stack)
    return graph_count, time.perf_counter() - start_time, len(compile_durations)


def run_command(epochs: int, batch_size: int, seed: int) -> None:
    """Trains and evaluates the model, and prints fill, throughput and accuracy.

    Args:
        epochs: The number of training epochs.
        batch_size: The number of graphs per batch to which the budget is fitted.
        seed: The seed for shuffling and parameter initialization.
    """
    check_integer("--epochs", epochs)
    print("Parsing the standard library into one graph per function...", flush=True)
    train, test, _ = datasets.program_graphs()
    budget = Budget.fit([train.sizes, test.sizes], batch_size=batch_size)
    # An epoch is padded to whole stacks, so choose the size that leaves the smallest remainder.
    step_count = len(GraphLoader(train, budget, shuffle=True))
    stack = min(range(8, 17), key=lambda size: -step_count % size)
    loader = GraphLoader(
        train, budget, shuffle=True, seed=seed, sharding=jax.devices()[0], stack=stack
    )
    print(f"{len(train):,} graphs to train on, {len(test):,} from held-out files. {budget}")

    model = GraphNet(
        _NODE_TYPE_COUNT, 2, edge_features=_EDGE_TYPE_COUNT, pooling="max", rngs=nnx.Rngs(seed)
    )
    schedule = optax.cosine_decay_schedule(1e-2, loader.total_steps(epochs) * stack)
    step = TrainStep(model, _compute_loss, optax.adam(schedule), stacked=True)
    graph_count, seconds, compilation_count = _train_model(step, loader, epochs, stack)

    model = step.model
    classify = jax.jit(
        lambda batch: (_compute_logits(model, batch).argmax(-1), batch.graph.globals["label"])
    )
    predictions, labels = GraphLoader(test, budget).predict(classify)
    train_labels = train.field("globals.label")
    majority_class = np.bincount(train_labels).argmax()
    fill = loader.report().fill
    print(
        f"Fill:              {fill['n_node']:.1%} of node slots, {fill['n_edge']:.1%} of edge slots"
    )
    print(f"Speed:             {graph_count / seconds:,.0f} graphs/s on {jax.default_backend()}")
    print(f"Compilations:      {compilation_count} in training")
    print(f"Held-out accuracy: {(predictions == labels).mean():.1%}", end=" ")
    print(f"(majority class: {(labels == majority_class).mean():.1%})")
