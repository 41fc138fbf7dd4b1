"""The `Source` and the `Layout` of neighbour sampling, whose examples are the seeds."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from jbatch._src.core.axes import ENDPOINTS, GRAPHS
from jbatch._src.gather.gatherer import BlockSpec
from jbatch._src.gather.memory_layout import MemoryLayout
from jbatch._src.gather.outputs import OutputSpec
from jbatch._src.graphs.batch import Batch
from jbatch._src.kernel.program import OutputKind
from jbatch._src.kernel.rows import take_rows
from jbatch._src.loader.output_rows import resolve_per_axis
from jbatch._src.loader.protocols import OutputMask, ReadRequest, RowSource
from jbatch._src.loader.sources import fingerprint_columns
from jbatch._src.loader.state import digest_arrays
from jbatch._src.neighbors.budgets import compute_capacity
from jbatch._src.neighbors.kernel import fill_by_hop
from jbatch._src.neighbors.outputs import SEEDS
from jbatch._src.neighbors.seed_order import SeedBatch
from jbatch._src.neighbors.subgraphs import Subgraph, SubgraphSampler
from jbatch._src.neighbors.threads import map_in_threads
from jbatch._src.packing.plan import Plan
from jbatch._src.sampling.budget import Budget


@dataclass(frozen=True)
class SeedSteps:
    """The seeds of consecutive steps. Iteration yields the `SeedBatch` of each bin of a step.

    Attributes:
        request: The bins of the steps.
        key: The epoch's random key.
    """

    request: ReadRequest
    key: int

    def __len__(self) -> int:
        return len(self.request.bins) // self.request.bins_per_step

    def __iter__(self) -> Iterator[list[SeedBatch]]:
        bins = self.request.bins
        bins_per_step = self.request.bins_per_step
        positions = Plan(self.request.plan_positions, bins.offsets)
        for first_bin in range(0, len(bins), bins_per_step):
            bin_indices = range(first_bin, first_bin + bins_per_step)
            yield [SeedBatch(bins[index], positions[index], self.key) for index in bin_indices]


@dataclass(eq=False)
class SeedSource(RowSource[SeedSteps]):
    """A `RowSource` of seeds.

    Attributes:
        sampler: The subgraph sampler, which has the graph and the seeds.
        get_epoch_key: Returns the random key for an epoch number.
        is_materialized: Always false, so that steps are sampled one at a time.
    """

    sampler: SubgraphSampler
    get_epoch_key: Callable[[int], int]
    is_materialized: bool = False

    def read(self, request: ReadRequest) -> Iterator[SeedSteps]:
        yield SeedSteps(request, self.get_epoch_key(request.epoch))

    def get_output_indices(
        self, bins: Plan, per: Hashable, sizes: np.ndarray | None
    ) -> tuple[np.ndarray, int]:
        resolve_per_axis(per, [SEEDS])
        return bins.ids, len(self.sampler.seeds.nodes)

    def describe(self) -> object:
        columns = self.sampler.store.columns
        seeds = self.sampler.seeds
        axis_index = columns.schema.axis_index_by_name[seeds.axis.name]
        return digest_arrays(columns.counts, seeds.nodes, np.array(axis_index))

    def compute_fingerprint(self) -> str:
        labels = self.sampler.seeds.labels
        label_digest = "" if labels is None else hashlib.sha256(labels.tobytes()).hexdigest()[:16]
        return fingerprint_columns(self.sampler.store.columns) + label_digest


class SubgraphLayout:
    """The `Layout` for a `SeedSource`. It samples in place, so that each array is written once.

    Args:
        sampler: The subgraph sampler.
        outputs: The result of `make_subgraph_outputs`.
        budget: The padded length of each axis, and its bounds by hop.
        leading_shape: The leading dimensions of every array. A step has one subgraph per entry.
        align_bins: Whether each subgraph's arrays start at aligned addresses.
        worker_count: The number of threads that make steps, or 0 for the caller's thread.

    Attributes:
        subsampled_batches: The epoch key and first plan position of each batch that was
            subsampled to fit the budget.
    """

    def __init__(
        self,
        sampler: SubgraphSampler,
        outputs: Batch,
        budget: Budget,
        leading_shape: tuple[int, ...],
        align_bins: bool,
        worker_count: int,
    ) -> None:
        self.subsampled_batches: set[tuple[int, int]] = set()
        self._sampler = sampler
        self._worker_count = worker_count
        self._capacity = compute_capacity(budget, sampler)
        self._axis_names = [*(axis.name for axis in sampler.axes), SEEDS, GRAPHS.name]
        self._memory_layout = MemoryLayout(
            outputs,
            budget,
            axis_names=self._axis_names,
            field_names=list(sampler.store.columns.schema.field_by_name),
            buffer_count=3,
            get_buffer_index=_get_buffer_index,
            leading_shape=leading_shape,
            align_bins=align_bins,
        )
        output_indices = {
            (output.axis, output.field): index
            for index, output in enumerate(self._memory_layout.outputs)
            if output.kind is OutputKind.SAMPLED
        }
        # For each axis, the indices of the outputs that the sampler itself writes.
        self._structure_indices = {}
        for axis in sampler.axes:
            keys = ("e_id", *ENDPOINTS) if axis.endpoint_axes else ("n_id",)
            self._structure_indices[axis.name] = [output_indices[axis.name, key] for key in keys]

    def get_step_bytes(self, shape: int) -> int:
        return self._memory_layout.step_bytes

    def make_blocks(self, rows: SeedSteps, shape: int, block_spec: BlockSpec) -> Iterator[Batch]:
        if self._worker_count and len(rows) > 1:
            return map_in_threads(self._make_block, rows, self._worker_count)
        return map(self._make_block, rows)

    def _make_block(self, seed_batches: list[SeedBatch]) -> Batch:
        return self._memory_layout.make_padded_block(
            lambda bin_index, arrays: self._write_subgraph(seed_batches[bin_index], arrays)
        )

    def get_output_mask(self, batch: Batch, per: Hashable) -> OutputMask:
        return OutputMask(batch.mask(SEEDS))

    def measure_batch(self, seed_batch: SeedBatch) -> tuple[dict[str, int], bool]:
        """Returns a batch's rows by budget key, and whether it is subsampled."""
        structure = self._sampler.allocate_structure(self._capacity)
        subgraph = self._sampler.sample_subgraph(seed_batch, structure, self._capacity)
        return subgraph.sizes, subgraph.is_subsampled

    def _write_subgraph(self, seed_batch: SeedBatch, arrays: list[np.ndarray]) -> list[int]:
        """Writes the real rows of every output, and returns their number on each axis."""
        structure = {
            axis: [arrays[index] for index in indices]
            for axis, indices in self._structure_indices.items()
        }
        subgraph = self._sampler.sample_subgraph(seed_batch, structure, self._capacity)
        if subgraph.is_subsampled:
            self.subsampled_batches.add((seed_batch.key, seed_batch.positions.item(0)))
        seed_count = len(seed_batch.ids)
        graph_count = self._sampler.count_graphs(seed_count)
        row_counts = subgraph.sizes | {SEEDS: seed_count, GRAPHS.name: graph_count}
        is_disjoint = self._sampler.is_disjoint
        source_rows = {axis: ids for axis, (ids, *_) in structure.items()}
        source_rows[GRAPHS.name] = np.zeros(graph_count, np.int32)
        for output, array in zip(self._memory_layout.outputs, arrays, strict=True):
            rows = array[: row_counts[output.axis]]
            match output.kind:
                case OutputKind.FIELD:
                    self._write_feature(output, source_rows[output.axis][: len(rows)], rows)
                case OutputKind.SAMPLED:
                    self._write_sample_metadata(output, seed_batch, subgraph, rows)
                case OutputKind.COUNT if output.targets == (SEEDS,):
                    rows[:] = 1 if is_disjoint else seed_count
                case OutputKind.COUNT:
                    rows[:] = subgraph.row_counts[output.targets[0]].sum(axis=1)
                case OutputKind.ID:
                    rows[:] = seed_batch.ids if is_disjoint else 0
                case OutputKind.PRESENT:
                    rows[:] = self._is_field_present(output)
        return [row_counts[axis] for axis in self._axis_names]

    def _is_field_present(self, output: OutputSpec) -> bool:
        """Returns whether the graph has the field that `output` reads."""
        assert output.field is not None
        columns = self._sampler.store.columns
        field = columns.schema.field_by_name[output.field]
        return not field.optional or bool(columns.get_presence(field)[0])

    def _write_feature(self, output: OutputSpec, indices: np.ndarray, rows: np.ndarray) -> None:
        """Writes the field's rows at `indices` to `rows`, which may have a wider dtype."""
        assert output.field is not None
        if not rows.size:
            return
        if output.fill and not self._is_field_present(output):
            rows[:] = np.frombuffer(output.fill, output.dtype).reshape(output.shape)
            return
        stored = self._sampler.adjacency.field_values[output.field]
        gathered = rows if stored.dtype == rows.dtype else np.empty(rows.shape, stored.dtype)
        row_bytes = gathered.nbytes // len(gathered)
        take_rows.call(gathered.ctypes.data, stored.ctypes.data, row_bytes, indices)
        if gathered is not rows:
            rows[:] = gathered

    def _write_sample_metadata(
        self, output: OutputSpec, seed_batch: SeedBatch, subgraph: Subgraph, rows: np.ndarray
    ) -> None:
        """Writes the real rows of a `SAMPLED` output, unless the sampler has written them."""
        labels = self._sampler.seeds.labels
        match output.field:
            case "hop" | "is_seed":
                hops = np.arange(self._sampler.hop_count + 1, dtype=np.uint8)
                values = hops if output.field == "hop" else (hops == 0).view(np.uint8)
                fill_by_hop.call(rows.ctypes.data, subgraph.row_counts[output.axis], values)
            case "id":
                rows[:] = seed_batch.ids
            case "index":
                rows[:] = subgraph.seed_rows.reshape(rows.shape)
            case "label" if labels is not None:
                rows.view(np.uint8).fill(0)
                positive_rows = rows[:, 0] if self._sampler.negative_count else rows
                positive_rows[:] = labels[seed_batch.ids]


def _get_buffer_index(output: OutputSpec) -> int:
    """Returns 0 for per-seed and per-graph outputs, 1 for the structure and 2 for features.

    A reference to the labels then keeps nothing large alive, and the structure stays small enough
    for the memory pool.
    """
    if output.axis in (SEEDS, GRAPHS.name):
        return 0
    return 2 if output.kind is OutputKind.FIELD else 1
