"""Transfers arrays to devices without the per-array Python overhead of `jax.device_put`.

`device_put` computes the same abstract value and shard indices for every step, and passes them to
a function that JAX does not export. Here they are computed once, by a real `device_put`. If that
function has changed, every step uses `device_put`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import Any

import jax
import numpy as np

from jbatch._src.loader import jax_internals
from jbatch._src.loader.array_sharding import ArraySharding, StepSharding


class DeviceTransfer:
    """Makes global arrays with `step_sharding` from pytrees that hold this host's shards."""

    def __init__(self, step_sharding: StepSharding) -> None:
        self._step_sharding = step_sharding
        self._shardings_by_type: dict[object, list[ArraySharding]] = {}
        self._put_by_type: dict[object, Callable[..., jax.Array]] = {}

    def get_array_shardings(
        self, structure: Any, shapes: tuple[tuple[int, ...], ...]
    ) -> list[ArraySharding]:
        """Returns the sharding of each leaf of a step with this tree structure and these shapes."""
        shardings = self._shardings_by_type.get((structure, shapes))
        if shardings is None:
            shardings = [
                self._step_sharding.get_array_sharding(path, shapes[index])
                for path, index in jax.tree.leaves_with_path(
                    structure.unflatten(range(len(shapes)))
                )
            ]
            self._shardings_by_type[structure, shapes] = shardings
        return shardings

    def put_array(self, array: np.ndarray, array_sharding: ArraySharding) -> jax.Array:
        """Returns one array on the devices, through JAX's public API."""
        sharding = array_sharding.sharding
        if not self._step_sharding.is_committed:
            with jax.default_device(self._step_sharding.first_device):
                return jax.device_put(array)
        if sharding.is_fully_addressable:
            return jax.device_put(array, sharding)
        global_shape = array_sharding.global_shape
        shard_by_global_index = {
            global_index: array[array_sharding.index_by_device[device]]
            for device, global_index in sharding.addressable_devices_indices_map(
                global_shape
            ).items()
        }
        return jax.make_array_from_callback(
            global_shape, sharding, shard_by_global_index.__getitem__
        )

    def put_batch[B](self, batch: B) -> B:
        """Returns `batch` on the devices, through JAX's public API."""
        structure: Any
        arrays, structure = jax.tree.flatten(batch)
        shardings = self.get_array_shardings(structure, tuple(array.shape for array in arrays))
        return structure.unflatten(map(self.put_array, arrays, shardings))

    def put_block[B](self, block: B) -> Iterator[B]:
        """Returns each step of `block` on the devices."""
        structure: Any
        arrays, structure = jax.tree.flatten(block)
        shapes = tuple([array.shape[1:] for array in arrays])
        shardings = self.get_array_shardings(structure, shapes)
        steps = zip(*map(self.put_steps, arrays, shardings), strict=True)
        # Like `device_put`, this transfer is explicit.
        with jax.transfer_guard_host_to_device("allow"):
            return map(structure.unflatten, list(steps))

    def put_steps(self, array: np.ndarray, array_sharding: ArraySharding) -> Iterator[jax.Array]:
        """Lazily transfers each element of the leading axis of `array`."""
        put = jax_internals.get_batched_device_put()
        if put is None:
            return map(self.put_array, array, repeat(array_sharding))
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        key = array_sharding.sharding, array.shape[1:], dtype
        if key not in self._put_by_type:
            abstract_value = jax.typeof(self.put_array(array[0], array_sharding))
            self._put_by_type[key] = partial(put, abstract_value, array_sharding.sharding)
        array = array.astype(dtype, copy=False)
        index_by_device = array_sharding.index_by_device
        shards = zip(*[array[:, *index] for index in index_by_device.values()], strict=True)
        return map(
            self._put_by_type[key],
            map(list, shards),
            repeat(list(index_by_device)),
            repeat(self._step_sharding.is_committed),
        )
