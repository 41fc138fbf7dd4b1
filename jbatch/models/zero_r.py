"""The baseline that always predicts the most common class."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jbatch.nn import masked_sum


class ZeroR(nnx.Module):
    """Counts the real labels passed to `update`, and predicts the most common class.

    Args:
        n_classes: The number of classes.

    Examples:
        >>> model = jbatch.models.ZeroR(2)
        >>> model.update(np.array([1, 0, 0]), np.array([True, False, False]))
        >>> model(np.ones(2, bool)).argmax(-1).tolist()
        [1, 1]
    """

    def __init__(self, n_classes: int) -> None:
        self.counts = nnx.BatchStat(jnp.zeros(n_classes, jnp.int32))

    def update(self, labels: ArrayLike, mask: ArrayLike) -> None:
        """Counts `labels`, which are class indices or one-hot rows, where `mask` is `True`."""
        classes = labels if jnp.ndim(labels) == jnp.ndim(mask) else jnp.argmax(labels, axis=-1)
        one_hot = jax.nn.one_hot(classes, len(self.counts[...]), dtype=jnp.int32)
        self.counts[...] += masked_sum(one_hot, mask, axis=tuple(range(jnp.ndim(mask))))

    def __call__(self, mask: ArrayLike) -> jax.Array:
        """Returns a one-hot prediction for every entry of `mask`."""
        counts = self.counts[...]
        return jax.nn.one_hot(jnp.full(jnp.shape(mask), counts.argmax()), len(counts))
