"""The base class of graph and sequence stores: indexing, concatenation, editing and saving."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.columns.columns import Columns
from jbatch._src.columns.edges import EdgeEdit, recount_edges
from jbatch._src.columns.examples import ExampleViews
from jbatch._src.columns.strings import decode_record
from jbatch._src.core.locations import Location, PathLike, RemotePath, parse_location
from jbatch._src.core.radius import GEOMETRY_SHAPES
from jbatch._src.core.validation import check_integer, check_seed
from jbatch._src.formats.arrow.reader import read_tables
from jbatch._src.formats.arrow.sources import is_table
from jbatch._src.formats.graphs import GraphReader
from jbatch._src.formats.pyg.in_memory import InMemoryGraphs
from jbatch._src.formats.snapshots import copy_examples, iterate_chunks
from jbatch._src.ingest.null_fields import add_null_fields
from jbatch._src.ingest.options import Axes, ReadKeywords, ReadOptions, Target, to_name_tuple
from jbatch._src.ingest.reader import Reader
from jbatch._src.ingest.values import read_ids
from jbatch._src.store.concatenation import concatenate_stores, consolidate_chunks
from jbatch._src.store.downloading import open_remote_store
from jbatch._src.store.editing import FieldEdit, apply_edit, read_edit, read_field
from jbatch._src.store.lineage import ReduceTuple, append_step, concatenate_lineages
from jbatch._src.store.manifest import list_parts
from jbatch._src.store.mapping import MapJob, run_jobs, split_into_tasks
from jbatch._src.store.opening import open_store
from jbatch._src.store.uploading import upload_store
from jbatch._src.store.verification import verify_columns, verify_copied_files
from jbatch._src.store.writing import split_into_chunks, write_store


class Store:
    """An immutable collection of variable-size examples, validated once and stored by field."""

    _example_class: ClassVar[type]
    _reader_class: ClassVar[type[Reader]]

    def __init__(
        self,
        columns: Columns,
        reduce_tuple: ReduceTuple | None = None,
        part_indices: np.ndarray | None = None,
    ) -> None:
        if not isinstance(columns, Columns):
            name = type(self).__name__
            raise TypeError(f"Build a {name} with one of its from_ methods, or {name}.open.")
        self.columns = columns
        # Recreates a disk-backed store in another process without pickling the data on disk.
        self._reduce_tuple = reduce_tuple
        # The value of `parts`, or `None` if the store is not a concatenation.
        self._part_indices = part_indices

    @classmethod
    def _read_examples(cls, examples: Any, options: ReadOptions) -> Self:
        """Returns a store of `examples`, which may be in any supported format or a store."""
        reader = cls._reader_class(options)
        if not isinstance(examples, Store):
            chunks = _read_chunks(reader, examples, bounded=False)
            columns = consolidate_chunks([chunk.narrow_dtypes() for chunk in chunks])
            return cls(add_null_fields(columns, options.field_log))
        cls._check_store_type(examples)
        if options:
            columns = reader.read_columns(examples.columns).narrow_dtypes()
            return cls(columns, None, examples._part_indices)
        return cls(examples.columns, examples._reduce_tuple, examples._part_indices)

    @classmethod
    def _write_examples(cls, path: PathLike, examples: Any, options: ReadOptions) -> Self:
        """Writes `examples` to the directory `path` in bounded memory, and opens the result."""
        reader = cls._reader_class(options)
        if isinstance(examples, Store):
            cls._check_store_type(examples)
            verify_copied_files(examples.columns, options.is_excluded)
            return cls._from_chunks(
                _reread_chunks(reader, examples.columns), path, examples._part_indices
            )
        chunks = _read_bounded_chunks(reader, examples)
        return cls._from_chunks((chunk.narrow_dtypes() for chunk in chunks), path)

    @classmethod
    def _from_chunks(
        cls,
        chunks: Iterable[Columns],
        path: PathLike | None,
        part_indices: np.ndarray | None = None,
    ) -> Self:
        """Returns a store of one or more `chunks`: on disk at `path`, or in memory for `None`."""
        if path is None:
            return cls(consolidate_chunks(list(chunks)), None, part_indices)
        return cls._open_directory(cls._save_chunks(path, chunks, part_indices, cache=True))

    @classmethod
    def _save_chunks(
        cls,
        path: PathLike,
        chunks: Iterable[Columns],
        part_indices: np.ndarray | None,
        *,
        cache: bool,
    ) -> Location:
        """Saves `chunks` at `path`, and returns it resolved. `cache` keeps a copy of an upload."""
        location = _resolve_location(path)
        if isinstance(location, RemotePath):
            upload_store(location, chunks, cls._example_class, part_indices, cache=cache)
        else:
            write_store(location, chunks, cls._example_class, part_indices)
        return location

    @classmethod
    def _check_store_type(cls, store: object) -> Store:
        if not isinstance(store, Store) or store._example_class is not cls._example_class:
            raise TypeError(f"Expected a {cls.__name__}, not a {type(store).__name__}.")
        return store

    @property
    def sizes(self) -> dict[str, np.ndarray]:
        """For each ragged axis, a read-only `int32[G]` of each example's row count."""
        return self.columns.sizes

    @property
    def parts(self) -> np.ndarray:
        """`int32[G]`, the position of each example's store in the `concat` or `open` call.

        Saving keeps it, and so does opening one path. Opening a list or a pattern replaces it.
        """
        if self._part_indices is None:
            return np.zeros(len(self), np.int32)
        return self._part_indices.copy()

    @cached_property
    def _examples(self) -> ExampleViews:
        return ExampleViews(self.columns)

    def __len__(self) -> int:
        return len(self.columns.counts)

    def _normalize_index(self, index: Any) -> int:
        """Returns `index` as a non-negative `int`, after checking its bounds."""
        example_count = len(self.columns.counts)
        index = operator.index(index)
        if not -example_count <= index < example_count:
            raise IndexError(f"Id {index} is out of range for {example_count} examples.")
        return index % example_count

    @overload
    def __getitem__(self, index: int | np.integer) -> Any: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> Self: ...
    def __getitem__(self, index: Any) -> Any:
        """Returns an example, or for a slice, mask or list of ids a store that shares the data."""
        if type(index) is int and 0 <= index < len(self.columns.counts):
            return self._examples[index]
        if not isinstance(index, slice | str) and np.ndim(index) == 0:
            return self._examples[self._normalize_index(index)]
        if isinstance(index, str):
            raise TypeError(f"A store is indexed by example. For a field, use field({index!r}).")
        ids = read_ids(index, len(self))
        reduce_tuple = None
        if self._reduce_tuple:
            reduce_tuple = append_step(self._reduce_tuple, index if type(index) is slice else ids)
        part_indices = None if self._part_indices is None else self._part_indices[ids]
        return type(self)(self.columns.take(ids), reduce_tuple, part_indices)

    def __iter__(self) -> Iterator[Any]:
        return self._examples.iterate(np.arange(len(self)))

    def strings(self, index: int) -> dict[str, Any]:
        """Returns the string fields of an example by dotted path. Batches exclude these fields.

        Args:
            index: The non-negative id of the example, such as an entry of `batch.ids`.
        """
        if operator.index(index) < 0:
            raise IndexError(f"Id {index} must be non-negative. In batch.ids, -1 marks padding.")
        return decode_record(self.columns.get_string_record(self._normalize_index(index)))

    def split(self, fractions: Sequence[float], *, seed: int = 0) -> list[Self]:
        """Returns random disjoint subsets that share this store's data.

        Args:
            fractions: The fraction of the examples in each subset. They must sum to 1.
            seed: The seed of the random partition.
        """
        if (
            np.ndim(fractions) != 1
            or min(fractions, default=-1) < 0
            or not abs(sum(fractions) - 1) <= 1e-6
        ):
            raise ValueError(
                f"fractions must be a list of non-negative numbers that add up to 1, "
                f"not {fractions}."
            )
        # numpy guarantees stable streams for `RandomState` and `PCG64`, but not for `Generator`.
        order = np.random.RandomState(np.random.PCG64(check_seed(seed))).permutation(len(self))
        boundaries = np.round(np.cumsum(fractions[:-1]) * len(self)).astype(int)
        return [self[np.sort(ids)] for ids in np.split(order, boundaries)]

    @classmethod
    def concat(cls, stores: Iterable[Self], *, optional: Sequence[str] | None = None) -> Self:
        """Returns the examples of several stores in order. It copies sizes, but no features.

        The stores may differ in their dtypes, in their node and edge types, and in optional fields.

        Args:
            stores: Stores of this class.
            optional: Fields that some stores may be missing, in addition to those that any of the
                stores declares optional.

        Examples:
            >>> a, b = (jbatch.GraphStore.from_graphs([{"x": [1.0] * n}] * n) for n in (1, 2))
            >>> both = jbatch.GraphStore.concat([a, b])
            >>> both.parts, both.field("nodes.x").shape
            (array([0, 1, 1], dtype=int32), (5,))
        """
        if isinstance(stores, Store):
            raise TypeError("concat takes a list of stores, as in concat([a, b]).")
        stores = list(stores)
        names = [f"Part {index}" for index in range(len(stores))]
        return cls._concat_stores(stores, names, to_name_tuple(optional))

    @classmethod
    def _concat_stores(
        cls,
        stores: Sequence[Store],
        names: list[str],
        optional: tuple[str, ...],
        keep_parts: bool = False,
    ) -> Self:
        """Implements `concat`.

        Args:
            stores: The stores to concatenate.
            names: The name of each store in error messages.
            optional: Fields that some stores may be missing.
            keep_parts: Whether the result has the `parts` of `stores[0]`, the only store.
        """
        if not stores:
            raise ValueError(
                "There are no stores to concatenate. If the paths come from a glob pattern, check "
                "that it matches a directory."
            )
        store_columns = [cls._check_store_type(store).columns for store in stores]
        example_counts = list(map(len, store_columns))
        # The schema of an empty store may be missing fields, so it is ignored.
        used_indices = [index for index, count in enumerate(example_counts) if count] or [0]
        columns = concatenate_stores(
            [store_columns[index] for index in used_indices],
            [names[index] for index in used_indices],
            optional,
        )
        reduce_tuple = None
        if any(store._reduce_tuple for store in stores):
            concatenate = partial(
                cls._concat_stores, names=names, optional=optional, keep_parts=keep_parts
            )
            sources = [store.__reduce__() for store in stores]
            reduce_tuple = concatenate_lineages(concatenate, sources)
        if keep_parts:
            return cls(columns, reduce_tuple, stores[0]._part_indices)
        part_indices = np.arange(len(stores), dtype=np.int32).repeat(example_counts)
        return cls(columns, reduce_tuple, part_indices)

    def field(self, name: str) -> np.ndarray:
        """Returns the rows of a field for all examples, in order and read-only.

        Indices are local to their example. A field that some examples are missing is a masked
        array. A pair field has `n * n` rows for a graph of `n` nodes. A string field is an object
        array with one entry per example.

        Args:
            name: The dotted path of the field, or an unambiguous part of it such as `"x"`.
        """
        return read_field(self.columns, name)

    def with_fields(
        self,
        fields: Mapping[str, ArrayLike | None],
        *,
        axes: Mapping[str, Axes] | None = None,
        index_fields: Mapping[str, Target] | None = None,
        optional: Sequence[str] | None = None,
    ) -> Self:
        """Returns a store with fields added, replaced or removed. It shares all other fields.

        A replaced field keeps its axis, its index targets and its optionality. It stays absent
        from the examples that were missing it, unless its new rows are a masked array or a list
        that contains `None`.

        Args:
            fields: By dotted path, the rows of all examples in order, or `None` to remove a field.
                A new field needs its full path, such as `"nodes.pe"`.
            axes: The axis of each new field that is on one of the store's extra axes. A field on
                `("n_node", "n_node")` may also be a list with one array per graph.
            index_fields: The axis that each new index field points into.
            optional: New fields that count as missing from the examples in which all their values
                are NaN, masked or `None`.

        Examples:
            >>> store = jbatch.GraphStore.from_graphs([{"x": [1.0, 2.0], "y": 0}] * 2)
            >>> edited = store.with_fields({"nodes.twice": 2 * store.field("x"), "y": None})
            >>> edited[1].nodes, edited[1].globals
            ({'twice': array([2., 4.]), 'x': array([1., 2.])}, {})
        """
        options = ReadOptions.from_keywords(axes, index_fields, optional=optional)
        edit = read_edit(self.columns, fields, options)
        edited = self._apply_edit(edit)
        if edited.columns.schema.radii and not edit.names.isdisjoint(GEOMETRY_SHAPES):
            return edited._apply_edit(recount_edges(edited.columns))
        return edited

    def _apply_edit(self, edit: FieldEdit | EdgeEdit) -> Self:
        if isinstance(edit, EdgeEdit):
            columns = edit.apply(self.columns)
        else:
            columns = apply_edit(self.columns, edit)
        reduce_tuple = append_step(self._reduce_tuple, edit) if self._reduce_tuple else None
        return type(self)(columns, reduce_tuple, self._part_indices)

    def map(
        self,
        fn: Callable[[Any], Any],
        *,
        workers: int = 0,
        path: PathLike | None = None,
        **options: Unpack[ReadKeywords],
    ) -> Self:
        """Returns a store of `fn(example)` for each example.

        String fields are kept, and so are the axes, index targets and optionality of fields.
        An optional field that an example is missing is `None` in the argument of `fn`.

        Args:
            fn: Maps an example to one example of any size, in any format that the store reads.
            workers: The number of worker processes that run `fn`, or 0 to run it in this process.
            path: A directory to write the result to, in bounded memory. It may be the directory of
                this store. By default the result is kept in memory.
            **options: The options of `GraphStore.from_graphs`, for the fields that `fn` adds.

        Examples:
            >>> store = jbatch.GraphStore.from_graphs([{"x": [1.0, 2.0]}])
            >>> store.map(lambda g: g._replace(nodes={"x": -g.nodes["x"]})).field("x")
            array([-1., -2.])
        """
        if not len(self):
            return self if path is None else self._write_examples(path, self, ReadOptions())
        if path is not None:
            verify_copied_files(self.columns)
        field_specs = self.columns.schema.field_specs
        read_options = ReadOptions.from_extra_keywords(self.map, options).with_inherited(
            field_specs
        )
        job = MapJob(self, fn, self._reader_class(read_options))
        workers = check_integer("workers", workers, 0)
        chunks = run_jobs(job, split_into_tasks(self.columns), workers, len(self))
        return self._from_chunks(chunks, path, self._part_indices)

    def save(self, path: PathLike) -> None:
        """Writes the store to disk atomically.

        Args:
            path: The path or fsspec URL of a new or empty directory, or of one that holds a store.
                That store is replaced only if the write succeeds.

        Raises:
            ValueError: If a file that the store was opened from, and still uses, is corrupt.
        """
        verify_copied_files(self.columns)
        self._save_chunks(path, split_into_chunks(self.columns), self._part_indices, cache=False)

    def verify(self) -> None:
        """Checks the checksum of every file that the store was opened from, and every index.

        A subset, a concatenation or an edited store checks all files of the stores that it derives
        from. A store at a URL checks both the files there and their cached copies. A store that
        was saved without checksums has its indices checked, and emits a warning.

        Raises:
            ValueError: If the store is corrupt. The message names the file or the example.

        Examples:
            >>> import tempfile
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     jbatch.GraphStore.write(directory, [{"x": [1.0, 2.0]}]).verify()
        """
        verify_columns(self.columns)

    @classmethod
    def open(
        cls, path: PathLike | Iterable[PathLike], *, optional: Sequence[str] | None = None
    ) -> Self:
        """Opens a saved store, with its data memory-mapped.

        The result, and any store derived from it without copying, pickles by path. A store at a
        URL is downloaded once to `$JBATCH_CACHE_DIR`, by default `~/.cache/jbatch`, and verified.

        Args:
            path: The path or fsspec URL of a store, or several to combine as `concat` does. A
                final `/*` stands for all subdirectories, sorted by name.
            optional: Fields that some of the stores may be missing.
        """
        is_single_store = isinstance(path, str | os.PathLike) and Path(path).name != "*"
        paths: list[Any] = [path] if isinstance(path, str | os.PathLike) else list(path)
        directories = [directory for pattern in paths for directory in _expand_pattern(pattern)]
        if is_single_store and not optional:
            return cls._open_directory(directories[0])
        names = [f"Part {index} ({directory})" for index, directory in enumerate(directories)]
        stores = [cls._open_directory(directory) for directory in directories]
        return cls._concat_stores(stores, names, to_name_tuple(optional), is_single_store)

    @classmethod
    def _open_directory(cls, directory: Location, expected_write_id: str | None = None) -> Self:
        """Opens one store. Unpickling passes `expected_write_id`, to detect a replaced store."""
        if isinstance(directory, RemotePath):
            columns, write_id = open_remote_store(directory, cls._example_class, expected_write_id)
        else:
            columns, write_id = open_store(directory, cls._example_class)
        if expected_write_id not in (None, write_id):
            raise ValueError(f"The store at {directory} was replaced after it was opened.")
        origin = columns.parts[0].origin
        assert origin is not None
        return cls(columns, (cls._open_directory, (directory, write_id)), origin.source_indices)

    def __reduce__(self) -> ReduceTuple:
        return self._reduce_tuple or (type(self), (self.columns, None, self._part_indices))

    def __repr__(self) -> str:
        schema = self.columns.schema
        fields = ", ".join(
            f"{field.name}: {field.dtype}{list(field.shape) or ''}" for field in schema.fields
        )
        return f"{type(self).__name__}({len(self)} {schema.example_type_name.lower()}s; {fields})"


def _resolve_location(path: PathLike) -> Location:
    """Returns `path` as a location that does not depend on the working directory."""
    location = parse_location(path)
    return location.resolve() if isinstance(location, Path) else location


def _expand_pattern(path: PathLike) -> list[Location]:
    """Returns the location of `path`, or if it ends in `/*` those of all subdirectories."""
    parent, _, name = str(path).replace(os.sep, "/").rpartition("/")
    if name == "*":
        return list_parts(_resolve_location(parent))
    return [_resolve_location(path)]


def _read_chunks(reader: Reader, examples: Any, *, bounded: bool) -> Iterable[Columns]:
    """Returns `examples` as one or more chunks. Columnar inputs are read by column.

    Args:
        reader: Converts examples to columns.
        examples: A table, a PyG `InMemoryDataset` or an iterable of examples.
        bounded: Whether to limit the size of a chunk. Otherwise one chunk has all examples.
    """
    if is_table(examples):
        return read_tables(reader, examples, bounded)
    if isinstance(reader, GraphReader):
        in_memory_graphs = InMemoryGraphs.from_dataset(examples)
        if in_memory_graphs:
            return in_memory_graphs.read(reader.options, bounded)
    if bounded:
        chunks = iterate_chunks(copy_examples(examples))
        return (reader.read(chunk, example_ids) for chunk, example_ids in chunks)
    return [reader.read(list(copy_examples(examples)))]


def _read_bounded_chunks(reader: Reader, examples: Any) -> Iterator[Columns]:
    """Yields `examples` in chunks, and then checks the options against the fields of all."""
    with reader.options.defer_spelling_check():
        for chunk in _read_chunks(reader, examples, bounded=True):
            yield chunk
    if reader.options.field_log.null_paths:
        yield add_null_fields(chunk.take(slice(0, 0)), reader.options.field_log)


def _reread_chunks(reader: Reader, columns: Columns) -> Iterator[Columns]:
    """Yields `columns` in chunks of bounded size, with `reader.options` applied if any are set."""
    first_example_id = 0
    for chunk in split_into_chunks(columns):
        if reader.options:
            yield reader.read_columns(chunk, first_example_id).narrow_dtypes()
        else:
            yield chunk
        first_example_id += len(chunk)
