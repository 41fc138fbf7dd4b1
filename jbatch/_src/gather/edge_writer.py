"""Computes the edges of gathered atomic structures directly into a batch's padded arrays."""

from collections.abc import Sequence

import numpy as np

from jbatch._src.core.paths import format_path
from jbatch._src.core.radius import CELL, PBC, POSITIONS, get_edge_paths
from jbatch._src.core.schema import Schema
from jbatch._src.gather.address_table import GatherInput
from jbatch._src.gather.outputs import OutputSpec
from jbatch._src.kernel.program import OutputKind
from jbatch._src.radius.search import Edges, Structures, write_edges


class EdgeWriter:
    """Writes the real rows of the fields that have a `radius`. The gather writes their padding.

    Args:
        schema: The schema of the examples.
        outputs: The leaves of a batch. If they include edges, they must include the geometry.
    """

    def __init__(self, schema: Schema, outputs: Sequence[OutputSpec]) -> None:
        self._schema = schema
        self._outputs = outputs
        self._output_index_by_field = {
            output.field: index
            for index, output in enumerate(outputs)
            if output.kind in (OutputKind.FIELD, OutputKind.INDEX)
        }
        # For each axis with outputs, the indices of its senders, receivers and shifts, or `None`.
        self._edge_output_indices: dict[str, list[int | None]] = {}
        for axis in schema.radii:
            names = map(format_path, get_edge_paths(axis))
            indices = [
                self._output_index_by_field.get(name) if name in schema.computed_names else None
                for name in names
            ]
            if indices != [None] * len(indices):
                self._edge_output_indices[axis] = indices

    def write_bins(
        self,
        arrays: Sequence[np.ndarray],
        leading_shape: tuple[int, ...],
        inputs: GatherInput,
        first_bin: int,
    ) -> None:
        """Completes gathered arrays in place, with one neighbour search for each bin and axis.

        Args:
            arrays: An array for each of `outputs`.
            leading_shape: Their leading dimensions, with one bin per entry.
            inputs: The examples that were gathered.
            first_bin: The index in `inputs.plan` of the first bin.
        """
        if not self._edge_output_indices:
            return
        table, plan, example_ids = inputs
        axis_index_by_name = self._schema.axis_index_by_name
        positions, cell, pbc = (
            arrays[self._output_index_by_field[name]] for name in (POSITIONS, CELL, PBC)
        )
        for bin_index, position in enumerate(np.ndindex(leading_shape), first_bin):
            indices = plan.ids[plan.offsets[bin_index] : plan.offsets[bin_index + 1]]
            counts = table.counts[indices]
            structures = Structures(
                positions[position],
                counts[:, axis_index_by_name["n_node"]],
                cell[position][: len(indices)],
                pbc[position][: len(indices)],
                example_ids[indices] if len(example_ids) else indices,
            )
            for axis, output_indices in self._edge_output_indices.items():
                edges = Edges.allocate(counts[:, axis_index_by_name[axis]])
                targets = {
                    key: arrays[index][position]
                    for key, index in zip(Edges._fields, output_indices, strict=False)
                    if index is not None
                }
                adds_offsets = any(
                    index is not None and self._outputs[index].kind is OutputKind.INDEX
                    for index in output_indices
                )
                radius = self._schema.radii[axis]
                write_edges(
                    structures, *radius, edges._replace(**targets), adds_offsets=adds_offsets
                )
