"""The arrays that stay on the devices, and the check that they fit there."""

from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jbatch._src.core.validation import get_physical_memory_bytes
from jbatch._src.loader.array_sharding import StepSharding
from jbatch._src.neighbors.adjacency import Adjacency
from jbatch._src.neighbors.device.structure import DeviceIndex
from jbatch._src.neighbors.subgraphs import SubgraphSampler

# The loaders of one store share its arrays, which are freed with the last of those loaders.
_SHARED_ARRAYS: WeakKeyDictionary[Adjacency, WeakValueDictionary[object, jax.Array]]
_SHARED_ARRAYS = WeakKeyDictionary()


class DeviceGraph[A](NamedTuple):
    """The arrays that sampling reads. An array without rows has one row of zeros.

    Attributes:
        indices: The index of each edge axis.
        fields: The rows of each gathered field in their stored dtype, by name.
        seed_nodes: `int32[S]`, the node id of each seed.
        labels: `[S, ...]`, the label of each seed, or `None`.
    """

    indices: dict[str, DeviceIndex[A]]
    fields: dict[str, A]
    seed_nodes: A
    labels: A | None


class GraphTransfer:
    """Copies a graph to every device of a sharding.

    Args:
        sampler: The host's sampler, which has the graph and the seeds.
        field_names: The fields to copy.
        step_sharding: The sharding of a step.
    """

    def __init__(
        self, sampler: SubgraphSampler, field_names: Iterable[str], step_sharding: StepSharding
    ) -> None:
        adjacency = sampler.adjacency
        host_graph = DeviceGraph(
            {
                name: DeviceIndex(index.offsets, *index.entries.T)
                for name, index in adjacency.csc_indices.items()
            },
            {name: adjacency.field_values[name] for name in field_names},
            sampler.seeds.nodes[:, 0],
            sampler.seeds.labels,
        )
        self._host_graph = jax.tree.map(_ensure_row, host_graph)
        self._step_sharding = step_sharding
        self._shared_arrays = _SHARED_ARRAYS.setdefault(adjacency, WeakValueDictionary())
        self._sharding = step_sharding.sharding if step_sharding.is_committed else None
        if step_sharding.mesh is not None:
            self._sharding = NamedSharding(step_sharding.mesh, PartitionSpec())

    def _get_cache_key(self, path: tuple[Any, ...], array: np.ndarray) -> object:
        """Returns the key of an array in `_SHARED_ARRAYS`, or `None` for an array of the seeds."""
        if path[0].name not in ("indices", "fields"):
            return None
        devices = frozenset(self._step_sharding.sharding.device_set)
        return path, self._get_abstract_array(array).dtype, self._sharding, devices

    def _get_abstract_array(self, array: np.ndarray) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return jax.ShapeDtypeStruct(array.shape, dtype, sharding=self._sharding)

    def get_abstract_graph(self) -> DeviceGraph[Any]:
        """Returns the shapes, dtypes and shardings of the result of `put_graph`."""
        return jax.tree.map(self._get_abstract_array, self._host_graph)

    def check_memory(self, step_bytes: int) -> None:
        """Raises `ValueError` unless each device can hold the graph and `step_bytes` more."""
        byte_counts = dict.fromkeys(DeviceGraph._fields, 0)
        for path, array in jax.tree.leaves_with_path(self._host_graph):
            if self._get_cache_key(path, array) not in self._shared_arrays:
                item_bytes = self._get_abstract_array(array).dtype.itemsize
                byte_counts[path[0].name] += array.size * item_bytes
        required_bytes = sum(byte_counts.values()) + step_bytes
        devices = self._step_sharding.sharding.addressable_devices
        for device in devices:
            free_bytes = get_free_bytes(device, len(devices))
            if required_bytes > free_bytes:
                raise ValueError(
                    f"sample_on_device=True needs {required_bytes / 1e6:,.1f} MB on {device}, "
                    f"including {byte_counts['fields'] / 1e6:,.1f} MB of features and "
                    f"{step_bytes / 1e6:,.1f} MB for batches, but {free_bytes / 1e6:,.1f} MB are "
                    "free. Select fewer fields with features=, use a smaller batch_size or stack, "
                    "or remove sample_on_device=True."
                )

    def put_graph(self) -> DeviceGraph[jax.Array]:
        """Returns the graph on the devices. Uncommitted arrays go to the default device."""
        return jax.tree.map_with_path(self._put_array, self._host_graph)

    def _put_array(self, path: tuple[Any, ...], array: np.ndarray) -> jax.Array:
        key = self._get_cache_key(path, array)
        device_array = self._shared_arrays.get(key)
        if device_array is not None:
            return device_array
        array = np.ascontiguousarray(array, self._get_abstract_array(array).dtype)
        if self._sharding is None:
            device_array = jax.device_put(array)
        else:
            device_array = jax.make_array_from_callback(
                array.shape, self._sharding, array.__getitem__
            )
        if key is not None:
            self._shared_arrays[key] = device_array
        return device_array


def get_free_bytes(device: Any, device_count: int) -> int:
    """Returns the bytes that `device` can allocate. `device_count` CPU devices share the host's."""
    statistics = device.memory_stats() or {}
    if "bytes_limit" not in statistics:
        return get_physical_memory_bytes() // device_count
    return statistics["bytes_limit"] - statistics["bytes_in_use"]


def _ensure_row(array: np.ndarray) -> np.ndarray:
    """Returns `array`, or one row of zeros if it has none, since JAX cannot gather from that."""
    return array if len(array) else np.zeros((1, *array.shape[1:]), array.dtype)
