"""The output specs of a batch of sampled subgraphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jbatch._src.core.axes import ENDPOINTS, GRAPHS, Axis, AxisKind, map_types
from jbatch._src.core.dtypes import INDEX_DTYPE
from jbatch._src.core.paths import get_extras_key, matches_path
from jbatch._src.core.schema import Field, FieldSpec, Schema
from jbatch._src.core.trees import remove_leaves
from jbatch._src.formats.pyg.attribute_names import LINK_ATTRIBUTE_PATTERN
from jbatch._src.gather.outputs import Fill, OutputSpec, make_field_outputs, make_ids_output
from jbatch._src.graphs.batch import Batch, BatchMetadata
from jbatch._src.graphs.hops import HopBounds
from jbatch._src.ingest.options import to_name_tuple
from jbatch._src.kernel.program import OutputKind, PaddingMode
from jbatch._src.neighbors.seeds import Seeds

SEEDS = "n_seed"
HOP_DTYPE = np.dtype(np.int8)
_BOOL_DTYPE = np.dtype(bool)
# The dtype and padding value of each array that sampling adds to the node and edge features.
_ADDED_ARRAYS: dict[AxisKind, dict[str, tuple[np.dtype, int]]] = {
    AxisKind.NODE: {
        "n_id": (INDEX_DTYPE, -1),
        "is_seed": (_BOOL_DTYPE, False),
        "hop": (HOP_DTYPE, -1),
    },
    AxisKind.EDGE: {"e_id": (INDEX_DTYPE, -1), "hop": (HOP_DTYPE, -1)},
}


def select_features(schema: Schema, features: bool | Sequence[str]) -> tuple[Field, ...]:
    """Returns the fields of `schema` that the `features` option selects."""
    fields = [field for field in schema.fields if not field.is_endpoint]
    if not isinstance(features, bool | np.bool_):
        names = to_name_tuple(features)
        for name in names:
            if not any(matches_path(name, field.path) for field in fields):
                raise ValueError(
                    f"features= names an unknown field {name!r}. The fields are "
                    f"{[field.name for field in fields]}."
                )
        fields = [
            field for field in fields if any(matches_path(name, field.path) for name in names)
        ]
    elif not features:
        return ()
    else:  # The links of a PyG link split are seeds, not features.
        fields = [
            field
            for field in fields
            if not LINK_ATTRIBUTE_PATTERN.match(field.axis.removeprefix("n_"))
        ]
    for field in fields:
        axis = schema.axes[schema.axis_index_by_name[field.axis]]
        if field.targets or field.second_axis or axis.kind is AxisKind.EXTRA:
            referenced_axes = ", ".join(field.targets) or field.second_axis or field.axis
            raise ValueError(
                f"{field.name} refers to rows of {referenced_axes} that a sampled subgraph may "
                "not contain. List the other fields in features=."
            )
    return tuple(fields)


def make_subgraph_outputs(
    schema: Schema,
    fields: Sequence[Field],
    seeds: Seeds,
    negatives: int,
    fill: Fill | None,
    hops: HopBounds,
) -> Batch:
    """Returns a batch with an `OutputSpec` in place of each array.

    The `field` of an `OutputKind.SAMPLED` output is its key in the batch, such as `"hop"`.

    Args:
        schema: The schema of the graph.
        fields: The fields to gather.
        seeds: The seed nodes or links.
        negatives: The number of negative samples per link.
        fill: The padding value of some of `fields`, by name.
        hops: The padded lengths up to each hop.
    """
    axes = [axis for axis in schema.axes if axis.kind in _ADDED_ARRAYS]
    outputs = _make_feature_outputs(schema, fields, fill)
    extras = {SEEDS: _make_seed_outputs(seeds, negatives)}
    for field in filter(schema.is_off_default_axis, fields):
        extras.setdefault(field.axis, {})[get_extras_key(field.path)] = outputs.pop(field.name)
    tree = remove_leaves(schema.tree, schema.field_by_name.keys() - outputs.keys())

    def make_features(field_names: Any, kind: AxisKind) -> Any:
        features = jax.tree.map(outputs.get, field_names)
        return map_types(
            axes, kind, lambda axis: _add_sampled_outputs(axis.select_type(features), axis)
        )

    def make_counts(kind: AxisKind) -> Any:
        return map_types(axes, kind, lambda axis: _make_count_output(axis.name))

    def make_endpoints(endpoint: str) -> Any:
        return map_types(axes, AxisKind.EDGE, lambda axis: _make_endpoint_output(axis, endpoint))

    graph = tree._replace(
        nodes=make_features(tree.nodes, AxisKind.NODE),
        edges=make_features(tree.edges, AxisKind.EDGE),
        globals=jax.tree.map(outputs.get, tree.globals),
        n_node=make_counts(AxisKind.NODE),
        n_edge=make_counts(AxisKind.EDGE),
        **{endpoint: make_endpoints(endpoint) for endpoint in ENDPOINTS},
    )
    paths = {field.path for field in fields}
    field_specs = [spec for spec in schema.field_specs if spec.path in paths]
    field_specs.append(FieldSpec(("globals", "index"), SEEDS, seeds.targets, False))
    presence = {
        field.name: OutputSpec(OutputKind.PRESENT, GRAPHS.name, _BOOL_DTYPE, field=field.name)
        for field in fields
        if field.optional
    }
    metadata = BatchMetadata.from_field_specs(tuple(field_specs))
    assert metadata is not None
    return Batch(
        graph,
        make_ids_output(schema),
        extras,
        {SEEDS: _make_count_output(SEEDS)},
        replace(metadata, hops=hops),
        presence or None,
    )


def _make_feature_outputs(
    schema: Schema, fields: Sequence[Field], fill: Fill | None
) -> dict[str, OutputSpec]:
    """Returns the output of each of `fields`, by name."""
    all_outputs = make_field_outputs(schema, fill)
    outputs = {field.name: all_outputs[field.name] for field in fields}
    for name in fill or ():
        field_name = schema.find_field(name, "fill=").name
        if field_name not in outputs:
            raise ValueError(
                f"fill= has a value for {field_name}, which features= does not select. Add the "
                "field to features=, or remove it from fill=."
            )
    return outputs


def _make_count_output(axis_name: str) -> OutputSpec:
    return OutputSpec(
        OutputKind.COUNT, GRAPHS.name, targets=(axis_name,), padding_mode=PaddingMode.PADDING_COUNT
    )


def _make_endpoint_output(edge_axis: Axis, endpoint: str) -> OutputSpec:
    node_axis = edge_axis.endpoint_axes[ENDPOINTS.index(endpoint)]
    return OutputSpec(
        OutputKind.SAMPLED,
        edge_axis.name,
        field=endpoint,
        targets=(node_axis,),
        padding_mode=PaddingMode.SPREAD,
    )


def _add_sampled_outputs(features: Any, axis: Axis) -> dict[str, Any]:
    """Returns a dict of the feature outputs on `axis` and the outputs that sampling adds."""
    added_outputs = {
        key: OutputSpec(OutputKind.SAMPLED, axis.name, dtype, field=key).with_fill(fill)
        for key, (dtype, fill) in _ADDED_ARRAYS[axis.kind].items()
    }
    if not jax.tree.leaves(features):
        return added_outputs
    if type(features) is not dict or not all(isinstance(key, str) for key in features):
        features = {"features": features}
    conflicts = sorted(features.keys() & added_outputs.keys())
    if conflicts:
        raise ValueError(
            f"The graph has a field {conflicts[0]!r} on {axis.name}, but sampling adds an array "
            "with that name. Rename the field, or list the other fields in features=."
        )
    return features | added_outputs


def _make_seed_outputs(seeds: Seeds, negatives: int) -> dict[str, OutputSpec]:
    """Returns the outputs on the seed axis, by key."""
    candidate_shape = (1 + negatives,) if negatives else ()
    outputs = {
        "id": OutputSpec(OutputKind.SAMPLED, SEEDS, field="id").with_fill(-1),
        "index": OutputSpec(
            OutputKind.SAMPLED,
            SEEDS,
            shape=(*candidate_shape, 2) if seeds.axis.endpoint_axes else (),
            field="index",
            targets=seeds.targets,
            padding_mode=PaddingMode.FIRST,
        ),
    }
    if seeds.labels is not None:
        shape = (*candidate_shape, *seeds.labels.shape[1:])
        outputs["label"] = OutputSpec(OutputKind.SAMPLED, SEEDS, seeds.labels.dtype, shape, "label")
    return outputs
