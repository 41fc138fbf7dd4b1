"""Collates DGL graphs, which are detected by duck typing."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from jbatch.torch.containers import check_keys


def is_dgl_graph(value: Any) -> bool:
    """Returns whether `value` has the methods of a DGL graph."""
    return all(callable(getattr(value, name, None)) for name in ("num_nodes", "num_edges", "edges"))


def collate_dgl_graphs(graphs: Sequence[Any]) -> Any:
    """Returns one disjoint graph: a `DGLGraph` for such inputs, otherwise a `DisjointGraph`."""
    dgl = sys.modules.get("dgl")
    if dgl is not None and isinstance(graphs[0], dgl.DGLGraph):
        return dgl.batch(list(graphs))
    return DisjointGraph(graphs)


class DisjointGraph:
    """A disjoint union of graphs, with the methods and features of a batched DGL graph."""

    def __init__(self, graphs: Sequence[Any]) -> None:
        self.batch_size = len(graphs)
        self._node_counts = torch.tensor([graph.num_nodes() for graph in graphs])
        self._edge_counts = torch.tensor([graph.num_edges() for graph in graphs])
        node_offsets = self._node_counts.cumsum(0) - self._node_counts
        offset_by_edge = node_offsets.repeat_interleave(self._edge_counts)
        sides = zip(*(graph.edges() for graph in graphs), strict=True)
        self._endpoints = tuple(
            torch.cat([torch.as_tensor(indices).long() for indices in side]) + offset_by_edge
            for side in sides
        )
        self.ndata = _concatenate_features(graphs, "ndata")
        self.edata = _concatenate_features(graphs, "edata")

    def num_nodes(self) -> int:
        """Returns the total node count."""
        return int(self._node_counts.sum())

    def num_edges(self) -> int:
        """Returns the total edge count."""
        return int(self._edge_counts.sum())

    def edges(self) -> tuple[torch.Tensor, ...]:
        """Returns the source and destination indices, each `int64[E]`."""
        return self._endpoints

    def batch_num_nodes(self) -> torch.Tensor:
        """Returns `int64[G]`, the node count of each graph."""
        return self._node_counts

    def batch_num_edges(self) -> torch.Tensor:
        """Returns `int64[G]`, the edge count of each graph."""
        return self._edge_counts


def _concatenate_features(graphs: Sequence[Any], attribute_name: str) -> dict[str, torch.Tensor]:
    features = [getattr(graph, attribute_name, {}) for graph in graphs]
    check_keys(dict(enumerate(features)), attribute_name)
    return {
        key: torch.cat([torch.as_tensor(mapping[key]) for mapping in features])
        for key in features[0]
    }
