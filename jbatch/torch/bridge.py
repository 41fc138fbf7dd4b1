"""Converts a padded `Batch` to a PyG `Batch`, and back."""

from collections import Counter
from typing import Any

import jax
import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

from jbatch._src.core.axes import ENDPOINTS, GRAPHS, Axis, AxisKind
from jbatch._src.core.paths import convert_key_path
from jbatch._src.core.ragged import compute_offsets
from jbatch._src.formats.pyg.internals import disable_splitting, make_empty_batch, require_internals
from jbatch._src.formats.pyg.offsets import get_store, is_index_name
from jbatch._src.graphs.batch import Batch
from jbatch._src.ingest.values import to_numpy
from jbatch.torch.containers import as_tensor

_DEFAULT_NAMES = {"nodes": "x", "edges": "edge_attr", "globals": "y"}
_RESERVED_NAMES = (
    "edge_index",
    "batch",
    "ptr",
    "num_nodes",
    "node_mask",
    "edge_mask",
    "graph_mask",
)


def _get_store_key(batch: Batch, axis: Axis) -> str | tuple[str, ...] | None:
    """Returns PyG's storage key for the node type or edge type of `axis`."""
    if axis.type is None or not axis.endpoint_axes:
        return axis.type
    sender, receiver = (str(batch.ragged_axes[name].type) for name in axis.endpoint_axes)
    return sender, axis.type[len(sender) + 2 : -len(receiver) - 2], receiver


def _locate_leaves(batch: Batch) -> list[tuple[Any, str, int | None]]:
    """Returns each leaf's storage key, attribute name, and row of `edge_index` or `None`."""
    store_keys = {axis.type: _get_store_key(batch, axis) for axis in batch.ragged_axes.values()}
    is_heterogeneous = isinstance(batch.graph.n_node, dict)
    entries: list[tuple[Any, str, str, int | None]] = []
    for path, _ in jax.tree_util.tree_leaves_with_path(batch):
        keys = convert_key_path(path)
        part, *subpath = keys[1:] if keys[0] == "graph" else keys
        has_type = is_heterogeneous and keys[0] == "graph" and part != "globals"
        store_key = store_keys[subpath.pop(0)] if has_type else None
        if part in ENDPOINTS:
            entries.append((store_key, part, "edge_index", int(part == "receivers")))
        elif part == "extras":
            entries.append((store_key, subpath[0], "_".join(subpath[1:]) or subpath[0], None))
        else:
            name = "_".join([*subpath, "present"] if part == "presence" else subpath)
            entries.append((store_key, part, name or _DEFAULT_NAMES.get(part, part), None))
    # A name that is reserved or used by several parts, such as "label", is prefixed by its part.
    name_counts = Counter((store_key, name) for store_key, _, name, _ in entries)
    locations = []
    for store_key, part, name, row in entries:
        has_conflict = row is None and (name_counts[store_key, name] > 1 or name in _RESERVED_NAMES)
        locations.append((store_key, f"{part}_{name}" if has_conflict else name, row))
    return locations


def _transpose_if_index(name: str, array: np.ndarray) -> np.ndarray:
    """Transposes a matrix that PyG concatenates along its last dimension."""
    return array.T if array.ndim == 2 and is_index_name(name) else array


def to_pyg(batch: Batch) -> Any:
    """Returns one padded batch as a PyG `Batch` of the same static shape.

    Features keep their names; a bare array becomes `x`, `edge_attr` or `y`. The result also
    has `edge_index`, `batch`, `ptr`, `ids`, `node_mask`, `edge_mask` and `graph_mask`.
    Features in writable numpy arrays are shared, so an in-place torch operation changes them
    in `batch` too. JAX arrays, which must never change, are copied.

    Args:
        batch: One `jbatch.Batch`, without leading device or stack axes.

    Examples:
        >>> from jbatch.torch import to_pyg
        >>> graph = {"x": [1.0, 2.0], "edge_index": [[0], [1]]}
        >>> data = to_pyg(jbatch.collate([graph], jbatch.Budget(n_node=3, n_edge=2, n_graph=2)))
        >>> data.edge_index.tolist(), data.node_mask.tolist(), data.num_graphs
        ([[0, 2], [1, 2]], [True, True, False], 2)
    """
    if not isinstance(batch, Batch):
        raise TypeError(
            f"batch must be a jbatch.Batch, such as a collater's .data, got {type(batch).__name__}."
        )
    if batch.ids.ndim != 1:
        raise ValueError(
            f"batch must have no leading axes, but batch.ids has shape {batch.ids.shape}. Index "
            "the leading axes first."
        )
    require_internals()
    batch = jax.tree.map(np.asarray, batch)
    is_heterogeneous = isinstance(batch.graph.n_node, dict)
    data = make_empty_batch(HeteroData if is_heterogeneous else Data, len(batch.ids))
    leaves, structure = jax.tree.flatten(batch)
    locations = _locate_leaves(batch)
    endpoints: dict[Any, list[Any]] = {}
    for (store_key, name, row), leaf in zip(locations, leaves, strict=True):
        if row is None:
            get_store(data, store_key)[name] = as_tensor(_transpose_if_index(name, leaf))
        else:
            endpoints.setdefault(store_key, [None, None])[row] = leaf
    for store_key, pair in endpoints.items():
        get_store(data, store_key)["edge_index"] = torch.from_numpy(np.array(pair, np.int64))
    for axis in (*batch.ragged_axes.values(), GRAPHS):
        store = get_store(data, _get_store_key(batch, axis))
        mask = torch.from_numpy(batch.mask(axis.name))
        if axis.kind is AxisKind.NODE:
            store["num_nodes"] = len(mask)
            store["node_mask"] = mask
            store["batch"] = torch.from_numpy(batch.graph_of(axis.name).astype(np.int64))
            store["ptr"] = torch.from_numpy(compute_offsets(batch.counts(axis.name)))
        else:
            store["edge_mask" if axis.endpoint_axes else f"{axis.name[2:]}_mask"] = mask
    disable_splitting(data)
    vars(data)["_jbatch_layout"] = (structure, locations, [len(leaf) for leaf in leaves])
    return data


def from_pyg(data: Any) -> Batch:
    """Returns the `Batch` for a result of `to_pyg`. CPU features are shared.

    Features may have new values or widths, but not new rows. Masks and added attributes are
    not read.

    Args:
        data: A PyG `Batch` returned by `to_pyg`.

    Examples:
        >>> from jbatch.torch import from_pyg, to_pyg
        >>> batch = jbatch.collate([{"x": [1.0]}], jbatch.Budget(n_node=2, n_edge=1, n_graph=2))
        >>> from_pyg(to_pyg(batch)).graph.nodes
        {'x': array([1., 0.])}
    """
    if "_jbatch_layout" not in getattr(data, "__dict__", ()):
        raise ValueError("data must be a result of to_pyg. To pad PyG graphs, use jbatch.collate.")
    structure, locations, row_counts = vars(data)["_jbatch_layout"]
    leaves = []
    for (store_key, name, row), row_count in zip(locations, row_counts, strict=True):
        array = to_numpy(get_store(data, store_key).get(name))
        if row is None or not array.ndim:
            leaf = _transpose_if_index(name, array)
        else:
            leaf = array[row].astype(np.int32)
        if leaf.shape[:1] != (row_count,):
            raise ValueError(
                f"{name} is missing, or no longer has the {row_count} rows that to_pyg gave it."
            )
        leaves.append(leaf)
    return structure.unflatten(leaves)
