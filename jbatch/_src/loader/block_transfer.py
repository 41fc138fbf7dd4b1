"""Transfers many small steps to the devices in one call.

Transferring an array costs some microseconds however small it is, which is more than gathering
it. A compiled function takes a whole block, and returns the arrays of each step at half that cost.
It copies them on the device, so it suits only small steps. The thresholds come from epochs as in
benchmarks/devices.py, on a CPU and on an NVIDIA H100.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jbatch._src.loader.array_sharding import StepSharding
from jbatch._src.loader.transfer import DeviceTransfer


class _CallLimits(NamedTuple):
    """The most bytes that one call sends to each device, and the fewest steps worth a call."""

    max_device_bytes: int
    min_steps: int


# A transfer to an accelerator costs more than one to a CPU device, and the copy there less.
_CPU_LIMITS = _CallLimits(2**21, 12)
_ACCELERATOR_LIMITS = _CallLimits(2**23, 3)
_MAX_HOST_BYTES = 2**23
_MAX_STEPS = 64  # More steps only lengthen the compilation.


def choose_steps_per_call(step_sharding: StepSharding, device_bytes: int, step_count: int) -> int:
    """Returns the steps for `unstack_on_device` to take at once, or 0 if it would be slower.

    Args:
        step_sharding: The sharding of a step.
        device_bytes: The size of a step on one device.
        step_count: The number of consecutive steps.
    """
    devices = step_sharding.sharding.addressable_devices
    if step_sharding.sharding.memory_kind != step_sharding.first_device.default_memory().kind:
        return 0
    limits = _CPU_LIMITS if step_sharding.is_cpu else _ACCELERATOR_LIMITS
    max_bytes = min(limits.max_device_bytes, _MAX_HOST_BYTES // len(devices))
    max_steps = min(max_bytes // max(device_bytes, 1), _MAX_STEPS, step_count)
    if max_steps < limits.min_steps:
        return 0
    # Blocks have equal size, so that the last needs little padding.
    return math.ceil(step_count / math.ceil(step_count / max_steps))


def unstack_on_device[B](block: B, step_sharding: StepSharding, steps_per_call: int) -> Iterator[B]:
    """Returns each step of a block of at most `steps_per_call` steps, transferred in one call."""
    structure: Any
    leaves, structure = jax.tree.flatten(block)
    step_count = len(leaves[0])
    if step_count < steps_per_call:
        leaves = [leaf.take(range(steps_per_call), axis=0, mode="clip") for leaf in leaves]
    leaf_types = tuple([(leaf.shape, leaf.dtype) for leaf in leaves])
    config: Any = jax.config
    steps = _compile_unstack(step_sharding, structure, leaf_types, config.jax_enable_x64)(leaves)
    return map(structure.unflatten, steps[:step_count])


def _unstack(leaves: list[jax.Array], step_indices: list[jax.Array]) -> list[list[jax.Array]]:
    # With the index as an argument, all slices of an array share one kernel. With constants, XLA
    # compiles one kernel for each, which takes ten times as long.
    return [
        [jax.lax.dynamic_index_in_dim(leaf, index, keepdims=False) for leaf in leaves]
        for index in step_indices
    ]


@lru_cache(maxsize=256)
def _compile_unstack(
    step_sharding: StepSharding,
    structure: Any,
    leaf_types: tuple[tuple[tuple[int, ...], np.dtype[Any]], ...],
    _is_x64_enabled: bool,
) -> Callable[[list[np.ndarray]], list[list[jax.Array]]]:
    # Compiles ahead of time, so that no mesh or other context of the caller's compiles it again.
    shapes = tuple(shape for shape, _ in leaf_types)
    step_count = shapes[0][0]
    transfer = DeviceTransfer(step_sharding.add_leading_axis())
    input_shardings = transfer.get_array_shardings(structure, shapes)
    output_shardings = DeviceTransfer(step_sharding).get_array_shardings(
        structure, tuple(shape[1:] for shape in shapes)
    )
    is_committed = step_sharding.is_committed
    abstract_leaves = [
        jax.ShapeDtypeStruct(
            array.global_shape,
            jax.dtypes.canonicalize_dtype(dtype),
            sharding=array.sharding if is_committed else None,
        )
        for array, (_, dtype) in zip(input_shardings, leaf_types, strict=True)
    ]
    unstack = jax.jit(_unstack)
    if is_committed:
        step_output_shardings = [array.sharding for array in output_shardings]
        unstack = jax.jit(_unstack, out_shardings=[step_output_shardings] * step_count)
    with select_devices(step_sharding), jax.transfer_guard_host_to_device("allow"):
        step_indices = [_put_scalar(index, step_sharding.mesh) for index in range(step_count)]
        compiled = unstack.lower(abstract_leaves, step_indices).compile()
    is_multi_host = not step_sharding.sharding.is_fully_addressable

    def unstack_leaves(leaves: list[Any]) -> list[list[jax.Array]]:
        # Like `device_put`, this transfer is explicit, and its data may hold NaN.
        with (
            jax.transfer_guard_host_to_device("allow"),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.disable_jit(False),
        ):
            if is_multi_host:
                leaves = [
                    next(transfer.put_steps(leaf[None], sharding))
                    for leaf, sharding in zip(leaves, input_shardings, strict=True)
                ]
            return compiled(leaves, step_indices)

    return unstack_leaves


@contextmanager
def select_devices(step_sharding: StepSharding) -> Iterator[None]:
    """Overrides the caller's mesh and default device with those of `step_sharding`."""
    mesh = step_sharding.mesh
    if mesh is None:
        empty_mesh = Mesh(np.empty((), object), ())  # Colab's JAX does not take `None`.
        with jax.set_mesh(empty_mesh), jax.default_device(step_sharding.first_device):
            yield
    else:
        with jax.set_mesh(mesh):
            yield


def _put_scalar(value: int, mesh: Mesh | None) -> jax.Array:
    scalar = np.array(value, np.uint32)
    if mesh is None:
        return jax.device_put(scalar)
    return jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec()), scalar)
