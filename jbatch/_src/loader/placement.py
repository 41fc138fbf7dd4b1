"""Where batches are placed: in numpy arrays on the host, on one device, or on a mesh."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jbatch._src.core.validation import check_integer
from jbatch._src.gather.gatherer import BlockSpec
from jbatch._src.loader import block_transfer, hosts
from jbatch._src.loader.array_sharding import StepSharding
from jbatch._src.loader.protocols import Delivery, Json, Placement
from jbatch._src.loader.transfer import DeviceTransfer

type Sharding = jax.Device | Mesh | NamedSharding | None  # type: ignore[valid-type]  # JAX defines Device as a variable.

# Blocks of about this size amortise Python's cost per call and still fit in cache; see
# benchmarks/graphs.py.
_BLOCK_BYTES = 2**21
# Above this size, aliasing an aligned shard is faster than copying it; see benchmarks/devices.py.
_MIN_ALIASED_SHARD_BYTES = 2**15


def make_placement(
    sharding: Sharding, stack: int | None, merge_device_axis: bool = False
) -> Placement:
    """Returns the placement for a loader's `sharding=`, `stack=` and `merge_device_axis=`."""
    stack_shape = () if stack is None else (check_integer("stack", stack),)
    if sharding is None:
        return HostPlacement(stack_shape)
    step_sharding = _read_sharding(sharding, len(stack_shape), merge_device_axis)
    return DevicePlacement(step_sharding, stack_shape, merge_device_axis)


def _make_block_spec(step_bytes: int, step_count: int) -> BlockSpec:
    return BlockSpec(max(min(_BLOCK_BYTES // max(step_bytes, 1), step_count), 1))


def _unstack_on_host[B](block: B) -> Iterator[B]:
    structure: Any
    leaves, structure = jax.tree.flatten(block)
    return map(structure.unflatten, zip(*leaves, strict=True))


class HostPlacement:
    """A `Placement` that yields numpy views of the blocks, with the leading axes `stack_shape`."""

    prefers_aligned_shards = False
    devices = 1

    def __init__(self, stack_shape: tuple[int, ...]) -> None:
        self.stack = math.prod(stack_shape)
        self.leading_shape = stack_shape
        self.local_shards: Sequence[int] = (0,)

    def make_delivery(self, step_bytes: int, step_count: int) -> Delivery:
        return Delivery(_make_block_spec(step_bytes, step_count), _unstack_on_host)

    def place_single_step[B](self, block: B) -> B:
        return next(_unstack_on_host(block))

    def check_shapes(self, blocks: Iterable[Any]) -> None:
        pass

    def assert_hosts_match(self, get_config: Callable[[], Json]) -> None:
        pass


class DevicePlacement:
    """A `Placement` that yields `jax.Array`s.

    Args:
        step_sharding: The sharding of a step.
        stack_shape: The number of steps in each batch, or `()` for no such axis.
        merges_device_axis: Whether the axis of devices is merged into the axis of rows after it.
    """

    def __init__(
        self, step_sharding: StepSharding, stack_shape: tuple[int, ...], merges_device_axis: bool
    ) -> None:
        self.stack = math.prod(stack_shape)
        self.devices = step_sharding.shard_count
        self.local_shards: Sequence[int] = step_sharding.local_shards
        has_device_axis = step_sharding.mesh is not None
        self.leading_shape = (
            (*stack_shape, len(self.local_shards)) if has_device_axis else stack_shape
        )
        self.step_sharding = step_sharding
        self._merges_device_axis = merges_device_axis and has_device_axis
        self._transfer = DeviceTransfer(step_sharding)
        # A CPU device aliases an aligned shard, and copies any other.
        self.prefers_aligned_shards = (
            step_sharding.is_cpu
            and len(self.local_shards) > 1
            and self.stack == 1
            and not merges_device_axis
        )

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError(
            "A loader with sharding= cannot be pickled. For worker processes, use "
            "stack=jax.device_count(), and transfer the batches afterwards."
        )

    def make_delivery(self, step_bytes: int, step_count: int) -> Delivery:
        block_spec, unstack = self._choose_transfer(step_bytes, step_count)
        if self._merges_device_axis:
            return Delivery(block_spec, lambda block: unstack(self._merge_device_axis(block)))
        return Delivery(block_spec, unstack)

    def _choose_transfer(self, step_bytes: int, step_count: int) -> Delivery:
        shard_bytes = step_bytes // len(self.local_shards)
        if self.prefers_aligned_shards and shard_bytes > _MIN_ALIASED_SHARD_BYTES:
            # Slicing a block for every device has more overhead, so it has twice the usual size.
            return Delivery(_make_block_spec(step_bytes // 2, step_count), self._transfer.put_block)
        steps_per_call = block_transfer.choose_steps_per_call(
            self.step_sharding, shard_bytes, step_count
        )
        if not steps_per_call:
            return Delivery(_make_block_spec(step_bytes, step_count), self._transfer.put_block)
        unstack = partial(
            block_transfer.unstack_on_device,
            step_sharding=self.step_sharding,
            steps_per_call=steps_per_call,
        )
        return Delivery(BlockSpec(steps_per_call, contiguous=True), unstack)

    def _merge_device_axis[B](self, block: B) -> B:
        """Returns views of `block` in which `[devices, B]` is `[devices * B]`."""
        axis = len(self.leading_shape)  # A block has one more leading axis than a step.

        def merge_axes(array: np.ndarray) -> np.ndarray:
            shape = array.shape
            return array.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])

        return jax.tree.map(merge_axes, block)

    def place_single_step[B](self, block: B) -> B:
        if self._merges_device_axis:
            block = self._merge_device_axis(block)
        return self._transfer.put_batch(next(_unstack_on_host(block)))

    def check_shapes(self, blocks: Iterable[Any]) -> None:
        for block in blocks if self._merges_device_axis else ():
            for path, array in jax.tree.leaves_with_path(self._merge_device_axis(block)):
                self.step_sharding.get_array_sharding(path, array.shape[1:])

    def assert_hosts_match(self, get_config: Callable[[], Json]) -> None:
        mesh = self.step_sharding.mesh
        if mesh is not None and not self.step_sharding.sharding.is_fully_addressable:
            hosts.assert_hosts_match(mesh, get_config())


def _read_sharding(sharding: object, batch_axis: int, merge_device_axis: bool) -> StepSharding:
    """Returns the sharding of a step whose first `batch_axis` axes are stacked steps."""
    if isinstance(sharding, jax.Device):
        return StepSharding.from_device(sharding)
    if isinstance(sharding, Mesh):
        names = sharding.axis_names
        sharding = NamedSharding(sharding, PartitionSpec(names[0] if len(names) == 1 else names))
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, Mesh):
        raise TypeError(f"sharding must be a Device, a NamedSharding or a Mesh, not {sharding!r}.")
    spec = tuple(sharding.spec) or (None,)
    if not merge_device_axis:
        if spec[0] is None or any(entry is not None for entry in spec[1:]):
            raise ValueError(
                f"sharding must divide the first axis and no other, as in PartitionSpec('data'), "
                f"but has {sharding.spec}. With stack=, the loader adds the step axis itself. "
                "Loaders of sequences and items take any spec with merge_device_axis=True."
            )
        spec = spec[:1]
    if not sharding.addressable_devices:
        raise ValueError(
            f"The mesh has no device of this host, process {jax.process_index()}. Create it "
            "from jax.devices(), or create the loader only on the hosts that are in it."
        )
    step_spec = PartitionSpec(*[None] * batch_axis, *spec)
    return StepSharding(sharding.update(spec=step_spec), batch_axis)
