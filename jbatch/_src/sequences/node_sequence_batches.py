"""Graphs as token sequences in which each token belongs to a node."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbatch._src.columns.columns import Columns, ExampleIds, Part
from jbatch._src.columns.rounding import check_float_rounding
from jbatch._src.core.axes import GRAPHS, TOKENS, Axis, AxisKind
from jbatch._src.core.dtypes import Array
from jbatch._src.core.export import export_named_tuple
from jbatch._src.core.ragged import compute_offsets, compute_starts, concatenate_ranges
from jbatch._src.core.schema import Field, Schema
from jbatch._src.gather.gatherer import Gatherer
from jbatch._src.gather.outputs import Fill, make_field_outputs, make_ids_output
from jbatch._src.graphs.batch import get_array_namespace
from jbatch._src.ingest.builder import Builder
from jbatch._src.ingest.leaves import is_rows
from jbatch._src.ingest.values import read_counts

_NODES = Axis("n_node", AxisKind.NODE)
_LISTED_NODES = Axis("n_listed", AxisKind.EXTRA)
_SLOTS = Axis("n_slot", AxisKind.EXTRA)
_AXIS_BY_KEY = {
    "labels": "n_node",
    "selectors": "n_node",
    "token_counts": "n_listed",
    "nodes": "n_listed",
    "tokens": "n_token",
}


@export_named_tuple
class NodeSequenceBatch(NamedTuple):
    """A batch with one graph in each row: `T` tokens and `N` node slots, both left-padded.

    Attributes:
        tokens: `[B, T]`, the tokens of the listed nodes, in order.
        segment_ids: `int32[B, T]`, the slot of each token's node. Padding has `N`, which
            `segment_sum` with `N` segments drops.
        selector_vectors: `int32[B, N, 2]`, one-hot, and zeros on padding.
        node_y: `[B, N, ...]`, the label of each slot's node. Padding is zero, or the `fill`.
        nodes: `int32[B, N]`, each slot's node within its graph, and -1 on padding.
        n_node: `int32[B]`, the number of all nodes of each graph, listed or not.
        ids: `int32[B]`, each graph's index in the dataset, and -1 for a padding row.
    """

    tokens: Array
    segment_ids: Array
    selector_vectors: Array
    node_y: Array
    nodes: Array
    n_node: Array
    ids: Array

    @property
    def mask(self) -> Array:
        """`bool[B, T]`, `True` for real tokens."""
        return self.segment_ids < self.nodes.shape[-1]

    @property
    def node_mask(self) -> Array:
        """`bool[B, N]`, `True` for slots that hold a node."""
        return self.nodes >= 0

    @property
    def node_indices(self) -> Array:
        """`int32[B, N]`, each slot's row among all nodes of the batch's graphs, or -1."""
        node_offsets = self.n_node.cumsum(axis=-1, dtype=np.int32) - self.n_node
        xp = get_array_namespace(self.nodes)
        return xp.where(self.node_mask, self.nodes + node_offsets[..., None], -1)

    def to_nodes(self, outputs: Array) -> tuple[np.ndarray, np.ndarray]:
        """Maps `[B, N, ...]` outputs to all nodes of the batch's graphs. Not for use in `jit`.

        Returns:
            A row for each node, and a mask of the nodes that had a slot. The others hold 0.
        """
        if self.ids.ndim != 1:
            raise ValueError(
                f"to_nodes needs one batch, but ids has shape {self.ids.shape}. With leading "
                "axes, use loader.predict."
            )
        outputs = np.asarray(outputs)
        node_indices = np.asarray(self.node_indices)
        is_real = node_indices >= 0
        values = np.zeros((int(self.n_node.sum()), *outputs.shape[2:]), outputs.dtype)
        values[node_indices[is_real]] = outputs[is_real]
        has_prediction = np.zeros(len(values), bool)
        has_prediction[node_indices[is_real]] = True
        return values, has_prediction


def _read_columns(examples: Sequence[Mapping[str, Any]], example_ids: ExampleIds) -> Columns:
    """Returns columns whose axes are the nodes, the tokens, the listed nodes and the graphs."""
    if not examples:
        empty_example = dict.fromkeys(_AXIS_BY_KEY, np.zeros(0, np.int32))
        return _read_columns([empty_example], [0]).take(slice(0, 0))
    builder = Builder(GRAPHS, example_ids, is_leaf=is_rows)
    tree = builder.add_subtree((), examples)
    leaves = {leaf.name: leaf for leaf in builder.get_numeric_leaves()}
    if not {"tokens", "token_counts", "labels"} <= leaves.keys() <= _AXIS_BY_KEY.keys():
        raise ValueError(
            "Each example must be a dict of numeric 'tokens', 'token_counts' and 'labels', "
            f"and optionally 'nodes' and 'selectors'. Got {sorted(leaves)}."
        )
    builder.leaf_by_name = {name: leaves[name] for name in _AXIS_BY_KEY if name in leaves}
    builder.add_axis(_NODES)
    builder.add_axis(TOKENS)
    if "nodes" in leaves:
        builder.add_axis(_LISTED_NODES)
    for name, leaf in leaves.items():
        leaf.axis = _AXIS_BY_KEY[name] if _AXIS_BY_KEY[name] in builder.axes else _NODES.name
        leaf.targets = (_NODES.name,) if name == "nodes" else ()
    columns = builder.build(tree)
    columns.check_device_values(example_ids)
    check_float_rounding(columns)
    data = columns.data
    counts = columns.counts
    data.setdefault("selectors", np.zeros(len(data["labels"]), np.int32))
    if "nodes" not in leaves:
        data["nodes"] = concatenate_ranges(np.zeros_like(counts[:, 0]), counts[:, 0])
        counts = counts[:, [0, 1, 0, 2]]
    schema = Schema((_NODES, TOKENS, _LISTED_NODES, GRAPHS), ())
    return Columns.from_part(schema, Part(data), counts)


class NodeSequences:
    """The tokens and listed nodes of some graphs, truncated together.

    A graph keeps its first `max_nodes` listed nodes that have tokens, and at most `length`
    of those tokens. A node left without tokens gets no slot.

    Args:
        examples: A dict for each graph, with the keys that `NodeSequenceLoader` lists.
        example_ids: The id of each graph in error messages.
        length: The number of tokens in a row.
        max_nodes: The number of node slots in a row.

    Attributes:
        columns: The fields of a `NodeSequenceBatch`.
        length_by_axis: The padded length of each axis of `columns` in one row.
        node_indices: `int64[S]`, for each slot in `columns`, its index among all graphs' nodes.
        n_node: `int32[G]`, the number of nodes in each graph, listed or not.
        cut_tokens: The number of truncated tokens.
        cut_nodes: The number of listed nodes that have tokens, but no slot.
    """

    def __init__(
        self, examples: Sequence[Any], example_ids: ExampleIds, length: int, max_nodes: int
    ) -> None:
        self.length_by_axis = {TOKENS.name: length, _SLOTS.name: max_nodes, GRAPHS.name: 1}
        source = _read_columns(examples, example_ids)
        n_node, n_token, n_listed, n_graph = source.counts.T
        node_starts, token_starts, _, graph_starts = source.starts.T[:4]
        graph_indices = np.arange(len(source)).repeat(n_listed)
        token_counts = read_counts(
            "token_counts", source.data["token_counts"], np.array(example_ids)[graph_indices]
        )
        node_indices = source.data["nodes"].astype(np.int64) + node_starts[graph_indices]
        _check_graphs(source, example_ids, graph_indices, token_counts, node_indices)

        has_tokens = token_counts > 0
        graph_indices = graph_indices[has_tokens]
        node_indices = node_indices[has_tokens]
        token_counts = token_counts[has_tokens]
        n_slot = np.bincount(graph_indices, minlength=len(source))
        slots = concatenate_ranges(np.zeros_like(n_slot), n_slot)
        token_positions = compute_starts(token_counts) - token_starts[graph_indices]
        kept_counts = (slots < max_nodes) * (length - token_positions).clip(0, token_counts)
        kept_n_token = np.bincount(graph_indices, kept_counts, len(source)).astype(np.int32)
        kept_n_slot = np.bincount(graph_indices[kept_counts > 0], minlength=len(source))
        self.cut_tokens = int(n_token.sum() - kept_counts.sum())
        self.cut_nodes = int((kept_counts == 0).sum())
        self.node_indices = node_indices
        self.n_node = n_node

        selectors = source.data["selectors"][node_indices].astype(int)
        data = {
            "tokens": source.data["tokens"],
            "segment_ids": slots.astype(np.int32).repeat(token_counts),
            "selector_vectors": np.eye(2, dtype=np.int32)[selectors],
            "node_y": source.data["labels"][node_indices],
            "nodes": (node_indices - node_starts[graph_indices]).astype(np.int32),
            "n_node": np.ascontiguousarray(n_node),
        }
        field_axes = (TOKENS, TOKENS, _SLOTS, _SLOTS, _SLOTS, GRAPHS)
        fields = []
        for (name, values), axis in zip(data.items(), field_axes, strict=True):
            targets = (_SLOTS.name,) if name == "segment_ids" else ()
            fields.append(Field((name,), axis.name, values.dtype, values.shape[1:], targets))
        starts = np.stack([token_starts, compute_starts(n_slot), graph_starts], 1)
        counts = np.stack([kept_n_token, kept_n_slot, n_graph], 1, dtype=np.int32)
        schema = Schema((TOKENS, _SLOTS, GRAPHS), tuple(fields))
        self.columns = Columns(schema, (Part(data),), starts, counts).narrow_dtypes()

    def make_gatherer(
        self, leading_shape: tuple[int, ...], pad_token: int, fill: Fill | None = None
    ) -> Gatherer[NodeSequenceBatch]:
        """Returns the gatherer of a `NodeSequenceBatch`.

        Args:
            leading_shape: The leading dimensions of each array. The last is the number of rows.
            pad_token: The padding value of `tokens`.
            fill: A dict with the padding value of `"labels"`. The default is zero.
        """
        fill = {} if fill is None else fill
        if not isinstance(fill, Mapping):
            raise TypeError(f"fill must be a dict such as {{'labels': -1}}, got {fill!r}.")
        if fill.keys() - {"labels"}:
            raise ValueError(
                f"fill= has the keys {list(fill)}, but accepts only 'labels'. For the tokens, use "
                "pad_token=."
            )
        schema = self.columns.schema
        outputs = make_field_outputs(schema, {"nodes": -1})
        outputs["tokens"] = outputs["tokens"].with_fill(pad_token, "pad_token")
        if fill:
            outputs["node_y"] = outputs["node_y"].with_fill(fill["labels"], "fill['labels']")
        # `segment_ids` indexes the slots, so the gatherer shifts it by their left padding.
        outputs["segment_ids"] = outputs["segment_ids"].with_fill(self.length_by_axis[_SLOTS.name])
        return Gatherer(
            schema,
            NodeSequenceBatch(**outputs, ids=make_ids_output(schema)),
            self.length_by_axis,
            leading_shape,
            pad_first=[TOKENS.name, _SLOTS.name],
            squeeze=[GRAPHS.name],
        )


def _check_graphs(
    source: Columns,
    example_ids: ExampleIds,
    graph_indices: np.ndarray,
    token_counts: np.ndarray,
    node_indices: np.ndarray,
) -> None:
    """Raises unless the token counts, listed nodes and selectors are valid.

    Args:
        source: The result of `_read_columns`.
        example_ids: The id of each graph in error messages.
        graph_indices: `int[L]`, the graph of each listed node.
        token_counts: `int[L]`, the number of tokens of each listed node.
        node_indices: `int[L]`, the index of each listed node among all graphs' nodes.
    """
    n_node, n_token, n_listed = source.counts.T[:3]
    totals = np.diff(compute_offsets(token_counts)[compute_offsets(n_listed)])
    if (totals != n_token).any():
        index = (totals != n_token).argmax()
        raise ValueError(
            f"Graph {example_ids[index]} has {n_token[index]} tokens, but its token_counts add up "
            f"to {totals[index]}."
        )
    is_duplicate = np.bincount(node_indices)[node_indices] > 1
    if is_duplicate.any():
        index = graph_indices[is_duplicate.argmax()]
        raise ValueError(f"Graph {example_ids[index]} lists a node twice in nodes.")
    selectors = source.data["selectors"]
    if selectors.ndim != 1:
        raise ValueError(
            f"selectors must be one 0 or 1 per node, not rows of {selectors.shape[1:]}."
        )
    is_invalid = (selectors != 0) & (selectors != 1)
    if is_invalid.any():
        index = n_node.cumsum().searchsorted(is_invalid.argmax(), side="right")
        raise ValueError(
            f"Graph {example_ids[index]} has {selectors[is_invalid][0]} in selectors, not 0 or 1."
        )
