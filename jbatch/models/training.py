"""A jitted training step with minimal Python overhead."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx
from jax.typing import ArrayLike

from jbatch._src.graphs.batch import Batch
from jbatch._src.sequences.batches import PackedBatch, SequenceBatch


def _split_state(model: nnx.Module) -> tuple[nnx.State, ...]:
    """Returns the parameters, and all other state."""
    return nnx.state(model, nnx.Param, ...)


def _check_stacked(batch: Any) -> None:
    """Raises `ValueError` if `batch` has no leading axis of steps."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(batch)]
    has_common_axis = all(shapes) and len({shape[0] for shape in shapes}) == 1
    if not has_common_axis or any(map(_is_unstacked, jax.tree.leaves(batch, _is_unstacked))):
        raise ValueError(
            f"stacked=True needs a leading axis of steps, but the batch has the shapes {shapes}. "
            "Pass stack= to the loader, or remove stacked=True."
        )


def _is_unstacked(node: object) -> bool:
    """Returns whether `node` is a batch whose `ids` have no step or device axis."""
    if isinstance(node, PackedBatch):
        return node.ids.ndim == 2
    return isinstance(node, Batch | SequenceBatch) and node.ids.ndim == 1


class TrainStep[Model: nnx.Module]:
    """Trains a copy of a model, on one batch or one stack of batches per call.

    Args:
        model: A Flax NNX module.
        loss: `loss(model, batch)` returns a scalar.
        optimizer: Any Optax optimizer. Its parameters, and so its masks and labels, have the
            structure of `nnx.state(model, nnx.Param)`. It also receives the extra arguments
            `value`, `grad` and `value_fn`, which line searches and plateau schedules need.
        stacked: Whether batches have the leading axis of a loader's `stack=`. A call then takes
            one optimizer step for each element of that axis, under `lax.scan`.

    Attributes:
        traces: The number of times that the step has been traced and compiled.

    Examples:
        >>> import optax
        >>> from flax import nnx
        >>> def loss(model, x):
        ...     return (model(x) ** 2).mean()
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> step = jbatch.models.TrainStep(model, loss, optax.sgd(0.1), stacked=True)
        >>> losses = step(np.ones((2, 4, 1)))
        >>> bool(losses[0] > losses[1]), step.traces
        (True, 1)
    """

    def __init__(
        self,
        model: Model,
        loss: Callable[[Model, Any], ArrayLike],
        optimizer: optax.GradientTransformation,
        *,
        stacked: bool = False,
    ) -> None:
        self._graphdef = nnx.graphdef(model)
        self._loss = loss
        self._optimizer = optax.with_extra_args_support(optimizer)
        self._is_stacked = stacked
        params, model_state = _split_state(model)
        state = (params, model_state, optimizer.init(params))
        # A call takes a flat list, since flattening Flax's variables is slow. The leaves are
        # copied because the step donates them.
        leaves, self._structure = jax.tree.flatten(state)
        self._leaves = jax.tree.map(_copy_with_strong_type, leaves)
        self._run_steps = jax.jit(self._trace_steps, donate_argnums=0)
        self.traces = 0

    def _update_state(self, leaves: list[jax.Array], batch: Any) -> tuple[list[jax.Array], Any]:
        params, model_state, optimizer_state = jax.tree.unflatten(self._structure, leaves)

        def compute_loss(params: nnx.State) -> tuple[ArrayLike, nnx.State]:
            model = nnx.merge(self._graphdef, params, model_state, copy=True)
            return self._loss(model, batch), _split_state(model)[1]

        (value, new_model_state), gradient = jax.value_and_grad(compute_loss, has_aux=True)(params)
        updates, optimizer_state = self._optimizer.update(
            gradient,
            optimizer_state,
            params,
            value=value,
            grad=gradient,
            value_fn=lambda params: compute_loss(params)[0],
        )
        state = (optax.apply_updates(params, updates), new_model_state, optimizer_state)
        return jax.tree.leaves(state), value

    def _trace_steps(self, leaves: list[jax.Array], batch: Any) -> tuple[list[jax.Array], Any]:
        if self._is_stacked:
            _check_stacked(batch)
        self.traces += 1
        if self._is_stacked:
            return jax.lax.scan(self._update_state, leaves, batch)
        return self._update_state(leaves, batch)

    def __call__(self, batch: Any) -> jax.Array:
        """Updates the model, and returns the loss before each update: `[stack]` if stacked."""
        if not self.traces:
            self._move_state_to_devices(batch)
        self._leaves, value = self._run_steps(self._leaves, batch)
        return value

    def _move_state_to_devices(self, batch: Any) -> None:
        """Places the state where the step returns it, since it would otherwise compile twice."""
        array = next(iter(jax.tree.leaves(batch)), None)
        if isinstance(array, jax.Array) and array.committed:
            sharding = array.sharding
            if isinstance(sharding, jax.NamedSharding):
                sharding = jax.NamedSharding(sharding.mesh, jax.P())
            self._leaves = [
                leaf
                if leaf.committed and leaf.sharding.device_set == sharding.device_set
                else jax.device_put(leaf, sharding)
                for leaf in self._leaves
            ]

    @property
    def model(self) -> Model:
        """A copy of the model as trained so far."""
        leaves = jax.tree.map(jax.numpy.copy, self._leaves)
        params, model_state, _ = jax.tree.unflatten(self._structure, leaves)
        return nnx.merge(self._graphdef, params, model_state, copy=True)


def _copy_with_strong_type(value: ArrayLike) -> jax.Array:
    """Returns a copy of `value`. A weak type would change in the first step, and compile again."""
    return jax.numpy.array(value, jax.typeof(value).dtype)
