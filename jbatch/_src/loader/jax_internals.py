"""All access to JAX's private API. Each function is tested once, and is `None` if JAX changed."""

import importlib
from collections.abc import Callable
from functools import cache

import jax
import numpy as np


@cache
def get_batched_device_put() -> Callable[..., jax.Array] | None:
    """Returns the call that `jax.device_put` ends in, or `None` if it no longer works.

    The call takes an abstract value, a sharding, a list of shards, a list of devices, and whether
    the result is committed.
    """
    rows = np.arange(3, dtype=np.int32)
    try:
        device = jax.local_devices()[0]
        expected = jax.device_put(rows, device)
        function = importlib.import_module("jax._src.lib").xla_client.batched_device_put
        actual = function(jax.typeof(expected), expected.sharding, [rows], [device], True)
        is_working = actual.committed and np.array_equal(jax.device_get(actual), rows)
    except Exception:
        return None
    return function if is_working else None
