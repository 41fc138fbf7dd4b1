"""`TrainStep` against a plain Optax loop."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from jbatch.models import TrainStep

INPUTS = np.random.default_rng(0).normal(size=(6, 5, 3)).astype(np.float32)


def label_by_rank(params):
    return jax.tree.map(lambda leaf: "kernel" if leaf.ndim > 1 else "bias", params)


OPTIMIZERS = {
    "masked_weight_decay": optax.adamw(
        0.1, weight_decay=0.5, mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params)
    ),
    "per_layer_norms": optax.lamb(0.1),
    "frozen_biases": optax.partition(
        {"kernel": optax.sgd(0.1), "bias": optax.set_to_zero()}, label_by_rank
    ),
    "line_search": optax.lbfgs(),
    "plateau": optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(patience=1)),
}


def make_model():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.tanh, nnx.Linear(4, 1, rngs=rngs))


def compute_loss(model, inputs):
    return ((model(inputs) - 1) ** 2).mean()


def train_with_optax(optimizer):
    graphdef, params = nnx.split(make_model())

    @jax.jit
    def update_params(params, state, inputs):
        def value_fn(params):
            return compute_loss(nnx.merge(graphdef, params), inputs)

        value, grad = jax.value_and_grad(value_fn)(params)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=value_fn
        )
        return optax.apply_updates(params, updates), state, value

    state = optimizer.init(params)
    losses = []
    for inputs in INPUTS:
        params, state, loss = update_params(params, state, inputs)
        losses.append(loss)
    return params, losses


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stacked_steps_match_optax_loop(name):
    expected_params, expected_losses = train_with_optax(OPTIMIZERS[name])
    step = TrainStep(make_model(), compute_loss, OPTIMIZERS[name], stacked=True)
    losses = np.concatenate([step(INPUTS[:3]), step(INPUTS[3:])])
    assert step.traces == 1
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-3)
    for actual, expected in zip(
        jax.tree.leaves(nnx.state(step.model)), jax.tree.leaves(expected_params), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_stacked_steps_update_dropout_and_batch_statistics():
    def make_step(**options):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return TrainStep(model, compute_loss, optax.sgd(0.1), **options)

    single_step = make_step()
    stacked_step = make_step(stacked=True)
    np.testing.assert_allclose(stacked_step(INPUTS), list(map(single_step, INPUTS)), rtol=1e-5)
    means = [step.model.layers[0].mean[...] for step in (single_step, stacked_step)]
    assert means[0].any()
    np.testing.assert_allclose(*means, rtol=1e-5)
