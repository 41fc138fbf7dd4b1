"""Computes on batches whose token axis is sharded over explicit mesh axes.

On explicit axes, JAX rejects a shift, a cumulative sum or a scatter along a sharded axis. Such a
computation runs on automatic axes, so that the compiler partitions it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

# The mesh axes of each array axis: a name, a tuple of names, or `None`.
type Spec = tuple[Any, ...]


def get_explicit_spec(array: object) -> Spec:
    """Returns the explicit mesh axes of each axis of `array`. Empty unless it is a JAX array."""
    if not isinstance(array, jax.Array):
        return ()
    spec = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (array.ndim - len(spec))


def call_on_sharded_tokens[T](
    function: Callable[..., T],
    token_array: object,
    *arguments: Any,
    get_output_spec: Callable[[Spec], Spec] = tuple,
    **options: Any,
) -> T:
    """Returns `function(*arguments, **options)`, whether or not the token axis is sharded.

    Args:
        function: A module-level function, since it is part of the key of the compilation cache.
        token_array: A `[..., B, T]` array with the sharding of the batch.
        *arguments: Pytrees of arrays.
        get_output_spec: Maps the spec of `token_array` to that of the leading axes of each output.
        **options: Hashable keyword arguments.
    """
    spec = get_explicit_spec(token_array)
    if not spec or spec[-1] is None:
        return function(*arguments, **options)
    mesh = jax.typeof(token_array).sharding.mesh
    sharding = NamedSharding(mesh, PartitionSpec(*get_output_spec(spec)))
    return _call_on_auto_axes(function, sharding, tuple(options.items()), arguments)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _call_on_auto_axes(
    function: Callable[..., Any],
    sharding: NamedSharding,
    options: tuple[tuple[str, Any], ...],
    arguments: tuple[Any, ...],
) -> Any:
    mesh: Any = sharding.mesh
    bound_function = partial(function, **dict(options))
    with jax.sharding.use_abstract_mesh(mesh):
        call = jax.sharding.auto_axes(
            bound_function, axes=mesh.explicit_axes, out_sharding=sharding
        )
        return call(*arguments)
