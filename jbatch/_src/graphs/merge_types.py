"""Converts a padded batch of heterogeneous graphs to homogeneous graphs."""

from types import ModuleType
from typing import Any

import jax
import numpy as np
from jraph import GraphsTuple

from jbatch._src.core.axes import ENDPOINTS, Axis, AxisKind, map_types
from jbatch._src.core.dtypes import Array
from jbatch._src.core.export import make_indices
from jbatch._src.core.paths import convert_key_path, format_path


class TypeMerger:
    """Merges all types into one node set and one edge set, sorted by graph and then by type.

    Args:
        xp: The array namespace, `numpy` or `jax.numpy`.
        segment_ids: `int32[length]` by node axis and edge axis, the graph slot of each row.
    """

    def __init__(self, xp: ModuleType, segment_ids: dict[Axis, Array]) -> None:
        self._xp = xp
        self._axes = tuple(segment_ids)
        self._length_by_type: dict[AxisKind, dict[str, int]] = {}
        # For each merged row, its index in the concatenation of all types.
        self._permutations: dict[AxisKind, Array] = {}
        # For each row of a type's axis, its merged row: a slice of the inverse permutation.
        self._merged_rows: dict[str, Array] = {}
        for kind in (AxisKind.NODE, AxisKind.EDGE):
            axes = [axis for axis in self._axes if axis.kind is kind]
            self._length_by_type[kind] = map_types(
                axes, kind, lambda axis: segment_ids[axis].shape[0]
            )
            concatenated = self._concatenate_indices([segment_ids[axis] for axis in axes])
            self._permutations[kind] = xp.argsort(concatenated, stable=True)
            inverse_permutation = xp.argsort(self._permutations[kind]).astype(np.int32)
            start = 0
            for axis in axes:
                stop = start + segment_ids[axis].shape[0]
                self._merged_rows[axis.name] = inverse_permutation[start:stop]
                start = stop

    def _concatenate_indices(self, indices: list[Array]) -> Array:
        # The empty array covers graphs without any edge type.
        return self._xp.concatenate([np.zeros(0, np.int32), *indices])

    def remap_indices(self, indices: Array, targets: tuple[str, ...]) -> Array:
        """Maps indices into node or edge axes to merged rows. Other fields are unchanged.

        Args:
            indices: The values of a field.
            targets: The axis that the field points into, or one axis per column. It is empty if
                the field is not an index.
        """
        if len(targets) > 1:
            columns = [
                self.remap_indices(indices[..., column], (target,))
                for column, target in enumerate(targets)
            ]
            return self._xp.stack(columns, axis=-1)
        if targets and targets[0] in self._merged_rows:
            return self._merged_rows[targets[0]][indices]
        return indices

    def remap_pairs(self, pairs: Array, n_node: dict[str, Array], axes: tuple[str, str]) -> Array:
        """Rolls a pair field so that its rows and columns follow the merged node order.

        Args:
            pairs: `[G, n, n, ...]`, indexed by the nodes of two types.
            n_node: `int32[G]` by node type, the nodes of each graph slot.
            axes: The node axes of the rows and of the columns of `pairs`.
        """
        node_axes = [axis for axis in self._axes if axis.kind is AxisKind.NODE]
        axis_names = [axis.name for axis in node_axes]
        node_counts = self._xp.stack([axis.select_type(n_node) for axis in node_axes])
        width = pairs.shape[1]

        def compute_source_indices(name: str) -> Array:
            type_offsets = node_counts[: axis_names.index(name)].sum(axis=0)
            return (np.arange(width) - type_offsets[:, None]) % width

        rows, columns = map(compute_source_indices, axes)
        slots = make_indices(pairs.shape[0])[:, None, None]
        return self._xp.asarray(pairs)[slots, rows[:, :, None], columns[:, None]]

    def merge_graph(self, graph: GraphsTuple) -> GraphsTuple:
        """Returns the homogeneous equivalent of the heterogeneous `graph`."""
        n_node = sum(graph.n_node.values())
        return GraphsTuple(
            nodes=self._merge_features(graph.nodes, AxisKind.NODE),
            edges=self._merge_features(graph.edges, AxisKind.EDGE),
            senders=self._merge_endpoints(graph, 0),
            receivers=self._merge_endpoints(graph, 1),
            globals=graph.globals,
            n_node=n_node,
            n_edge=sum(graph.n_edge.values(), n_node * 0),
        )

    def _merge_endpoints(self, graph: GraphsTuple, side: int) -> Array:
        """Returns the merged senders if `side` is 0, and the merged receivers if it is 1."""
        endpoints = getattr(graph, ENDPOINTS[side])
        remapped = [
            self.remap_indices(axis.select_type(endpoints), (axis.endpoint_axes[side],))
            for axis in self._axes
            if axis.endpoint_axes
        ]
        return self._concatenate_indices(remapped)[self._permutations[AxisKind.EDGE]]

    def _merge_features(self, features: dict[str, Any], kind: AxisKind) -> dict[str, Array]:
        lengths = self._length_by_type[kind]
        permutation = self._permutations[kind]
        type_ids = [
            self._xp.full((length,), type_id, np.int32)
            for type_id, length in enumerate(lengths.values())
        ]
        merged = {"type_id": self._concatenate_indices(type_ids)[permutation]}
        leaves_by_name: dict[str, dict[str, Array]] = {}
        for type_name in lengths:
            for key_path, leaf in jax.tree_util.tree_leaves_with_path(features[type_name]):
                if all(leaf.shape[1:]):  # Skips zero-width placeholders.
                    name = format_path(convert_key_path(key_path)) or "features"
                    leaves_by_name.setdefault(name, {})[type_name] = leaf
        for name, leaf_by_type in leaves_by_name.items():
            # JAX's promotion of integers with floats, or of signed with unsigned, is lossy.
            signatures = {
                (leaf.ndim, leaf.dtype.kind if leaf.dtype.kind in "iu" else None)
                for leaf in leaf_by_type.values()
            }
            if name in merged or len(signatures) > 1:
                row_types = {
                    type_name: f"{leaf.dtype}{list(leaf.shape[1:])}"
                    for type_name, leaf in leaf_by_type.items()
                }
                raise ValueError(
                    f"Cannot merge the feature {name!r}: {row_types}. Cast or rename it."
                )
            merged[name] = self._concatenate_types(leaf_by_type, lengths)[permutation]
        return merged

    def _concatenate_types(self, leaf_by_type: dict[str, Array], lengths: dict[str, int]) -> Array:
        """Concatenates one feature over all types, with zeros for missing types and columns."""
        xp = self._xp
        row_shapes = [leaf.shape[1:] for leaf in leaf_by_type.values()]
        row_shape = tuple(map(max, zip(*row_shapes, strict=True)))
        dtype = xp.result_type(*leaf_by_type.values())
        padded_leaves = []
        for type_name, length in lengths.items():
            leaf = leaf_by_type.get(type_name)
            if leaf is None:
                leaf = xp.zeros((length, *row_shape), dtype)
            pad_widths = [
                (0, target_size - size)
                for target_size, size in zip(row_shape, leaf.shape[1:], strict=True)
            ]
            padded_leaves.append(xp.pad(leaf, [(0, 0), *pad_widths]))
        return xp.concatenate(padded_leaves)
