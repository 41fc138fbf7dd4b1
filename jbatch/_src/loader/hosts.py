"""Communication between hosts: comparing their configurations, and fetching global arrays."""

import hashlib
import json

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jbatch._src.ingest.values import to_numpy
from jbatch._src.loader.protocols import Json

_MAX_CONFIG_ENTRIES = 8


def fetch_to_host(array: jax.typing.ArrayLike) -> np.ndarray:
    """Returns all shards of `array` as one numpy array, on every host."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return multihost_utils.process_allgather(array, tiled=True)
    return to_numpy(array)


def _identity(array: jax.Array) -> jax.Array:
    return array


def gather_from_hosts(mesh: Mesh, values: np.ndarray) -> np.ndarray:
    """Returns `[H, K]`, the `[K]` `values` of each host of `mesh`, by ascending process index."""
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    rows = jax.make_array_from_callback((mesh.size, len(values)), sharding, lambda _: values[None])
    replicate = jax.jit(_identity, out_shardings=NamedSharding(mesh, PartitionSpec()))
    processes = [device.process_index for device in mesh.devices.flat]
    _, first_rows = np.unique(processes, return_index=True)
    return np.asarray(replicate(rows).addressable_data(0))[first_rows]


def assert_hosts_match(mesh: Mesh, config: Json) -> None:
    """Raises, on every host of `mesh`, unless all of them pass an equal `config`."""
    hashes = np.zeros(_MAX_CONFIG_ENTRIES, np.uint32)
    for index, value in enumerate(config.values()):
        text = json.dumps(value, sort_keys=True, default=str)
        hashes[index] = int.from_bytes(hashlib.sha256(text.encode()).digest()[:4])
    all_hashes = gather_from_hosts(mesh, hashes)
    is_mismatched = (all_hashes != hashes).any(axis=0)
    mismatches = [
        f"{name} (here {value})"
        for index, (name, value) in enumerate(config.items())
        if is_mismatched[index]
    ]
    if mismatches:
        raise ValueError(
            f"The hosts differ in {'; '.join(mismatches)}. Each host must create the same loader, "
            "with the whole dataset in the same order and the same seed, and start the same "
            "iterations. The loader selects its host's shards itself. A stream of which each host "
            "has its own shard needs per_host=True."
        )
