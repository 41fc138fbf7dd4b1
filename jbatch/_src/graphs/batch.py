"""A padded batch of graphs and the masks derived from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jraph import GraphsTuple

from jbatch._src.core.axes import (
    FEATURE_PARTS,
    GRAPHS,
    SIZE_PARTS,
    Axis,
    AxisKind,
    get_default_axis,
    infer_graph_axes,
    map_types,
)
from jbatch._src.core.dtypes import Array
from jbatch._src.core.export import export_pytree_node, make_indices
from jbatch._src.core.paths import PAIRS, convert_key_path, format_path, resolve_path
from jbatch._src.core.schema import FieldSpec
from jbatch._src.graphs.batch_pytree import register_batch_pytree
from jbatch._src.graphs.hops import HopBounds, trim_to_hops
from jbatch._src.graphs.merge_types import TypeMerger
from jbatch._src.graphs.unpadding import GraphSlicer, unpad_outputs


def get_array_namespace(*arrays: Array) -> ModuleType:
    """Returns numpy if all `arrays` are numpy arrays, to avoid compilation, else `jax.numpy`."""
    return np if all(isinstance(array, np.ndarray) for array in arrays) else jax.numpy


@partial(jax.jit, static_argnums=1)
def _compute_segment_ids(counts: jax.Array, length: int) -> jax.Array:
    """Returns `int32[..., length]`, each row's graph slot, from `int32[..., G]` row counts."""
    if counts.ndim > 1:
        return jax.vmap(lambda step_counts: _compute_segment_ids(step_counts, length))(counts)
    # Unlike `jax.numpy.repeat`, this works on a mesh with explicit axes.
    boundaries = jax.numpy.zeros(length, np.int32).at[counts.cumsum()].add(1, mode="drop")
    return boundaries.cumsum(dtype=np.int32)


@jax.tree_util.register_static
@dataclass(frozen=True)
class BatchMetadata:
    """The static part of a batch. It contains no arrays.

    Attributes:
        fields: The specs of the fields whose tree position does not fully describe them.
        max_nodes: The width of dense arrays, or `None` if the budget does not set one.
        hops: The padded lengths up to each hop, in a batch from `NeighborLoader`.
    """

    fields: tuple[FieldSpec, ...]
    max_nodes: int | None = None
    hops: HopBounds | None = None

    @classmethod
    def from_field_specs(
        cls, fields: tuple[FieldSpec, ...], max_nodes: int | None = None
    ) -> BatchMetadata | None:
        """Returns the metadata, or `None` if there are no `fields` and no `max_nodes`."""
        # Omit dtypes: the arrays carry them, and JAX decides which changes need recompilation.
        fields = tuple(spec._replace(row_type=None) for spec in fields)
        return cls(fields, max_nodes) if fields or max_nodes else None

    def find_optional_field(self, name: str) -> FieldSpec:
        """Returns the spec of the optional field that matches the user-supplied `name`."""
        spec_by_path = {spec.path: spec for spec in self.fields if spec.optional}
        if not spec_by_path:
            raise ValueError(
                f"present({name!r}) needs optional= to name it. No field is optional. A field that "
                "is absent from every example is omitted, so read or concat all splits together "
                "and split them afterwards."
            )
        path = resolve_path(name, spec_by_path, "present() takes a field of optional=, but")
        return spec_by_path[path]


export_pytree_node(BatchMetadata, FieldSpec, HopBounds)


@register_batch_pytree
class Batch(NamedTuple):
    """Graphs padded to one shape. It is a pytree whose static part is equal across batches.

    Masks are computed from `ids` and the sizes, in numpy or under `jit`, `vmap` and
    `shard_map`. They keep any leading device or step axes. `True` means real data. For
    heterogeneous graphs the node and edge properties are dicts by type. A loader's numpy batches
    are views of a block of about 2 MB, so copy any batch that you retain for a long time.

    Attributes:
        graph: A `jraph.GraphsTuple`: the real graphs, one padding graph with all padding
            nodes and edges, then empty graphs.
        ids: `int32[G]`, each graph's index in the dataset, and -1 on padding.
        extras: The fields on extra axes, as `extras[axis][name]`, or `None`.
        extra_counts: `int32[G]` by extra axis, the rows of each graph slot, or `None`.
        declared: Static metadata (the field specs and `max_nodes`), or `None`.
        presence: `bool[G]` by optional field, whether each graph has a value, or `None`.
            `present` expands it to rows.

    Examples:
        >>> graphs = [{"num_nodes": 2}, {"num_nodes": 1}]
        >>> batch = jbatch.collate(graphs, jbatch.Budget(n_node=5, n_edge=1, n_graph=3))
        >>> batch.ids, batch.node_graph
        (array([ 0,  1, -1], dtype=int32), array([0, 0, 1, 2, 2], dtype=int32))
        >>> batch.node_mask
        array([ True,  True,  True, False, False])
    """

    graph: GraphsTuple
    ids: Array
    extras: dict[str, Any] | None = None
    extra_counts: dict[str, Array] | None = None
    declared: BatchMetadata | None = None
    presence: dict[str, Array] | None = None

    @property
    def graph_mask(self) -> Array:
        """`bool[G]`, `True` for real graphs."""
        return self.ids >= 0

    @property
    def node_mask(self) -> Array:
        """`bool[N]`, `True` for real nodes."""
        return self.mask("n_node")

    @property
    def edge_mask(self) -> Array:
        """`bool[E]`, `True` for real edges."""
        return self.mask("n_edge")

    @property
    def node_graph(self) -> Array:
        """`int32[N]`, the graph slot of each node. Padding nodes belong to the padding graph."""
        return self.graph_of("n_node")

    @property
    def max_nodes(self) -> int | None:
        """The budget's static limit on nodes per graph, or `None`: the width of dense arrays."""
        return self.declared.max_nodes if self.declared else None

    @property
    def pairs(self) -> dict[str, Array]:
        """The fields on pairs of nodes, by name, each `[G, max_nodes, max_nodes, ...]`.

        A graph's values are at `[slot, :n, :n]`. Other entries are zero, or the `fill=` value.

        Examples:
            >>> graph = {"num_nodes": 2, "hops": [[0, 1], [1, 0]]}
            >>> budget = jbatch.Budget(n_node=4, n_edge=0, n_graph=2, max_nodes=3)
            >>> batch = jbatch.collate([graph], budget, axes={"hops": ("n_node", "n_node")})
            >>> batch.pairs["hops"][0].tolist()
            [[0, 1, 0], [1, 0, 0], [0, 0, 0]]
        """
        return (self.extras or {}).get(PAIRS, {})

    @property
    def ragged_axes(self) -> dict[str, Axis]:
        """The axes other than `"n_graph"`, by name."""
        axes = {axis.name: axis for axis in infer_graph_axes(self.graph.n_node, self.graph.n_edge)}
        return axes | {name: Axis(name, AxisKind.EXTRA) for name in self.extra_counts or ()}

    @property
    def axes(self) -> list[str]:
        """The names of the axes, `"n_graph"` last."""
        return [*self.ragged_axes, GRAPHS.name]

    @property
    def _field_specs(self) -> tuple[FieldSpec, ...]:
        return self.declared.fields if self.declared else ()

    def counts(self, axis: str) -> Array:
        """Returns `int32[G]`, the row count of each graph slot on the ragged axis `axis`."""
        return self._apply_to_axis(axis, lambda counts, _: counts)

    def mask(self, axis: str | tuple[str, str]) -> Array:
        """Returns `bool[length]`, which is `True` for the real rows of `axis`.

        For `("n_node", "n_node")` it is `bool[G, max_nodes, max_nodes]`, the mask of `pairs`.
        """
        if not isinstance(axis, str):
            return self._compute_pair_mask(axis)
        if axis == GRAPHS.name:
            return self.graph_mask

        def compute_mask(counts: Array, length: int) -> Array:
            real_count = (counts * self.graph_mask).sum(axis=-1, keepdims=True, dtype=np.int32)
            return real_count > make_indices(length)

        return self._apply_to_axis(axis, compute_mask)

    def _compute_pair_mask(self, axes: tuple[str, str]) -> Array:
        if self.max_nodes is None:
            raise ValueError(
                f"mask({axes!r}) requires a budget with max_nodes. Use "
                "Budget(budget, max_nodes=...), or pass n_buckets= to the loader."
            )
        node_indices = np.arange(self.max_nodes, dtype=np.int32)
        row_mask, column_mask = (
            (self.counts(axis) * self.graph_mask)[..., None] > node_indices for axis in axes
        )
        return row_mask[..., None] & column_mask[..., None, :]

    def graph_of(self, axis: str) -> Array:
        """Returns `int32[length]`, the graph slot (segment id) of each row of `axis`."""
        slots = make_indices(self.ids.shape[-1])
        if axis == GRAPHS.name:
            # Broadcasts to the leading axes and the array type of `ids`.
            return self.ids * 0 + slots

        def repeat_slots(counts: Array, length: int) -> Array:
            if not isinstance(counts, np.ndarray):
                return _compute_segment_ids(counts, length)
            segment_ids = np.broadcast_to(slots, counts.shape).repeat(counts.ravel())
            return segment_ids.reshape(*counts.shape[:-1], length)

        return self._apply_to_axis(axis, repeat_slots)

    def present(self, field: str) -> Array:
        """Returns whether each row of the optional field `field` has a value; `False` on padding.

        Examples:
            >>> graphs = [{"num_nodes": 1, "y": 2.5}, {"num_nodes": 1}]
            >>> budget = jbatch.Budget(n_node=3, n_edge=0, n_graph=3)
            >>> jbatch.collate(graphs, budget, optional=["y"]).present("y")
            array([ True, False, False])
        """
        spec = (self.declared or BatchMetadata(())).find_optional_field(field)
        is_present = (self.presence or {})[format_path(spec.path)]
        if spec.axis == GRAPHS.name:
            return is_present
        if spec.second_axis:
            return is_present[..., None, None] & self.mask((spec.axis, spec.second_axis))
        xp = get_array_namespace(is_present)
        return xp.take_along_axis(is_present, self.graph_of(spec.axis), axis=-1)

    def merge_types(self) -> Batch:
        """Converts heterogeneous graphs to homogeneous ones, for jraph's models.

        `nodes` and `edges` become dicts with `"type_id"`, the index of the type in sorted order,
        and one entry per feature name, or `"features"` for a bare array. A feature is zero for
        types that do not have it, and is zero-padded to its largest width among the types.
        Declared index fields and pair fields are remapped to the merged rows. Works under `jit`.
        """
        if not isinstance(self.graph.n_node, dict):
            raise ValueError("merge_types requires heterogeneous graphs, but these have no types.")
        if self.ids.ndim != 1:
            raise ValueError(
                f"merge_types requires a single batch, but ids has shape {self.ids.shape}. "
                "Use jax.vmap over the leading axes."
            )
        axes = infer_graph_axes(self.graph.n_node, self.graph.n_edge)
        xp = get_array_namespace(*jax.tree.leaves(self.graph))
        merger = TypeMerger(xp, {axis: self.graph_of(axis.name) for axis in axes})

        def remap_field(rows: Array, spec: FieldSpec) -> Array:
            if spec.second_axis:
                return merger.remap_pairs(rows, self.graph.n_node, (spec.axis, spec.second_axis))
            return merger.remap_indices(rows, spec.targets)

        remapped = self.map_fields(remap_field)
        # Only the specs of optional globals and of pair fields remain valid after merging.
        specs = self._field_specs
        global_specs = [spec for spec in specs if spec.axis == GRAPHS.name and not spec.targets]
        pair_specs = [
            spec._replace(axis="n_node", second_axis="n_node") for spec in specs if spec.second_axis
        ]
        return remapped._replace(
            graph=merger.merge_graph(remapped.graph),
            declared=BatchMetadata.from_field_specs((*global_specs, *pair_specs), self.max_nodes),
        )

    def trim_to_hops(self, hop_count: int) -> Batch:
        """Returns the nodes and edges up to a hop, as a batch of a smaller static shape.

        It takes a batch from `NeighborLoader`, in numpy or under `jit`, and keeps any leading axes.
        The lengths are the budget's bounds for that hop, or stay as they are if it has none.

        The rows of the result are the first rows of this batch, so `state[:length]` trims any
        other array. If each seed has its own graph slot, they are instead the first rows of each
        graph, so put other arrays among the features to trim them. Padding rows have ids and hops
        of -1, but may keep the features of a later hop.

        Args:
            hop_count: The last hop to keep, a Python integer. Hop 0 has the seeds and no edges.

        Examples:
            >>> chain = {"num_nodes": 5, "edge_index": [[1, 2, 3, 4], [0, 1, 2, 3]]}
            >>> (batch,) = jbatch.NeighborLoader(chain, [1, 1, 1], seeds=[1], batch_size=1)
            >>> batch.graph.nodes["n_id"].tolist()
            [1, 2, 3, 4, -1]
            >>> batch.trim_to_hops(1).graph.nodes["n_id"].tolist()
            [1, 2, -1]
        """
        return trim_to_hops(self, hop_count)

    def map_features(self, function: Callable[[Array, Any, Any], Array]) -> Batch:
        """Returns a batch with every feature replaced by `function(array, axis, target)`.

        `axis` is the name of the feature's axis, or a tuple of two names for a pair field.
        `target` is the axis that a declared index field points into, a tuple if it has one target
        per column, and `None` for any other field.
        """

        def map_field(rows: Array, spec: FieldSpec) -> Array:
            axis = (spec.axis, spec.second_axis) if spec.second_axis else spec.axis
            target = spec.targets if len(spec.targets) > 1 else next(iter(spec.targets), None)
            return function(rows, axis, target)

        return self.map_fields(map_field)

    def map_fields(self, function: Callable[[Array, FieldSpec], Array]) -> Batch:
        """Returns a batch with every feature replaced by `function(array, field_spec)`."""
        axes = (*self.ragged_axes.values(), GRAPHS)
        spec_by_path = {}
        for spec in self._field_specs:
            default_axis = get_default_axis(spec.path, axes)
            if default_axis and default_axis.name == spec.axis and not spec.second_axis:
                spec_by_path[spec.path] = spec
            else:
                spec_by_path[("extras", *spec.extras_keys)] = spec

        def map_leaf(key_path: Any, rows: Array) -> Array:
            path = convert_key_path(key_path)
            default_axis = get_default_axis(path, axes)
            axis = default_axis.name if default_axis else path[1]
            return function(rows, spec_by_path.get(path) or FieldSpec(path, axis, (), False))

        features = {
            FEATURE_PARTS[kind]: getattr(self.graph, FEATURE_PARTS[kind])
            for kind in (*SIZE_PARTS, AxisKind.EXAMPLE)
        }
        parts = jax.tree_util.tree_map_with_path(map_leaf, features | {"extras": self.extras})
        return self._replace(extras=parts.pop("extras"), graph=self.graph._replace(**parts))

    def _apply_to_axis(self, name: str, function: Callable[[Array, int], Array]) -> Array:
        """Returns `function(counts, padded_length)` for the ragged axis `name`.

        For `"n_node"` or `"n_edge"` of heterogeneous graphs, returns a dict of results by type.
        """
        axes = self.ragged_axes
        if name not in axes and name in SIZE_PARTS.values():
            kind = AxisKind.NODE if name == SIZE_PARTS[AxisKind.NODE] else AxisKind.EDGE
            return map_types(
                axes.values(), kind, lambda axis: self._apply_to_axis(axis.name, function)
            )
        if name not in axes:
            raise ValueError(f"Unknown ragged axis {name!r}. The axes are {self.axes}.")
        axis = axes[name]
        if axis.kind is AxisKind.EXTRA:
            counts = (self.extra_counts or {})[name]
            fields = (self.extras or {})[name]
        else:
            counts = axis.select_type(getattr(self.graph, SIZE_PARTS[axis.kind]))
            part = self.graph.senders if axis.endpoint_axes else self.graph.nodes
            fields = axis.select_type(part)
        leaves = jax.tree.leaves(fields)
        if not leaves:
            raise ValueError(
                f"Cannot infer the padded length of {name}: the batch has no array on that axis. "
                "Keep at least one when replacing its fields."
            )
        return function(counts, leaves[0].shape[self.ids.ndim - 1])

    def real_graphs(self) -> list[GraphsTuple]:
        """Returns the real graphs as separate numpy graphs, in the form that a store returns."""
        batch = jax.tree.map(np.asarray, self)
        if batch.ids.ndim > 1:
            steps = (jax.tree.map(itemgetter(index), batch) for index in range(len(batch.ids)))
            return [graph for step in steps for graph in step.real_graphs()]
        axes = batch.ragged_axes
        counts = {name: batch.counts(name) for name in axes}
        counts[GRAPHS.name] = np.ones_like(batch.ids)
        slicer = GraphSlicer(
            axes.values(), counts, self._field_specs, batch.extras or {}, batch.presence or {}
        )
        graphs = []
        for slot in batch.graph_mask.nonzero()[0]:
            sliced = batch.map_fields(partial(slicer.slice_field, slot))
            graphs.append(slicer.make_graph(slot, sliced.graph, sliced.extras or {}))
        return graphs

    def unpad(self, outputs: Any, per: Any = "graph") -> list[Any]:
        """Returns outputs without their padding, in numpy, as a list with one entry per real graph.

        Args:
            outputs: A pytree of arrays, with this batch's leading axes and padded lengths.
            per: The axis of the outputs' rows, such as `"graph"`, `"node"`, `"edge"` or `"pair"`,
                or a pytree prefix of `outputs` with these names. An entry is the graph's row for
                `"graph"`, `[n, n, ...]` for `"pair"`, and all its rows for any other axis.

        Examples:
            >>> graphs = [{"num_nodes": 2}, {"num_nodes": 1}]
            >>> batch = jbatch.collate(graphs, jbatch.Budget(n_node=5, n_edge=1, n_graph=3))
            >>> batch.unpad(np.arange(5), per="node")
            [array([0, 1]), array([2])]
        """
        return unpad_outputs(self, outputs, per)
