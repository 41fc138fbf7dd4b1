"""Adds the edges within a cutoff to atomic structures."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jraph import GraphsTuple

from jbatch._src.atoms.frames import FrameChunk, FrameReader
from jbatch._src.atoms.labels import build_columns, make_label_specs
from jbatch._src.columns.columns import Columns
from jbatch._src.columns.edges import (
    check_geometry_fields,
    make_edge_fields,
    read_edge_edit,
    set_stored_edges,
)
from jbatch._src.columns.examples import annotate_array
from jbatch._src.core.radius import (
    EDGE_AXIS,
    Cutoff,
    EdgeOrder,
    Radius,
    get_max_cutoff,
    parse_radii,
)
from jbatch._src.core.schema import FieldSpec
from jbatch._src.ingest.options import ReadOptions
from jbatch._src.ingest.values import is_text
from jbatch._src.radius.graphs import get_structure, replace_edges
from jbatch._src.radius.search import Structures, find_edges, import_cell_list

if TYPE_CHECKING:
    from ase import Atoms


def radius_graph(atoms: Atoms, cutoff: Cutoff, *, edge_order: EdgeOrder = "senders") -> GraphsTuple:
    """Returns one structure in the format of `GraphStore.from_atoms`, for `collate`.

    The graph has the numeric entries of `atoms.arrays` and `atoms.info`. Calculator results are
    omitted, so its set of fields does not change when the atoms move. It shares no memory with
    `atoms`.

    Args:
        atoms: The structure, an `ase.Atoms`.
        cutoff: Atoms closer than this distance get an edge in each direction. A dict gives
            several edge axes, as for `GraphStore.from_atoms`.
        edge_order: The endpoint by which edges are sorted, `"senders"` or `"receivers"`.

    Examples:
        >>> from ase.build import bulk
        >>> graph = jbatch.radius_graph(bulk("Cu"), cutoff=3.0)
        >>> graph.nodes["numbers"], graph.edges["shift"].shape
        (array([29], dtype=int32), (12, 3))
    """
    radii = parse_radii(cutoff, edge_order)
    reader = FrameReader(get_max_cutoff(radii))
    graph = reader.read_frame(atoms, "the structure", include_results=False)
    for part in (graph.nodes, graph.globals):
        non_numeric_keys = [key for key, value in part.items() if value is None or is_text(value)]
        for key in non_numeric_keys:
            del part[key]
    field_specs = make_label_specs(tuple(graph.nodes), tuple(graph.globals))
    structure = get_structure(graph)
    assert structure is not None
    for axis, radius in radii.items():
        graph = replace_edges(graph, axis, find_edges(structure, *radius))
        if axis != EDGE_AXIS:
            field_specs += tuple(
                FieldSpec(field.path, axis, field.targets, False)
                for field in make_edge_fields(axis, None)
            )
    return graph._replace(n_node=annotate_array(graph.n_node, field_specs))


@dataclass(frozen=True)
class RadiusGraphJob:
    """A job for `run_jobs` that adds edges to a chunk of frames and yields their columns.

    Attributes:
        radii: The cutoff and the order of each edge axis.
        store_edges: Whether the columns hold the edges, or only their number.
        options: The read options, such as `exclude_keys`.
    """

    radii: dict[str, Radius]
    store_edges: bool
    options: ReadOptions

    def __post_init__(self) -> None:
        import_cell_list()  # Raises now, instead of at the first large structure.

    def __call__(self, chunk: FrameChunk) -> Iterator[Columns]:
        first_index, frames = chunk
        if not frames:
            yield build_columns(frames, first_index, self.options)
            return
        no_edges = np.zeros(1, np.int32)
        graphs = [frame._replace(n_edge=no_edges) for frame in frames]
        columns = build_columns(graphs, first_index, self.options)
        is_excluded = self.options.is_excluded
        if self.store_edges:
            structures = _concatenate_geometry(frames, first_index)  # `columns` may exclude it.
            edges = {axis: find_edges(structures, *radius) for axis, radius in self.radii.items()}
            yield set_stored_edges(columns, edges, is_excluded)
            return
        check_geometry_fields(columns.schema, "Do not exclude it, or use store_edges=True.")
        yield read_edge_edit(columns, self.radii, is_excluded, first_index).apply(columns)


def _concatenate_geometry(frames: list[GraphsTuple], first_index: int) -> Structures:
    """Returns the geometry of `frames`, which errors number from `first_index`."""
    return Structures(
        np.concatenate([frame.nodes["positions"] for frame in frames]),
        np.concatenate([frame.n_node for frame in frames]),
        np.concatenate([frame.globals["cell"] for frame in frames]),
        np.concatenate([frame.globals["pbc"] for frame in frames]),
        range(first_index, first_index + len(frames)),
    )
