"""Checks that the per-node, per-edge and per-seed arrays of neighbour sampling fit in memory."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jbatch._src.columns.columns import Columns
from jbatch._src.core.validation import get_physical_memory_bytes
from jbatch._src.neighbors.adjacency import get_node_and_edge_axes

# The files with a container's memory limit, under cgroup versions 2 and 1.
_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# A seed has its node id, and an `int64` in an epoch's plan and in each of its position arrays.
_BYTES_PER_SEED = 28


def _get_memory_limit_bytes() -> int:
    """Returns the least of the physical memory, the container's limit and the process's limits."""
    limits = [get_physical_memory_bytes()]
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # Without a limit, the file is missing or says "max".
            limits.append(int(Path(path).read_text("ascii")))
    if sys.platform != "win32":
        import resource

        for limit_name in resource.RLIMIT_AS, resource.RLIMIT_DATA:
            limits.append(resource.getrlimit(limit_name)[0])
    return min(limit for limit in limits if limit > 0)


@contextmanager
def guard_memory(columns: Columns, seed_count: int, thread_count: int) -> Iterator[None]:
    """Raises `ValueError` if sampling cannot fit in memory: on entry, or for a `MemoryError`.

    Args:
        columns: The columns of the graph.
        seed_count: The number of seeds that the caller has not yet allocated.
        thread_count: The number of threads that sample at once. Each has its own row tables.
    """
    sizes = {name: int(counts[0]) for name, counts in columns.sizes.items()}
    node_count = 0
    edge_count = 0
    byte_count = _BYTES_PER_SEED * seed_count
    for axis in get_node_and_edge_axes(columns.schema):
        if axis.endpoint_axes:
            edge_count += sizes[axis.name]
            byte_count += 4 * sizes[axis.endpoint_axes[1]]
        else:
            node_count += sizes[axis.name]
    byte_count += 8 * edge_count + 4 * node_count * thread_count
    limit_bytes = _get_memory_limit_bytes()
    message = (
        f"Sampling from {node_count:,} nodes and {edge_count:,} edges needs at least "
        f"{byte_count / 1e9:,.1f} GB beside the graph, but this process may use "
        f"{limit_bytes / 1e9:,.1f} GB in all. If the node ids are sparse, renumber them with "
        "np.unique(edge_index, return_inverse=True). Otherwise pass fewer seeds=, or use more "
        "memory."
    )
    if byte_count > limit_bytes:
        raise ValueError(message)
    try:
        yield
    except MemoryError as error:
        raise ValueError(f"Out of memory ({error}). {message}") from None
