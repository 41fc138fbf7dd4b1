"""Flax Linen and Equinox models train from a loader, and their training step is traced once."""

import jax
import numpy as np
import optax
import pytest
from flax import linen
from helpers import make_random_graphs

import jbatch

OPTIMIZER = optax.adam(3e-2)


@pytest.fixture
def loader():
    def add_label(graph):  # The label depends on the edges, so it requires message passing.
        return graph._replace(globals={"y": graph.nodes["x"][graph.senders, 0].sum()[None]})

    graphs = list(map(add_label, make_random_graphs(200)))
    return jbatch.GraphLoader(graphs, batch_size=16, shuffle=True)


def pool_messages(node_features, batch):
    messages = node_features[batch.graph.senders]
    return jbatch.nn.pool(jbatch.nn.sum_messages(messages, batch), batch)


def assert_model_trains(loader, params, apply_model, jit, value_and_grad):
    traced_batches = []

    def compute_loss(params, batch):
        squared_errors = (apply_model(params, batch)[:, 0] - batch.graph.globals["y"]) ** 2
        return jbatch.nn.masked_mean(
            squared_errors, batch.graph_mask, denominator=loader.mean_rows()
        )

    @jit
    def train_step(params, optimizer_state, batch):
        traced_batches.append(batch)
        loss, gradients = value_and_grad(compute_loss)(params, batch)
        updates, optimizer_state = OPTIMIZER.update(gradients, optimizer_state)
        return optax.apply_updates(params, updates), optimizer_state, loss

    optimizer_state = OPTIMIZER.init(params)
    losses = []
    for _ in range(6):
        for batch in loader:
            params, optimizer_state, loss = train_step(params, optimizer_state, batch)
            losses.append(loss)
    epoch_losses = np.reshape(losses, (6, len(loader))).mean(axis=1)
    assert epoch_losses[-1] < epoch_losses[0] / 20
    assert len(traced_batches) == 1


def test_linen_model_trains(loader):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, batch):
            output_layer = linen.Dense(1)
            node_features = linen.Dense(8)(batch.graph.nodes["x"])
            return output_layer(pool_messages(node_features, batch))

    params = Model().init(jax.random.key(0), loader.epoch(0)[0])
    assert_model_trains(loader, params, Model().apply, jax.jit, jax.value_and_grad)


def test_equinox_model_trains(loader):
    import equinox as eqx  # A local import, so that the Linen test runs without Equinox.

    class Model(eqx.Module):
        message_layer: eqx.nn.Linear
        output_layer: eqx.nn.Linear

        def __call__(self, batch):
            node_features = jax.vmap(self.message_layer)(batch.graph.nodes["x"])
            return jax.vmap(self.output_layer)(pool_messages(node_features, batch))

    message_key, output_key = jax.random.split(jax.random.key(0))
    model = Model(eqx.nn.Linear(3, 8, key=message_key), eqx.nn.Linear(8, 1, key=output_key))
    assert_model_trains(loader, model, Model.__call__, eqx.filter_jit, eqx.filter_value_and_grad)
