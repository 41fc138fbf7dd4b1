"""How each array of a step is divided among devices, for every form of `sharding=`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

# These attributes of a batch have a row per example, and no axis of tokens.
_PER_EXAMPLE_ATTRIBUTES = frozenset({"globals", "ids", "presence", "n_node"})


@dataclass(frozen=True)
class StepSharding:
    """The sharding of the arrays of one step.

    Attributes:
        sharding: The sharding of an array. If it is named, entry `batch_axis` of its spec divides
            the batches, and any later entries divide the arrays that have a sequence axis.
        batch_axis: The number of leading axes that are not divided.
        is_committed: Whether the arrays are committed to their devices.
    """

    sharding: Sharding
    batch_axis: int = 0
    is_committed: bool = True

    @classmethod
    def from_device(cls, device: Any) -> StepSharding:
        """Returns the sharding of arrays that are all on `device`."""
        if device.process_index != jax.process_index():
            raise ValueError(
                f"sharding={device} belongs to another host. Use jax.local_devices()[0], or a Mesh "
                "to divide the batches among hosts."
            )
        # A committed batch commits a step's outputs, so a step that starts from uncommitted
        # parameters would compile twice. On the default device, nothing needs committing.
        probe = np.zeros(0, np.int32)
        is_default = jax.device_put(probe).devices() == {device}
        return cls(jax.device_put(probe, device).sharding, is_committed=not is_default)

    @property
    def mesh(self) -> Mesh | None:
        """The mesh, or `None` for a single device."""
        return cast(Mesh, self.sharding.mesh) if isinstance(self.sharding, NamedSharding) else None

    @property
    def first_device(self) -> Any:
        """One of this host's devices."""
        return next(iter(self.sharding.addressable_devices))

    @property
    def is_cpu(self) -> bool:
        """Whether the devices are CPUs."""
        return self.first_device.platform == "cpu"

    def _count_shards(self, axis: int) -> int:
        if not isinstance(self.sharding, NamedSharding) or self.sharding.spec[axis] is None:
            return 1
        mesh_shape = self.sharding.mesh.shape
        return math.prod(mesh_shape[name] for name in np.atleast_1d(self.sharding.spec[axis]))

    @cached_property
    def shard_count(self) -> int:
        """The number of batches in a step, on all hosts together."""
        return self._count_shards(self.batch_axis)

    @cached_property
    def _shard_by_device(self) -> dict[Any, int]:
        shape = (1,) * self.batch_axis + (self.shard_count,)
        index_by_device = self._truncate(len(shape)).addressable_devices_indices_map(shape)
        return {
            device: (index[-1].start or 0) if index else 0
            for device, index in index_by_device.items()
        }

    @cached_property
    def local_shards(self) -> list[int]:
        """The indices of the batches that this host's devices hold, ascending."""
        return sorted(set(self._shard_by_device.values()))

    def add_leading_axis(self) -> StepSharding:
        """Returns the sharding of a block of such steps."""
        sharding = self.sharding
        if isinstance(sharding, NamedSharding):
            sharding = sharding.update(spec=PartitionSpec(None, *sharding.spec))
        return replace(self, sharding=sharding, batch_axis=self.batch_axis + 1)

    def _truncate(self, rank: int) -> Sharding:
        sharding = self.sharding
        if isinstance(sharding, NamedSharding) and len(sharding.spec) > rank:
            return sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:rank]))
        return sharding

    def get_array_sharding(self, path: tuple[Any, ...], shape: tuple[int, ...]) -> ArraySharding:
        """Returns the sharding of one array.

        Args:
            path: The key path of the array in its batch.
            shape: The shape of this host's part of the array.

        Raises:
            ValueError: If an axis is not divisible by its number of shards.
        """
        attribute = next((key.name for key in path if hasattr(key, "name")), None)
        rank = self.batch_axis + 1 if attribute in _PER_EXAMPLE_ATTRIBUTES else len(shape)
        sharding = self._truncate(rank)
        if not isinstance(sharding, NamedSharding):
            return ArraySharding(sharding, shape, dict.fromkeys(sharding.device_set, ()))
        axis = self.batch_axis
        for later_axis in range(axis + 1, len(sharding.spec)):
            shard_count = self._count_shards(later_axis)
            if shape[later_axis] % shard_count:
                raise ValueError(
                    f"sharding divides axis {later_axis - axis} of "
                    f"batch{jax.tree_util.keystr(path)} into {shard_count} shards, but its length "
                    f"is {shape[later_axis]}. Use lengths that are multiples of {shard_count}."
                )
        row_count = shape[axis] // len(self.local_shards)
        global_shape = (*shape[:axis], row_count * self.shard_count, *shape[axis + 1 :])
        index_by_device = {}
        for device, index in sharding.addressable_devices_indices_map(global_shape).items():
            start = self.local_shards.index(self._shard_by_device[device]) * row_count
            slices = index or ()
            index_by_device[device] = (
                *slices[:axis],
                slice(start, start + row_count),
                *slices[axis + 1 :],
            )
        return ArraySharding(sharding, global_shape, index_by_device)


@dataclass(frozen=True)
class ArraySharding:
    """How one array is divided among devices.

    Attributes:
        sharding: The sharding of the global array.
        global_shape: Its shape on all hosts together.
        index_by_device: For each of this host's devices, its slice of this host's array.
    """

    sharding: Sharding
    global_shape: tuple[int, ...]
    index_by_device: dict[Any, tuple[slice, ...]]
