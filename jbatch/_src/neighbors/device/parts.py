"""The `Layout` and the `Placement` of `sample_on_device=True`.

The layout's blocks contain only seeds. The placement transfers them and launches the sampling, so
that it runs on the caller's thread, in the same order on all hosts.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from jbatch._src.gather.gatherer import BlockSpec
from jbatch._src.graphs.batch import Batch
from jbatch._src.loader.array_sharding import StepSharding
from jbatch._src.loader.block_transfer import select_devices
from jbatch._src.loader.placement import DevicePlacement
from jbatch._src.loader.protocols import Delivery, Json, OutputMask, Placement
from jbatch._src.neighbors.device.graph import GraphTransfer
from jbatch._src.neighbors.device.program import (
    HEADER_LENGTH,
    SamplingProgram,
    make_step_function,
    measure_structure,
    write_seed_record,
)
from jbatch._src.neighbors.outputs import SEEDS
from jbatch._src.neighbors.parts import SeedSteps
from jbatch._src.neighbors.seed_order import SeedBatch
from jbatch._src.neighbors.subgraphs import SubgraphSampler
from jbatch._src.sampling.budget import Budget

# A step's overflow flags are read at least this many steps later, when it has long finished.
_FLAG_DELAY_STEPS = 256
# A training step reads one batch while the next is sampled.
_LIVE_BATCH_COUNT = 2


def check_device_options(sampler: SubgraphSampler, worker_count: int) -> None:
    """Raises `ValueError` if `sampler` or `workers=` uses an option that only the host has."""
    first_sampled_hop = min(
        (hop for hops in sampler.fanouts.values() for hop, fanout in enumerate(hops) if fanout > 0),
        default=sampler.hop_count,
    )
    is_used_by_option = {
        "links as seeds": bool(sampler.seeds.axis.endpoint_axes),
        "time_field=": bool(sampler.attributes.time_fields),
        "weight_field=": bool(sampler.attributes.weight_fields),
        "disjoint=True": sampler.is_disjoint,
        "workers=": worker_count > 0,
        # Only sampling the earlier hops again could make such a hop fit.
        "a fanout of -1 in or after a hop with a positive fanout": any(
            -1 in fanouts[first_sampled_hop:] for fanouts in sampler.fanouts.values()
        ),
    }
    for option, is_used in is_used_by_option.items():
        if is_used:
            raise ValueError(
                f"sample_on_device=True does not support {option}. Remove sample_on_device=True "
                "to sample on the host."
            )


def get_default_device() -> Any:
    """Returns the device on which JAX currently places new arrays."""
    return next(iter(jax.device_put(np.zeros(0, np.int32)).sharding.addressable_devices))


class _OverflowLog:
    """Collects the batches that were subsampled, without waiting for the devices on each step."""

    def __init__(self) -> None:
        self._headers: set[bytes] = set()
        self._pending: list[tuple[np.ndarray, jax.Array]] = []
        self._lock = threading.Lock()

    def append(self, records: np.ndarray, flags: jax.Array) -> None:
        """Logs this host's `records` of a step, and the `bool` of each batch in `flags`."""
        with self._lock:
            self._pending.append((records[..., :HEADER_LENGTH].copy(), flags))
            if len(self._pending) >= 2 * _FLAG_DELAY_STEPS:
                self._read_flags(_FLAG_DELAY_STEPS)

    def read_headers(self) -> set[bytes]:
        """Waits for all steps, and returns the header of each subsampled batch's record."""
        with self._lock:
            self._read_flags(len(self._pending))
            return set(self._headers)

    def _read_flags(self, step_count: int) -> None:
        steps = self._pending[:step_count]
        del self._pending[:step_count]
        shards_by_step = jax.device_get([_list_local_shards(flags) for _, flags in steps])
        for (headers, _), shards in zip(steps, shards_by_step, strict=True):
            is_subsampled = np.concatenate([np.atleast_1d(shard) for shard in shards], axis=-1)
            subsampled_headers = headers.reshape(-1, HEADER_LENGTH)[is_subsampled.ravel()]
            self._headers.update(map(np.ndarray.tobytes, subsampled_headers))


def _list_local_shards(flags: jax.Array) -> list[jax.Array]:
    """Returns this host's distinct shards of `flags`, in order along the last axis."""
    shard_by_start = {
        (shard.index[-1].start or 0) if shard.index else 0: shard.data
        for shard in flags.addressable_shards
    }
    return [shard_by_start[start] for start in sorted(shard_by_start)]


class DeviceSubgraphLayout:
    """The `Layout` for a `SeedSource`, whose blocks are the seed records that `sample_step` takes.

    Args:
        sampler: The host's sampler, which has the graph, the seeds and the fanouts.
        outputs: The result of `make_subgraph_outputs`.
        budget: The padded length of each axis, and its bounds by hop.
        placement: The `DevicePlacement` of the devices that sample.

    Attributes:
        program: The static description of the sampling.
    """

    def __init__(
        self, sampler: SubgraphSampler, outputs: Batch, budget: Budget, placement: Placement
    ) -> None:
        assert isinstance(placement, DevicePlacement)
        self.program = SamplingProgram.from_sampler(sampler, outputs, budget)
        self._hop_keys = sampler.hop_keys
        self._record_length = HEADER_LENGTH + sampler.batch_size
        self._block_shape = (1, *placement.leading_shape, self._record_length)
        self._overflow_log = _OverflowLog()
        step_sharding = placement.step_sharding
        transfer = GraphTransfer(sampler, self.program.field_names, step_sharding)
        records = step_sharding.get_array_sharding((), self._block_shape[1:])
        record_sharding = records.sharding if step_sharding.is_committed else None
        # Compiled ahead of time, so that its memory is known, and so that no mesh or other context
        # of the caller's compiles it again.
        with select_devices(step_sharding), jax.disable_jit(False):
            lowered = make_step_function(self.program, step_sharding).lower(
                transfer.get_abstract_graph(),
                jax.ShapeDtypeStruct(records.global_shape, np.int32, sharding=record_sharding),
            )
            self._sample_step = lowered.compile()
            memory = self._sample_step.memory_analysis()
            output_bytes = _LIVE_BATCH_COUNT * memory.output_size_in_bytes
            transfer.check_memory(memory.temp_size_in_bytes + output_bytes)
            self._graph = transfer.put_graph()

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError(
            "A loader with sample_on_device=True cannot be pickled. Create one in each process."
        )

    @property
    def subsampled_batches(self) -> set[bytes]:
        """An entry for each batch that was subsampled to fit. Reading it waits for the devices."""
        return self._overflow_log.read_headers()

    def get_step_bytes(self, shape: int) -> int:
        return 4 * int(np.prod(self._block_shape))

    def make_blocks(self, rows: SeedSteps, shape: int, block_spec: BlockSpec) -> Iterator[Any]:
        for seed_batches in rows:
            records = np.empty((len(seed_batches), self._record_length), np.int32)
            for seed_batch, record in zip(seed_batches, records, strict=True):
                write_seed_record(seed_batch, record)
            yield records.reshape(self._block_shape)

    def get_output_mask(self, batch: Batch, per: Hashable) -> OutputMask:
        return OutputMask(batch.mask(SEEDS))

    def sample_step(self, block: np.ndarray, device_records: jax.Array) -> Batch:
        """Launches the sampling of the one step of `block`, which `device_records` is a copy of."""
        # The features and their padding may hold NaN.
        with jax.debug_nans(False), jax.debug_infs(False):
            batch, flags = self._sample_step(self._graph, device_records)
        self._overflow_log.append(block, flags)
        return batch

    def measure_batch(self, seed_batch: SeedBatch) -> tuple[dict[str, int], bool]:
        """Returns a batch's rows by budget key, and whether it is subsampled, from one device."""
        record = np.empty(self._record_length, np.int32)
        write_seed_record(seed_batch, record)
        graph = jax.tree.map(lambda array: array.addressable_data(0), self._graph)
        (device,) = graph.seed_nodes.devices()
        with select_devices(StepSharding.from_device(device)):
            hop_stops, is_subsampled = jax.device_get(
                measure_structure(self.program, graph, record)
            )
        sizes = {name: int(stops[-1]) for name, stops in hop_stops.items()}
        for key, (axis, hop) in self._hop_keys.items():
            sizes[key] = int(hop_stops[axis.name][hop])
        return sizes, bool(is_subsampled)


class SamplingPlacement:
    """A `Placement` that transfers the blocks of `layout` with `placement`, and samples them."""

    prefers_aligned_shards = False

    def __init__(self, placement: Placement, layout: DeviceSubgraphLayout) -> None:
        self.stack = placement.stack
        self.devices = placement.devices
        self.local_shards = placement.local_shards
        self.leading_shape = placement.leading_shape
        self._placement = placement
        self._layout = layout

    def make_delivery(self, step_bytes: int, step_count: int) -> Delivery:
        delivery = self._placement.make_delivery(step_bytes, 1)
        sample_step = self._layout.sample_step
        return delivery._replace(
            unstack=lambda block: map(partial(sample_step, block), delivery.unstack(block))
        )

    def place_single_step(self, block: Any) -> Any:
        return self._layout.sample_step(block, self._placement.place_single_step(block))

    def check_shapes(self, blocks: Iterable[Any]) -> None:
        self._placement.check_shapes(blocks)

    def assert_hosts_match(self, get_config: Callable[[], Json]) -> None:
        # A block of seeds does not show the arrays of a batch.
        outputs = self._layout.program.outputs
        fills = [(output.field, output.fill.hex()) for output in outputs]
        self._placement.assert_hosts_match(
            lambda: {**get_config(), "their features or fill": fills}
        )
