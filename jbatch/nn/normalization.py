"""Batch normalisation over real rows only."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jbatch.nn.reductions import AxisName, masked_mean, masked_sum, promote_to_32_bits, zero_padding


class BatchNorm(nnx.Module):
    """Normalises each feature over the real rows of all devices. Padding rows are set to zero.

    `nnx.BatchNorm` accepts a mask too, but a padding-only batch makes its statistics NaN, and it
    weights devices equally regardless of their real row counts. As with Flax's layer,
    `model.eval()` switches to the running statistics.

    Args:
        num_features: The size of the last axis.
        momentum: The decay rate of the exponential moving average of the statistics.
        epsilon: A constant added to the variance, to avoid division by zero.
        axis_name: Under `shard_map`, `pmap` or `vmap`, the named axis of the devices.
        use_running_average: Whether to use the running statistics and leave them unchanged.

    Examples:
        >>> norm = jbatch.nn.BatchNorm(1, epsilon=0.0)
        >>> norm(np.array([[2.0], [4.0], [0.0]]), np.array([True, True, False])).tolist()
        [[-1.0], [1.0], [0.0]]
    """

    def __init__(
        self,
        num_features: int,
        *,
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        axis_name: AxisName = None,
        use_running_average: bool = False,
    ) -> None:
        self.scale = nnx.Param(jnp.ones(num_features))
        self.bias = nnx.Param(jnp.zeros(num_features))
        self.mean = nnx.BatchStat(jnp.zeros(num_features))
        self.var = nnx.BatchStat(jnp.ones(num_features))
        self.momentum = momentum
        self.epsilon = epsilon
        self.axis_name = axis_name
        self.use_running_average = use_running_average

    def __call__(self, values: ArrayLike, mask: ArrayLike) -> jax.Array:
        """Normalises `[..., num_features]`, whose leading axes are those of `mask`."""
        rows = zero_padding(promote_to_32_bits(values), mask)
        mean = self.mean[...]
        variance = self.var[...]
        if not self.use_running_average:
            row_axes = tuple(range(rows.ndim - 1))
            compute_mean = partial(masked_mean, mask=mask, axis=row_axes, axis_name=self.axis_name)
            has_real_rows = masked_sum(mask, mask, axis_name=self.axis_name) > 0
            mean = jnp.where(has_real_rows, compute_mean(rows), mean)
            variance = jnp.where(has_real_rows, compute_mean(jnp.square(rows - mean)), variance)
            for running, current in ((self.mean, mean), (self.var, variance)):
                running[...] += (1 - self.momentum) * jax.lax.stop_gradient(current - running[...])
        normalized = (rows - mean) * jax.lax.rsqrt(variance + self.epsilon)
        outputs = normalized * self.scale[...] + self.bias[...]
        return zero_padding(outputs, mask).astype(jnp.result_type(values, 1.0))
