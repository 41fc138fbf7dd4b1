"""`GraphStore`, a columnar dataset of graphs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from jraph import GraphsTuple
from numpy.typing import ArrayLike

from jbatch._src.atoms.constraints import fill_move_mask
from jbatch._src.atoms.conversion import convert_frames
from jbatch._src.atoms.frames import FrameReader
from jbatch._src.atoms.reader import RadiusGraphJob
from jbatch._src.columns.edges import check_geometry_fields, infer_edge_order, read_edge_edit
from jbatch._src.core.axes import ENDPOINTS
from jbatch._src.core.radius import Cutoff, EdgeOrder, get_max_cutoff, parse_radii
from jbatch._src.formats.arrow.edge_table import read_edge_table
from jbatch._src.formats.arrow.node_ids import decode_node_ids
from jbatch._src.formats.arrow.sources import to_table_source
from jbatch._src.formats.graphs import GraphReader, read_arrays, to_graph_collection
from jbatch._src.ingest.options import Axes, EdgeIndexShape, ReadKeywords, ReadOptions, Target
from jbatch._src.store.store import PathLike, Store

if TYPE_CHECKING:
    from jbatch._src.atoms.conversion import Source

# One array, or for heterogeneous graphs a dict of arrays by type.
ByType = ArrayLike | Mapping[Any, ArrayLike]


class GraphStore(Store):
    """A dataset of graphs, validated once and stored as one array per field.

    `store[i]` is a `jraph.GraphsTuple`. `store[ids]` is a subset that shares the data.

    Examples:
        >>> store = jbatch.GraphStore.from_arrays(
        ...     n_node=[2, 3], n_edge=[1, 2], senders=[0, 0, 2], receivers=[1, 1, 0],
        ...     nodes={"x": [1.0, 2.0, 3.0, 4.0, 5.0]}, globals={"name": ["a", "b"]})
        >>> store[1].nodes, store.sizes["n_edge"], store.strings(1)
        ({'x': array([3., 4., 5.])}, array([1, 2], dtype=int32), {'globals.name': 'b'})
    """

    _example_class = GraphsTuple
    _reader_class = GraphReader

    @property
    def declarations(self) -> dict[str, Any]:
        """The `axes=`, `index_fields=` and `optional=` options that describe this store's fields.

        Graphs returned by the store carry these as array annotations. Converting all their arrays,
        to JAX or to lists for example, loses them; pass `**store.declarations` to read such graphs.
        """
        features = [field for field in self.columns.schema.fields if not field.is_endpoint]
        options: dict[str, Any] = {
            "axes": {field.name: field.axes for field in features},
            "index_fields": {
                field.name: field.targets if len(field.targets) > 1 else field.targets[0]
                for field in features
                if field.targets
            },
        }
        optional_names = [field.name for field in features if field.optional]
        if optional_names:
            options["optional"] = optional_names
        return options

    @classmethod
    def from_graphs(
        cls,
        graphs: Iterable[Any],
        *,
        axes: Mapping[str, Axes] | None = None,
        index_fields: Mapping[str, Target] | None = None,
        exclude_keys: Sequence[str] | None = None,
        optional: Sequence[str] | None = None,
        edge_index_layout: EdgeIndexShape | None = None,
    ) -> Self:
        """Copies graphs into a store.

        A (nested) list of numbers is one array, and a list of arrays is several fields. Masked
        arrays raise an error. In a tuple of several graphs, indices are relative to the tuple's
        first row. A PyG attribute on an extra axis is stored in `globals`.

        Args:
            graphs: jraph tuples (of one graph or several), PyG `Data` or `HeteroData`,
                dicts with jraph's, PyG's or OGB's keys, OGB `(dict, label)` pairs, networkx
                graphs, or scipy sparse matrices. A networkx graph's nodes are numbered in iteration
                order, an undirected edge becomes two directed edges, and attributes keep their
                names in `nodes`, `edges` and `globals`. A matrix has an edge from row to column for
                each stored entry, with the value in `edges["weight"]`.
            axes: The axis of each field that is on an extra axis or whose axis cannot be inferred,
                as in `{"edges.kj": "n_triplet"}`. With `("n_node", "n_node")`, a field is
                `[n, n, ...]` in each graph, and is batched into `Batch.pairs`.
            index_fields: The axis that each index field points into, as in
                `{"edges.reverse": "n_edge"}`. A tuple gives one axis per column, and `None`
                declares that a field is not an index.
            exclude_keys: The names of fields to omit. A name that matches no field is ignored,
                unless it is a likely misspelling of one.
            optional: The names of fields that may be missing, `None` or all NaN in some graphs.
                `Batch.present` returns their masks.
            edge_index_layout: The shape of every `edge_index`, `"[2, E]"` or `"[E, 2]"`. By default
                it follows from the shapes, and is `[2, E]`, as in PyG, if all are `[2, 2]`.
        """
        collection = to_graph_collection(graphs)
        read_options = ReadOptions.from_keywords(
            axes, index_fields, exclude_keys, optional, edge_index_layout
        )
        return cls._read_examples(collection, read_options)

    @classmethod
    def write(cls, path: PathLike, graphs: Iterable[Any], **options: Unpack[ReadKeywords]) -> Self:
        """Streams graphs to disk in bounded memory, and opens the resulting store.

        Args:
            path: The output directory.
            graphs: Graphs in any format that `from_graphs` accepts.
            **options: The read options of `from_graphs`.
        """
        return cls._write_examples(
            path, to_graph_collection(graphs), ReadOptions.from_keywords(**options)
        )

    @classmethod
    def from_arrow(
        cls, source: Any, *, path: PathLike | None = None, **options: Unpack[ReadKeywords]
    ) -> Self:
        """Copies a table with one graph per row into a store. Requires the `arrow` extra.

        The result equals `from_graphs` on the rows as dicts, except that numbers keep their
        column's dtype instead of becoming 64-bit. Columns have PyG's, OGB's or jraph's names.
        A struct is a dict of fields.

        A null is an error unless its column is listed in `optional`, the column contains strings,
        or the example has no rows on its axis. A null inside a list of numbers is always an error.

        Args:
            source: A `pyarrow` table, batch, reader or dataset, a Polars or pandas frame, a
                Hugging Face `Dataset`, or the path of a Parquet file or directory, or a list of
                such paths. A `Dataset` with a transform is read row by row through the transform.
            path: An output directory to stream the store to, in bounded memory. By default the
                store is built in memory.
            **options: The read options of `from_graphs`.

        Examples:
            >>> import pyarrow as pa
            >>> table = pa.table({"x": [[1.0, 2.0], [3.0]], "edge_index": [[[0], [1]], []]})
            >>> jbatch.GraphStore.from_arrow(table).sizes["n_edge"]
            array([1, 0], dtype=int32)
        """
        read_options = ReadOptions.from_keywords(**options)
        table_source = to_table_source(source)
        if path is None:
            return cls._read_examples(table_source, read_options)
        return cls._write_examples(path, table_source, read_options)

    @classmethod
    def from_edge_table(
        cls,
        edges: Any,
        nodes: Any = None,
        *,
        source: str = "src",
        target: str = "dst",
        node_id: str = "id",
        undirected: bool = False,
        exclude_keys: Sequence[str] | None = None,
    ) -> Self:
        """Copies a table of edges into a store of one graph. Requires the `arrow` extra.

        Ids may be numbers, strings, bytes, UUIDs, dates or timestamps. `get_node_ids` returns them.
        Edge `i` is row `i` of `edges`, and node `i` is row `i` of `nodes`. `NeighborLoader`'s
        `seeds` are these node indices, not the table's ids.

        `source` and `target` share one id space: user 0 and item 0 are one node, and negatives are
        sampled from all nodes. For a heterogeneous user-item graph, number each column with
        `np.unique(ids, return_inverse=True)`, and pass dicts by type to `from_arrays`.

        The other columns become fields of the edges or the nodes. Numbers keep their dtype, lists
        of one length become rows, a struct is a dict of fields, and text is in `strings`. Dates and
        timestamps become `datetime64` in UTC, for `NeighborLoader`'s `time_field`.

        Args:
            edges: A table with a row per edge, in any form that `from_arrow` accepts.
            nodes: A table with a row per node. By default the nodes are the distinct ids in
                `edges`, in ascending order.
            source: The name of the column of `edges` with the id of each edge's sender.
            target: The name of the column of `edges` with the id of each edge's receiver.
            node_id: The name of the column of `nodes` with each node's id.
            undirected: Whether to append the reverse of each edge that is not a self-loop, with
                the same fields. A pair that the table lists in both directions then has two edges
                in each.
            exclude_keys: The names of columns to omit.

        Raises:
            ValueError: If an id or a number is null, two nodes have one id, or an edge has an id
                that is not in `nodes`.

        Examples:
            >>> import pyarrow as pa
            >>> edges = pa.table({"src": ["bo", "cy"], "dst": ["al", "bo"], "weight": [0.5, 2.0]})
            >>> store = jbatch.GraphStore.from_edge_table(edges, undirected=True)
            >>> store.get_node_ids().tolist(), store.field("senders").tolist()
            (['al', 'bo', 'cy'], [1, 2, 0, 1])
        """
        columns = read_edge_table(
            edges,
            nodes,
            source=source,
            target=target,
            node_id=node_id,
            undirected=undirected,
            options=ReadOptions.from_keywords(exclude_keys=exclude_keys),
        )
        return cls(columns)

    def get_node_ids(self, index: int = 0) -> np.ndarray:
        """Returns `[N]`, the original id of each node of a graph from `from_edge_table`.

        The ids are saved with the store, but are not in batches: index the result by `"n_id"`.
        Each call decodes all of them. Strings, bytes and decimals have the dtype `object`.

        Args:
            index: The graph's index in the store.

        Examples:
            >>> import pyarrow as pa
            >>> store = jbatch.GraphStore.from_edge_table(pa.table({"src": [2**40], "dst": [7]}))
            >>> store.get_node_ids().tolist()
            [7, 1099511627776]
        """
        return decode_node_ids(self.strings(index))

    @classmethod
    def from_atoms(
        cls,
        frames: Source | Iterable[Source],
        *,
        cutoff: Cutoff,
        edge_order: EdgeOrder = "senders",
        store_edges: bool = True,
        workers: int = 0,
        path: PathLike | None = None,
        axes: Mapping[str, Axes] | None = None,
        exclude_keys: Sequence[str] | None = None,
    ) -> Self:
        """Copies atomic structures into a store, with edges between the atoms within a cutoff.

        The fields have ASE's names. Nodes have `numbers` and `positions`, edges an `int32[E, 3]`
        `shift` for `nn.edge_vectors`, and globals `cell` and `pbc`. A missing cell vector of a
        non-periodic direction becomes a unit vector orthogonal to the others, so no volume is zero:
        a molecule's is 1. In batches of graphs that have `positions`, `shift`, `cell` and `pbc`,
        the padding cell is the identity.

        The labels are `arrays`, on the nodes; `info`, in the globals; and a calculator's
        `results`, in float64 and on the axis that ASE defines for each. Any other result is on the
        nodes if its name starts with `node_`, and otherwise in the globals. A result replaces an
        entry of the same name. A database row's key-value pairs count as `info`, and its `data` as
        results. No calculation is run. `FixAtoms` and `FixCartesian` become the label `move_mask`,
        and are not applied. If any structure has it, it is true in those without a constraint.
        Every other label is optional, with its mask in `Batch.present`. A label whose name ends in
        `stress`, `stresses`, `virial` or `virials` has 3 x 3 rows, even if the input is in Voigt
        notation. Strings, and the `repr` of other objects, are in `strings`.

        Args:
            frames: An `ase.Atoms`, the path of a file that `ase.io` reads, an `ase.db` connection
                or row, or any iterable of them. A generator may mutate and yield the same `Atoms`
                object repeatedly.
            cutoff: The distance below which two atoms get an edge in each direction, for each
                periodic image. A dict gives a cutoff for `"n_edge"` and for each further edge
                axis, whose `senders`, `receivers` and `shift` are in `Batch.extras[axis]`.
            edge_order: The endpoint by which edges are sorted, `"senders"` or `"receivers"`.
                Batches are sorted too, including their padding.
            store_edges: Whether to keep the edges. If `False`, the store keeps their number, and
                computes them whenever it is read, with the same result. They then follow the
                atoms that `with_fields`, `map` or a loader's `transform=` moves.
            workers: The number of processes that parse XYZ, `.db` and `.aselmdb` files and compute
                neighbour lists, or 0 to use this process.
            path: An output directory to stream the store to, in bounded memory. By default the
                store is built in memory.
            axes: The axis of each entry of `info` or of the results that is not one row per
                structure: `"n_node"`, a new axis such as `"n_band"`, or `("n_node", "n_node")` for
                `[n, n, ...]`. On those pairs, a `[3 * n, 3 * n]` Hessian becomes `[n, n, 3, 3]`.
            exclude_keys: The names of fields to omit.

        Raises:
            ValueError: If a frame has changed since its results were computed, is periodic
                without a cell, or has more edges than fit in a graph or in memory.

        Examples:
            >>> from ase.build import bulk, molecule
            >>> store = jbatch.GraphStore.from_atoms([bulk("Cu"), molecule("H2O")], cutoff=3.0)
            >>> store.sizes["n_edge"], store.field("numbers")
            (array([12,  6], dtype=int32), array([29,  8,  1,  1], dtype=int32))
        """
        radii = parse_radii(cutoff, edge_order)
        options = ReadOptions.from_keywords(axes, exclude_keys=exclude_keys)
        reader = FrameReader(get_max_cutoff(radii), options)
        job = RadiusGraphJob(radii, store_edges, reader.options)
        return convert_frames(cls, frames, reader, job, workers, path)

    @classmethod
    def _concat_stores(
        cls,
        stores: Sequence[Store],
        names: list[str],
        optional: tuple[str, ...],
        keep_parts: bool = False,
    ) -> Self:
        return fill_move_mask(super()._concat_stores(stores, names, optional, keep_parts))

    def with_cutoff(self, cutoff: Cutoff, *, edge_order: EdgeOrder | None = None) -> Self:
        """Returns these atomic structures with other edges, as with `store_edges=False`.

        It counts the new edges once, and shares all arrays of atoms and labels.

        Args:
            cutoff: One cutoff, or one for each edge axis, as for `from_atoms`. It replaces all
                edge axes of this store.
            edge_order: `"senders"` or `"receivers"`. The default is this store's order.

        Raises:
            ValueError: If `positions`, `cell` or `pbc` is missing, or if a field other than
                `shift` is on the edges or indexes them.

        Examples:
            >>> from ase.build import bulk
            >>> store = jbatch.GraphStore.from_atoms(bulk("Cu"), cutoff=3.0)
            >>> store.with_cutoff(4.0).sizes["n_edge"]
            array([18], dtype=int32)
        """
        schema = self.columns.schema
        if not len(self) and not schema.field_by_name.keys() - ENDPOINTS:
            return self
        check_geometry_fields(schema, "Add it with with_fields, or use GraphStore.from_atoms.")
        if edge_order is None:
            edge_order = infer_edge_order(self.columns)
        radii = parse_radii(cutoff, edge_order)
        return self._apply_edit(read_edge_edit(self.columns, radii))

    @classmethod
    def from_arrays(
        cls,
        *,
        n_node: ByType,
        n_edge: ByType,
        senders: ByType,
        receivers: ByType,
        nodes: Any = None,
        edges: Any = None,
        globals: Any = None,
        sizes: Mapping[str, ArrayLike] | None = None,
        **options: Unpack[ReadKeywords],
    ) -> Self:
        """Copies graphs that are already concatenated into a store.

        For heterogeneous graphs, every argument from `n_node` to `edges` is a dict by type. A
        field on node pairs is a list with one `[n, n, ...]` array per graph, or the concatenation
        of their rows. Memory-mapped arrays are not copied, so do not modify their files.

        Args:
            n_node: `int[G]`, nodes per graph.
            n_edge: `int[G]`, edges per graph.
            senders: `int[E]`, the source node of each edge, local to its graph.
            receivers: `int[E]`, the target node of each edge, local to its graph.
            nodes: The node features, a pytree of `[N, ...]`.
            edges: The edge features, a pytree of `[E, ...]`.
            globals: The graph features, a pytree of `[G, ...]`.
            sizes: `int[G]`, rows per graph, for each extra axis in `axes`.
            **options: The read options of `from_graphs`.
        """
        graphs = GraphsTuple(nodes, edges, receivers, senders, globals, n_node, n_edge)
        columns = read_arrays(graphs, sizes or {}, ReadOptions.from_keywords(**options))
        return cls(columns.narrow_dtypes())
