"""The JAX function that turns a step's seeds into its padded `Batch`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jbatch._src.core.axes import GRAPHS
from jbatch._src.gather.outputs import OutputSpec
from jbatch._src.graphs.batch import Batch
from jbatch._src.kernel.program import OutputKind, PaddingMode
from jbatch._src.loader.array_sharding import StepSharding
from jbatch._src.neighbors.device.graph import DeviceGraph
from jbatch._src.neighbors.device.selection import scale_integers
from jbatch._src.neighbors.device.structure import (
    AxisLimits,
    Structure,
    check_row_count,
    sample_structure,
)
from jbatch._src.neighbors.outputs import SEEDS
from jbatch._src.neighbors.seed_order import SeedBatch
from jbatch._src.neighbors.subgraphs import SubgraphSampler
from jbatch._src.sampling.budget import Budget

# The seeds of a batch are transferred as one `int32[HEADER_LENGTH + B]` record: the two halves of
# the epoch's key, the first seed's position in the epoch, and the seeds' indices, padded with -1.
HEADER_LENGTH = 3


def write_seed_record(seed_batch: SeedBatch, record: np.ndarray) -> None:
    """Writes `seed_batch` to `record`, `int32[HEADER_LENGTH + B]`."""
    record[:2].view(np.uint32)[:] = divmod(seed_batch.key, 2**32)
    record[2] = seed_batch.positions[:1].sum()
    record[HEADER_LENGTH:] = -1
    record[HEADER_LENGTH:][: len(seed_batch.ids)] = seed_batch.ids


@dataclass(frozen=True)
class SamplingProgram:
    """Everything that sampling a batch depends on, other than arrays. It is hashable.

    Attributes:
        axes: The static sizes of every node axis and edge axis.
        seed_axis: The name of the seeds' node axis.
        slot_count: The number of graph slots.
        outputs: The spec of each array of a batch.
        tree_structure: The tree structure of a batch.
        absent_fields: The names of the optional fields that the graph is missing.
    """

    axes: tuple[AxisLimits, ...]
    seed_axis: str
    slot_count: int
    outputs: tuple[OutputSpec, ...]
    tree_structure: Any
    absent_fields: frozenset[str]

    @classmethod
    def from_sampler(
        cls, sampler: SubgraphSampler, outputs: Batch, budget: Budget
    ) -> SamplingProgram:
        """Returns the program that fills `outputs`, the result of `make_subgraph_outputs`."""
        assert outputs.declared is not None
        bounds = outputs.declared.hops
        assert bounds is not None
        adjacency = sampler.adjacency
        axes = []
        for axis in sampler.axes:
            length = budget[axis.name]
            check_row_count(length, axis.name)
            capacities = tuple(
                bounds.get_length(axis, hop, length) - (not axis.endpoint_axes)
                for hop in range(sampler.hop_count + 1)
            )
            fanouts = []
            if axis.endpoint_axes:
                max_degree = int(np.diff(adjacency.csc_indices[axis.name].offsets).max(initial=0))
                fanouts = [min(fanout, max_degree) for fanout in sampler.fanouts[axis.name]]
                fanouts += [0] * (sampler.hop_count - len(fanouts))
            graph_size = adjacency.sizes[axis.name]
            axes.append(AxisLimits(axis, graph_size, length, capacities, tuple(fanouts)))
        columns = sampler.store.columns
        absent_fields = frozenset(
            field.name for field in columns.schema.fields if not columns.get_presence(field)[0]
        )
        leaves, structure = jax.tree.flatten(outputs)
        seed_axis = sampler.seeds.axis.name
        return cls(tuple(axes), seed_axis, budget.n_graph, tuple(leaves), structure, absent_fields)

    @property
    def field_names(self) -> set[str]:
        """The names of the fields whose rows are gathered."""
        names = {str(output.field) for output in self.outputs if output.kind is OutputKind.FIELD}
        return names - self.absent_fields

    def sample_structure(self, graph: DeviceGraph[jax.Array], record: jax.Array) -> Structure:
        """Returns the nodes and edges for one record of seeds."""
        seed_ids = record[HEADER_LENGTH:]
        key_data = jax.lax.bitcast_convert_type(record[:2], jnp.uint32)
        epoch_key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        # The parts of a bin that is split across devices use the key of the whole bin.
        key = jax.random.fold_in(epoch_key, record[2] // len(seed_ids))
        seed_nodes = jnp.where(seed_ids >= 0, graph.seed_nodes.take(seed_ids, mode="clip"), -1)
        return sample_structure(self.axes, graph.indices, self.seed_axis, seed_nodes, key)

    def make_batch(
        self, graph: DeviceGraph[jax.Array], record: jax.Array
    ) -> tuple[Batch, jax.Array]:
        """Returns the batch for one record of seeds, and whether it was subsampled."""
        structure = self.sample_structure(graph, record)
        writer = _OutputWriter(self, graph, structure, record[HEADER_LENGTH:])
        batch = self.tree_structure.unflatten(map(writer.make_output, self.outputs))
        return batch, structure.is_subsampled


class _OutputWriter:
    """Makes the arrays of a batch from the sampled `structure` and `seed_ids`, `int32[B]`."""

    def __init__(
        self,
        program: SamplingProgram,
        graph: DeviceGraph[jax.Array],
        structure: Structure,
        seed_ids: jax.Array,
    ) -> None:
        self._absent_fields = program.absent_fields
        self._graph = graph
        self._structure = structure
        self._seed_ids = seed_ids
        self._lengths = {limits.axis.name: limits.length for limits in program.axes}
        self._lengths |= {SEEDS: len(seed_ids), GRAPHS.name: program.slot_count}
        seed_count = (seed_ids >= 0).sum(dtype=jnp.int32)
        self._counts = {name: stops[-1] for name, stops in structure.hop_stops.items()}
        self._counts |= {SEEDS: seed_count, GRAPHS.name: jnp.minimum(seed_count, 1)}

    def make_output(self, output: OutputSpec) -> jax.Array:
        """Returns the padded array that `output` describes."""
        dtype = jax.dtypes.canonicalize_dtype(output.dtype)
        rows = jnp.arange(self._lengths[output.axis], dtype=jnp.int32)
        padding_indices = rows - self._counts[output.axis]
        padding = self._make_padding(output, padding_indices).astype(dtype)
        if output.field in self._absent_fields:
            return jnp.broadcast_to(padding, (len(rows), *output.shape))
        is_real = (padding_indices < 0).reshape(len(rows), *[1] * len(output.shape))
        return jnp.where(is_real, self._make_values(output, rows).astype(dtype), padding)

    def _make_values(self, output: OutputSpec, rows: jax.Array) -> jax.Array:
        """Returns an array that broadcasts to the output, and that has its real rows."""
        arrays = self._structure.arrays.get(output.axis, {})
        match output.kind, output.field:
            case OutputKind.FIELD, str(name):
                ids = arrays.get("n_id", arrays.get("e_id", jnp.zeros_like(rows)))
                return self._graph.fields[name].take(ids, axis=0, mode="clip")
            case OutputKind.COUNT, _:
                return self._counts[output.targets[0]]
            case OutputKind.ID, _:
                return jnp.zeros((), jnp.int32)
            case OutputKind.PRESENT, _:
                return jnp.ones((), bool)
            case _, "hop":
                return (rows[:, None] >= self._structure.hop_stops[output.axis]).sum(axis=1)
            case _, "is_seed":
                return rows < self._structure.hop_stops[output.axis][0]
            case _, "id":
                return self._seed_ids
            case _, "index":
                return self._structure.seed_rows
            case _, "label" if self._graph.labels is not None:
                return self._graph.labels.take(self._seed_ids, axis=0, mode="clip")
        return arrays[str(output.field)]

    def _make_padding(self, output: OutputSpec, padding_indices: jax.Array) -> jax.Array:
        """Returns an array that broadcasts to the output, and that has its padding rows.

        Args:
            output: The spec of the output.
            padding_indices: `int32[length]`, each row's index counted from the first padding row.
        """
        if output.padding_mode is PaddingMode.ZERO:
            return jnp.zeros((), jnp.int32)
        if output.padding_mode is PaddingMode.FILL:
            return jnp.asarray(np.frombuffer(output.fill, output.dtype).reshape(output.shape))
        (target,) = output.targets
        first_row = self._counts[target]
        target_padding = self._lengths[target] - first_row
        if output.padding_mode is PaddingMode.PADDING_COUNT:
            return jnp.where(padding_indices == 0, target_padding, 0)
        if output.padding_mode is PaddingMode.FIRST:
            return first_row
        own_padding = len(padding_indices) - self._counts[output.axis]
        return first_row + scale_integers(padding_indices.clip(0), target_padding, own_padding)


def _make_step(program: SamplingProgram, graph: DeviceGraph[jax.Array], records: jax.Array) -> Any:
    """Returns `program.make_batch` for each of `records`, with their leading axes."""
    leading_shape = records.shape[:-1]
    batch_count = math.prod(leading_shape)
    make_batch = partial(program.make_batch, graph)
    if batch_count == 1:
        outputs = jax.tree.map(lambda array: array[None], make_batch(records.ravel()))
    else:  # Unlike `vmap`, this needs the temporary memory of only one batch.
        outputs = jax.lax.map(make_batch, records.reshape(batch_count, -1))
    return jax.tree.map(lambda array: array.reshape(leading_shape + array.shape[1:]), outputs)


@lru_cache(maxsize=32)
def make_step_function(program: SamplingProgram, step_sharding: StepSharding) -> Any:
    """Returns a jitted function from a graph and a step's records to the results of `make_batch`.

    Each device samples its own batches from its copy of the graph, without communication.
    """
    make_step: Callable[..., Any] = partial(_make_step, program)
    sharding = step_sharding.sharding
    if not isinstance(sharding, NamedSharding):
        return jax.jit(make_step)
    make_step = jax.shard_map(
        make_step,
        mesh=sharding.mesh,
        in_specs=(PartitionSpec(), sharding.spec),
        out_specs=sharding.spec,
        check_vma=False,
    )
    return jax.jit(make_step, out_shardings=sharding)


@partial(jax.jit, static_argnums=0)
def measure_structure(
    program: SamplingProgram, graph: DeviceGraph[jax.Array], record: jax.Array
) -> tuple[dict[str, jax.Array], jax.Array]:
    """Returns the `hop_stops` and `is_subsampled` of the structure for one record of seeds."""
    structure = program.sample_structure(graph, record)
    return structure.hop_stops, structure.is_subsampled
