"""Validates the `seeds`, `seed_edges`, `labels` and `fanouts` options of neighbour sampling."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.core.axes import Axis, format_edge_type
from jbatch._src.core.dtypes import get_device_range, is_wide_integer
from jbatch._src.core.schema import Schema
from jbatch._src.core.validation import check_integer
from jbatch._src.ingest.data_frames import check_no_missing_rows
from jbatch._src.ingest.values import ensure_owned, is_text, read_array, to_numpy
from jbatch._src.neighbors.adjacency import Adjacency, get_node_and_edge_axes


class Seeds(NamedTuple):
    """The nodes or links to sample around.

    Attributes:
        axis: The axis of their node type or edge type.
        nodes: `int32[S, 1]` of node ids, or `int32[S, 2]` of the senders and receivers of links.
        labels: An array with one row per seed, or `None`.
        mask: The boolean mask that selected the seeds, or `None` if they were listed.
        edge_ids: `int64[S]`, the ids of links that were given as edges of the graph, or `None`.
    """

    axis: Axis
    nodes: np.ndarray
    labels: np.ndarray | None = None
    mask: np.ndarray | None = None
    edge_ids: np.ndarray | None = None

    @property
    def targets(self) -> tuple[str, ...]:
        """The node axis that each column of `nodes` indexes."""
        return self.axis.endpoint_axes or (self.axis.name,)

    def select_rows(self, rows: np.ndarray, option: str) -> np.ndarray:
        """Returns one row per seed of the option `rows`, which may have one per entry of `mask`."""
        if self.mask is not None and rows.shape[:1] == self.mask.shape:
            return rows[self.mask]
        if rows.shape[:1] != (len(self.nodes),):
            row_name, ids_name = (
                ("node", "seeds") if self.edge_ids is None else ("edge", "seed_edges")
            )
            raise ValueError(
                f"{option} has shape {rows.shape}, but needs a row for each of {len(self.nodes)} "
                f"seeds. If it has a row for each {row_name}, pass {option}[{ids_name}]."
            )
        return rows


def read_seeds(seeds: Any, seed_edges: Any, labels: Any, columns: Columns) -> Seeds:
    """Returns the options of these names, validated against the one graph in `columns`."""
    if seed_edges is None:
        checked = _read_seed_nodes(seeds, columns)
    elif seeds is None:
        checked = _read_seed_edges(seed_edges, columns)
    else:
        raise ValueError("seeds= and seed_edges= both choose the seeds. Pass only one of them.")
    return checked if labels is None else checked._replace(labels=_read_labels(labels, checked))


def count_implicit_seeds(seeds: Any, seed_edges: Any, columns: Columns) -> int:
    """Returns the number of seeds if the options give a range or a whole axis, and otherwise 0."""
    axes = get_node_and_edge_axes(columns.schema)
    if seed_edges is None:
        axis, value = _select_type(seeds, axes, "seeds")
    else:
        edge_axes = [axis for axis in axes if axis.endpoint_axes]
        axis, value = _select_type(seed_edges, edge_axes, "seed_edges")
    if isinstance(value, range):
        return len(value)
    return int(columns.sizes[axis.name][0]) if value is None else 0


def _select_type(value: Any, axes: list[Axis], option: str) -> tuple[Axis, Any]:
    """Returns the axis and the seeds of the option `value`, which may be `{type: seeds}`."""
    if isinstance(value, Mapping) and len(value) == 1:
        ((type_name, seeds),) = value.items()
        return _find_axis(type_name, axes, option), seeds
    if not axes or axes[0].type is not None:
        raise ValueError(
            f"Seeds of a heterogeneous graph must have exactly one type. Pass {{type: {option}}} "
            f"with one of {[axis.type for axis in axes]}."
        )
    if isinstance(value, Mapping):
        raise ValueError(f"The graph has no types, so {option} must be an array, not a dict.")
    return axes[0], value


def _read_seed_edges(seed_edges: Any, columns: Columns) -> Seeds:
    edge_axes = [axis for axis in columns.schema.axes if axis.endpoint_axes]
    axis, seed_edges = _select_type(seed_edges, edge_axes, "seed_edges")
    adjacency = Adjacency.from_columns(columns)
    edge_count = adjacency.sizes[axis.name]
    array = np.arange(edge_count) if seed_edges is None else read_array("seed_edges", seed_edges)
    mask = array if array.dtype == bool else None
    if array.ndim != 1 or (mask is not None and len(mask) != edge_count):
        raise ValueError(
            f"seed_edges has shape {array.shape}, but must be [S] edge ids, or a boolean mask of "
            f"{axis.name}={edge_count} entries. Pass pairs of node ids as seeds=."
        )
    if mask is not None:
        array = mask.nonzero()[0]
    elif array.size and array.dtype.kind not in "iu":
        raise TypeError(f"seed_edges must be integers or a boolean edge mask, not {array.dtype}.")
    elif len(array) == edge_count > 2 and np.isin(array, (0, 1)).all():
        raise ValueError(
            "seed_edges has a 0 or 1 for each edge. For a mask, pass seed_edges.astype(bool)."
        )
    check_ids(array, edge_count, axis.name, "the edge id")
    edge_ids = array.astype(np.int64)
    endpoints = [node_ids[edge_ids] for node_ids in adjacency.get_endpoints(axis)]
    return Seeds(axis, np.stack(endpoints, axis=1).astype(np.int32), None, mask, edge_ids)


def _read_seed_array(seeds: Any) -> np.ndarray:
    try:
        return read_array("seeds", seeds)
    except TypeError:
        if not is_text(to_numpy(seeds)):
            raise
        raise TypeError(
            "seeds must hold node indices, not strings. For a store from from_edge_table, pass the "
            "index of each id in store.get_node_ids(), or the node mask "
            "np.isin(store.get_node_ids(), ids)."
        ) from None


def _read_seed_nodes(seeds: Any, columns: Columns) -> Seeds:
    axes = get_node_and_edge_axes(columns.schema)
    sizes = {name: int(counts[0]) for name, counts in columns.sizes.items()}
    is_heterogeneous = axes[0].type is not None
    axis, seeds = _select_type(seeds, axes, "seeds")
    if seeds is None and axis.endpoint_axes:
        raise ValueError(f"The seeds of {axis.type!r} must be links, as int[S, 2] of node ids.")

    array = np.arange(sizes[axis.name]) if seeds is None else _read_seed_array(seeds)
    is_mask = array.dtype == bool
    has_entry_per_row = array.shape == (sizes[axis.name],)
    if not is_mask and has_entry_per_row and len(array) > 2 and np.isin(array, (0, 1)).all():
        raise ValueError("seeds has a 0 or 1 for each node. For a mask, pass seeds.astype(bool).")
    if not is_heterogeneous and array.ndim == 2 and not is_mask:
        axis = axes[1]
    mask = None
    if is_mask and not axis.endpoint_axes:
        if not has_entry_per_row:
            raise ValueError(
                f"seeds is a mask of shape {array.shape}, but the graph has {axis.name}="
                f"{sizes[axis.name]}."
            )
        mask = array
        array = mask.nonzero()[0]
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"seeds must be integers or a boolean node mask, not {array.dtype}.")
    expected_row_shape = (2,) if axis.endpoint_axes else ()
    if array.shape != (0,) and (not array.ndim or array.shape[1:] != expected_row_shape):
        raise ValueError(
            f"seeds has shape {array.shape}, but must be [S] for nodes, or [S, 2] for links with "
            "a sender and a receiver in each row. Flatten node ids, or transpose an edge_index."
        )

    unchecked = Seeds(axis, array.reshape(len(array), len(axis.endpoint_axes) or 1))
    for node_ids, node_axis in zip(unchecked.nodes.T, unchecked.targets, strict=True):
        check_ids(node_ids, sizes[node_axis], node_axis, "the node id")
    return Seeds(axis, unchecked.nodes.astype(np.int32, order="C"), None, mask)


def read_fanouts(fanouts: Any, schema: Schema) -> dict[str, list[int]]:
    """Returns the `fanouts` option as the fanout of each hop, for every edge axis."""
    edge_axes = [axis for axis in schema.axes if axis.endpoint_axes]
    if not isinstance(fanouts, Mapping):
        return dict.fromkeys((axis.name for axis in edge_axes), _read_hop_fanouts(fanouts))
    fanouts_by_axis = {
        _find_axis(edge_type, edge_axes, "fanouts"): _read_hop_fanouts(hop_fanouts)
        for edge_type, hop_fanouts in fanouts.items()
    }
    missing_types = [axis.type for axis in edge_axes if axis not in fanouts_by_axis]
    if missing_types:
        raise ValueError(
            f"fanouts is missing the edge types {missing_types}. Pass [] to skip a type."
        )
    return {axis.name: fanouts_by_axis[axis] for axis in edge_axes}


def _find_axis(type_key: Any, axes: list[Axis], option: str) -> Axis:
    """Returns the axis of a node type or edge type, which is a key of the dict `option`."""
    axis_by_type = {axis.type: axis for axis in axes}
    type_name = format_edge_type(type_key) if isinstance(type_key, tuple) else type_key
    if type_name not in axis_by_type:
        known_types = "no types" if None in axis_by_type else f"the types {list(axis_by_type)}"
        raise ValueError(f"{option} names the type {type_key!r}, but the graph has {known_types}.")
    return axis_by_type[type_name]


def check_ids(ids: np.ndarray, row_count: int, axis_name: str, description: str) -> None:
    """Raises `ValueError` unless `ids`, `int[S, ...]` by seed, are rows of an axis.

    Args:
        ids: The ids to validate.
        row_count: The graph's size on the axis.
        axis_name: The name of the axis.
        description: What an id is, for the error message.
    """
    invalid_indices = np.argwhere((ids < 0) | (ids >= row_count))
    if len(invalid_indices):
        index = tuple(invalid_indices[0])
        raise ValueError(
            f"Seed {index[0]} has {description} {ids[index]}, which is out of range for "
            f"{axis_name}={row_count}."
        )


def _read_labels(labels: Any, seeds: Seeds) -> np.ndarray:
    check_no_missing_rows("labels", labels, ", using a value that the loss ignores, such as -100")
    rows = seeds.select_rows(read_array("labels", labels), "labels")
    if is_wide_integer(rows.dtype):
        minimum, maximum = get_device_range(rows.dtype)
        is_out_of_range = (rows < minimum) | (rows > maximum)
        if is_out_of_range.any():
            raise ValueError(
                f"labels has the value {rows[is_out_of_range][0]}, which JAX would wrap to 32 "
                "bits. Enable jax_enable_x64, or renumber the labels."
            )
    return ensure_owned(rows)


def _read_hop_fanouts(fanouts: Any) -> list[int]:
    if isinstance(fanouts, str | Mapping) or np.ndim(fanouts) != 1:
        raise TypeError(f"fanouts needs a number for each hop, as in [15, 10], not {fanouts!r}.")
    return [check_integer("A fanout", fanout, -1) for fanout in fanouts]
