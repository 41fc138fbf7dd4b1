"""The output specs and the gatherer for a batch of graphs."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jbatch._src.core.axes import GRAPHS, AxisKind, map_types
from jbatch._src.core.paths import format_path
from jbatch._src.core.schema import Schema
from jbatch._src.core.trees import remove_leaves
from jbatch._src.gather.gatherer import Gatherer
from jbatch._src.gather.outputs import (
    Fill,
    OutputSpec,
    make_field_outputs,
    make_ids_output,
    make_presence_outputs,
)
from jbatch._src.graphs.batch import Batch, BatchMetadata
from jbatch._src.kernel.program import OutputKind, PaddingMode
from jbatch._src.sampling.sizes import MAX_NODES

_CELL = "globals.cell"
# Graphs with these fields and row shapes are atomic structures, as `from_atoms` creates them.
_ATOMIC_ROW_SHAPES = {
    "nodes.positions": (3,),
    "edges.shift": (3,),
    _CELL: (3, 3),
    "globals.pbc": (3,),
}


def make_graph_outputs(schema: Schema, fill: Fill | None = None) -> dict[str, OutputSpec]:
    """Returns the output spec of each field and ragged axis in `schema.tree`, by name."""
    outputs = make_field_outputs(schema, fill)
    for axis in schema.axes[:-1]:
        outputs[axis.name] = OutputSpec(
            OutputKind.COUNT,
            GRAPHS.name,
            targets=(axis.name,),
            padding_mode=PaddingMode.PADDING_COUNT,
        )
    return outputs


def _ensure_leaf(tree: Any, axis: str) -> Any:
    """Returns `tree`, or a zero-width placeholder on `axis` if `tree` has no leaves."""
    # `Batch`, and jraph's models and masks, read the padded length of an axis from an array.
    if jax.tree.leaves(tree):
        return tree
    return OutputSpec(OutputKind.FIELD, axis, np.dtype(np.float32), (0,))


def make_graph_gatherer(
    schema: Schema,
    budget: Mapping[str, int],
    leading_shape: tuple[int, ...] = (),
    fill: Fill | None = None,
    align_bins: bool = False,
) -> Gatherer[Batch]:
    """Returns a gatherer that pads graphs into a `Batch`.

    Args:
        schema: The axes, fields and tree structure of the graphs.
        budget: The padded length of each axis, and optionally `max_nodes`.
        leading_shape: The step and device axes that precede the padded axis of each array.
        fill: Padding values by field name. Other fields are padded with 0.
        align_bins: Whether each bin's slice of an array starts at an aligned address.
    """
    outputs = make_graph_outputs(schema, fill)
    is_atomic = all(
        name in outputs and outputs[name].shape == row_shape
        for name, row_shape in _ATOMIC_ROW_SHAPES.items()
    )
    if is_atomic and not outputs[_CELL].fill:
        # Models invert the cell and divide by its volume, so it must not be singular.
        outputs[_CELL] = outputs[_CELL].with_fill(np.eye(3))
    extras_fields = {
        field.name: field for field in schema.fields if schema.is_off_default_axis(field)
    }
    spec_by_name = {format_path(spec.path): spec for spec in schema.field_specs}
    graph = jax.tree.map(outputs.__getitem__, remove_leaves(schema.tree, extras_fields))
    nodes = map_types(
        schema.axes,
        AxisKind.NODE,
        lambda axis: _ensure_leaf(axis.select_type(graph.nodes), axis.name),
    )
    extra_counts = {
        axis.name: outputs[axis.name] for axis in schema.axes if axis.kind is AxisKind.EXTRA
    }
    extras: dict[str, dict[str, OutputSpec]] = {axis: {} for axis in extra_counts}
    for name in extras_fields:
        group, key = spec_by_name[name].extras_keys
        if key in extras.setdefault(group, {}):
            raise ValueError(f"Two fields on {group} are both named {key!r}. Rename one of them.")
        extras[group][key] = outputs[name]
    output_tree = Batch(
        graph=graph._replace(nodes=nodes),
        ids=make_ids_output(schema),
        extras={axis: _ensure_leaf(fields, axis) for axis, fields in extras.items()} or None,
        extra_counts=extra_counts or None,
        declared=BatchMetadata.from_field_specs(schema.field_specs, budget.get(MAX_NODES)),
        presence=make_presence_outputs(schema),
    )
    return Gatherer(schema, output_tree, budget, leading_shape, align_bins=align_bins)
