"""Gathers bins of examples into padded batches with the compiled kernel."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jbatch._src.columns.columns import Columns, Part, count_field_rows
from jbatch._src.columns.origin import CORRUPTION_REMEDY
from jbatch._src.core.schema import Field, Schema
from jbatch._src.gather.address_table import AddressTable, GatherInput
from jbatch._src.gather.edge_writer import EdgeWriter
from jbatch._src.gather.memory_layout import MemoryLayout
from jbatch._src.gather.outputs import OutputSpec, make_presence_outputs
from jbatch._src.kernel.gather import INVALID_INDEX, gather, gather_pairs, make_scratch
from jbatch._src.kernel.program import OutputKind
from jbatch._src.packing.plan import Plan
from jbatch._src.sampling.sizes import MAX_NODES


class BlockSpec(NamedTuple):
    """How steps are grouped into blocks.

    Attributes:
        steps: The maximum number of steps in a block.
        contiguous: Whether the steps of each array are adjacent, for a block that JAX transfers
            in one call. Otherwise each step's arrays are aligned, so that JAX need not copy them.
    """

    steps: int = 1
    contiguous: bool = False


class Gatherer[B]:
    """Gathers bins into batches of one shape.

    Outputs on the example axis and outputs on ragged axes use separate buffers, so that a
    reference to the labels does not keep the nodes and edges alive.

    Args:
        schema: The schema of the examples.
        batch: A batch with an `OutputSpec` in place of each array.
        lengths: The padded length of each axis, and `max_nodes` for dense batches.
        leading_shape: The leading dimensions of every array. A batch has one bin per entry.
        pad_first: The axes whose padding precedes the real rows.
        squeeze: The axes of length 1 that get no dimension.
        align_bins: Whether each bin starts at an aligned address, which leaves gaps.

    Attributes:
        step_bytes: The size of one batch.
    """

    def __init__(
        self,
        schema: Schema,
        batch: B,
        lengths: Mapping[str, int],
        leading_shape: tuple[int, ...] = (),
        pad_first: Collection[str] = (),
        squeeze: Collection[str] = (),
        align_bins: bool = False,
    ) -> None:
        self._arguments = (schema, batch, lengths, leading_shape, pad_first, squeeze, align_bins)
        example_axis = schema.axes[-1].name
        self._layout = MemoryLayout(
            batch,
            lengths,
            axis_names=list(schema.axis_index_by_name),
            field_names=list(schema.field_by_name),
            buffer_count=2,
            get_buffer_index=lambda output: int(output.axis == example_axis),
            leading_shape=leading_shape,
            pad_first=pad_first,
            squeeze=squeeze,
            align_bins=align_bins,
        )
        self.step_bytes = self._layout.step_bytes
        self._edge_writer = EdgeWriter(schema, self._layout.outputs) if schema.radii else None
        self._leading_shape = leading_shape
        self._slot_count = lengths[example_axis]
        self._max_nodes = lengths.get(MAX_NODES, 0)
        is_pairs = self._layout.operations["kind"] == OutputKind.PAIRS
        self._operations = self._layout.operations[~is_pairs]
        self._pair_operations = self._layout.operations[is_pairs]

    def __reduce__(self) -> tuple[Any, ...]:
        return Gatherer, self._arguments

    def gather_blocks(self, inputs: GatherInput, block_spec: BlockSpec) -> Iterator[B]:
        """Yields the batches of `inputs` in blocks, which have a leading axis of steps."""
        layout = self._layout
        total_steps = len(inputs.plan) // layout.bins_per_step
        contiguous = block_spec.contiguous
        for first_step in range(0, total_steps, block_spec.steps):
            step_count = min(block_spec.steps, total_steps - first_step)
            buffers, offsets = self._gather_steps(inputs, first_step, step_count, contiguous)
            arrays = layout.view_block(buffers, offsets, step_count, contiguous)
            yield layout.structure.unflatten(arrays)

    def gather_batch(self, table: AddressTable, plan: Plan | None = None) -> B:
        """Returns one batch with the bins of `plan`, by default all examples in one bin."""
        if plan is None:
            plan = _make_single_bin_plan(len(table.counts))
        buffers, offsets = self._gather_steps(GatherInput(table, plan), 0, 1)
        return self._layout.structure.unflatten(self._layout.view_step(buffers, offsets))

    def _gather_steps(
        self, inputs: GatherInput, first_step: int, step_count: int, contiguous: bool = False
    ) -> tuple[list[np.ndarray], tuple[int, int]]:
        """Returns new buffers that contain the steps, and the first step's byte offset in each."""
        table, plan, example_ids = inputs
        layout = self._layout
        operations = self._operations
        pair_operations = self._pair_operations
        if contiguous:
            operations = layout.make_contiguous_operations(operations, step_count)
            pair_operations = layout.make_contiguous_operations(pair_operations, step_count)
        buffers = layout.allocate_buffers(step_count)
        ragged_buffer, example_buffer = buffers
        first_bin = first_step * layout.bins_per_step
        bin_count = step_count * layout.bins_per_step
        example_count = plan.offsets.item(first_bin + bin_count) - plan.offsets.item(first_bin)
        scratch = make_scratch(
            table.counts.shape[1], table.starts.shape[1], example_count, bin_count
        )
        offsets = gather.call(
            ragged_buffer, example_buffer, scratch,
            operations, layout.axes, layout.fill_rows, layout.bins_per_step,
            table.sources, table.offset_columns, table.part_indices, table.starts, table.counts,
            example_ids, plan.ids, plan.offsets, first_bin, bin_count,
        )  # fmt: skip
        if offsets[0] == INVALID_INDEX:
            raise _make_index_error(inputs, plan.ids.item(offsets[1]))
        assert offsets[0] >= 0, "A planned bin does not fit its budget."
        if self._max_nodes:
            bounds = plan.offsets[first_bin : first_bin + bin_count + 1]
            self._check_max_nodes(inputs, plan.ids[bounds[0] : bounds[-1]])
            if len(pair_operations):
                gather_pairs.call(
                    ragged_buffer.ctypes.data + offsets[0], pair_operations, layout.fill_rows,
                    layout.bins_per_step, self._slot_count, self._max_nodes,
                    table.sources, table.offset_columns, table.part_indices, table.starts,
                    table.counts, plan.ids, bounds,
                )  # fmt: skip
        if self._edge_writer:
            arrays = layout.view_block(buffers, offsets, step_count, contiguous)
            block_shape = (step_count, *self._leading_shape)
            self._edge_writer.write_bins(arrays, block_shape, inputs, first_bin)
        return buffers, offsets

    def _check_max_nodes(self, inputs: GatherInput, indices: np.ndarray) -> None:
        """Raises `ValueError` if a graph at `indices` has more than `max_nodes` nodes."""
        node_counts = inputs.table.count_nodes(indices)
        largest_count = node_counts.max(initial=0)
        if largest_count > self._max_nodes:
            index = indices[node_counts.argmax()]
            graph_id = inputs.example_ids[index] if len(inputs.example_ids) else index
            raise ValueError(
                f"Graph {graph_id} has {largest_count} nodes, but {MAX_NODES}={self._max_nodes}. "
                f"Use {MAX_NODES} >= {largest_count}, or headroom= if a loader's transform adds "
                "nodes."
            )


def _make_index_error(inputs: GatherInput, index: int) -> ValueError:
    """Returns the error for the example at `index` in the table, whose indices are corrupt."""
    example_id = inputs.example_ids[index] if len(inputs.example_ids) else index
    example = copy_to_columns(inputs.table, np.array([index], np.int64))
    try:
        example.check_indices([example_id])
    except ValueError as error:
        return error
    # The copy truncates a 64-bit index, which can bring it into range.
    return ValueError(
        f"{example.schema.example_type_name} {example_id} has an index that exceeds int32. Its "
        f"store is corrupt. {CORRUPTION_REMEDY}"
    )


@lru_cache(maxsize=1024)
def _make_single_bin_plan(example_count: int) -> Plan:
    return Plan(np.arange(example_count), np.array([0, example_count]))


def copy_to_columns(table: AddressTable, indices: np.ndarray | None = None) -> Columns:
    """Returns a single-part copy of the examples at `indices`, by default of all examples."""
    schema = table.schema
    selection = slice(None) if indices is None else indices
    plan = None if indices is None else Plan(indices, np.array([0, len(indices)]))

    def gather_unpadded(source_table: AddressTable, outputs: Any) -> Any:
        totals = source_table.counts[selection].sum(axis=0).tolist()
        lengths = dict(zip(schema.axis_index_by_name, totals, strict=True))
        return Gatherer(schema, outputs, lengths).gather_batch(source_table, plan)

    field_outputs = {
        field.name: _make_verbatim_output(field) for field in schema.fields if not field.second_axis
    }
    values, presence = gather_unpadded(table, (field_outputs, make_presence_outputs(schema)))
    for field in schema.pair_fields:
        # With the pair count in place of the node count, the gather copies the pairs as stored.
        pair_counts = table.counts.copy()
        axis_index = schema.axis_index_by_name[field.axis]
        pair_counts[:, axis_index] = count_field_rows(field, schema, table.counts)
        pair_table = table._replace(counts=pair_counts)
        values[field.name] = gather_unpadded(pair_table, _make_verbatim_output(field))
    return Columns.from_part(schema, Part(values, presence or {}), table.counts[selection])


def _make_verbatim_output(field: Field) -> OutputSpec:
    """Returns an output that copies the rows of `field` without offsetting any indices."""
    return OutputSpec(OutputKind.FIELD, field.axis, field.dtype, field.shape, field.name)
