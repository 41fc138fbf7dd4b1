"""Keeps hosts that each stream their own shard at one schema and one number of steps."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jbatch._src.columns.combining import merge_schemas
from jbatch._src.loader.hosts import gather_from_hosts
from jbatch._src.loader.placement import Sharding
from jbatch._src.loader.stream_windows import Window, WindowReader


def get_host_mesh(sharding: Sharding) -> Mesh | None:
    """Returns the mesh of a stream with `per_host=True`, or `None` if it has only one host."""
    mesh = sharding.mesh if isinstance(sharding, NamedSharding) else sharding
    if isinstance(mesh, Mesh):
        return mesh if mesh.is_multi_process else None
    if jax.process_count() > 1:
        raise ValueError(
            f"per_host=True needs the mesh of the hosts that step together, but sharding="
            f"{sharding!r}. Pass a Mesh or a NamedSharding as sharding=, or remove per_host=."
        )
    return None


def _gather_counts(mesh: Mesh, compute_count: Callable[[], int]) -> np.ndarray:
    """Returns `int32[H]`, each host's count. If one host raises, all do, so that none waits."""
    try:
        count = compute_count()
    except Exception:
        gather_from_hosts(mesh, np.array([-1], np.int32))
        raise
    counts = gather_from_hosts(mesh, np.array([count], np.int32))[:, 0]
    if counts.min() < 0:
        processes = sorted({device.process_index for device in mesh.devices.flat})
        raise RuntimeError(
            f"Process {processes[counts.argmin()]} could not read its shard. Its own error names "
            "the cause."
        )
    return counts


def share_schema(mesh: Mesh, reader: WindowReader, local_shards: Sequence[int]) -> None:
    """Reads each host's first window, and gives `reader` a schema that fits them all.

    Args:
        mesh: The devices of the hosts.
        reader: The reader of this host's shard.
        local_shards: The indices of the batches in a step that this host fills.
    """
    message = bytearray()

    def encode_message() -> int:
        reader.read_first_window()
        message.extend(pickle.dumps((list(local_shards), reader.schema, reader.paddings)))
        return len(message)

    max_length = _gather_counts(mesh, encode_message).max()
    messages = gather_from_hosts(mesh, np.frombuffer(message.ljust(max_length), np.uint8))
    shards, schemas, paddings = zip(*(pickle.loads(row.tobytes()) for row in messages), strict=True)
    if len(set().union(*shards)) < sum(map(len, shards)):
        raise ValueError(
            f"per_host=True needs each batch of a step to be on one host, but the hosts hold the "
            f"batches {list(shards)}. Divide the first axis among the hosts, or remove per_host=."
        )
    schema_by_name = {
        f"The shard of host {index}": schema for index, schema in enumerate(schemas) if schema
    }
    if schema_by_name:
        schema = merge_schemas(schema_by_name.values(), list(schema_by_name))
        reader.set_schema(schema, [padding for items in paddings for padding in items])


def iterate_in_step[B](
    mesh: Mesh,
    windows: Iterator[Window],
    iterate_steps: Callable[[Iterator[Window]], Iterator[B]],
    make_padding_step: Callable[[], B],
) -> Iterator[B]:
    """Yields this host's steps, and then padding until every host has run out.

    Each host stays a window ahead, so the hosts compare their step counts about once per window.

    Args:
        mesh: The devices of the hosts.
        windows: The windows of this host's shard.
        iterate_steps: Yields the steps of some windows.
        make_padding_step: Returns a step in which this host's batches hold only padding.
    """
    windows = (window for window in windows if window.step_count)
    queue: deque[Window] = deque()
    steps = iterate_steps(iter(queue.popleft, None))
    ready_count = 0

    def read_ahead() -> int:
        nonlocal ready_count
        window = None if queue else next(windows, None)
        if window is not None:
            queue.append(window)
            ready_count += window.step_count
        return ready_count

    while True:
        counts = _gather_counts(mesh, read_ahead)
        if not counts.any():
            return
        for _ in range(counts[counts > 0].min()):
            if ready_count:
                ready_count -= 1
                yield next(steps)
            else:
                yield make_padding_step()
