"""Writes columns to a directory atomically and in bounded memory."""

import json
import os
import re
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count, product
from pathlib import Path
from typing import Any

import numpy as np

from jbatch._src.columns.columns import NARROW_DTYPES, Columns, is_shift, narrow_values
from jbatch._src.core.axes import AxisKind
from jbatch._src.core.dtypes import (
    INDEX_DTYPE,
    cast_losslessly,
    is_extension,
    promote_dtypes,
)
from jbatch._src.core.locations import Location, RemotePath
from jbatch._src.core.schema import Field, Schema
from jbatch._src.store.checksums import compute_crc32, read_blocks
from jbatch._src.store.files import (
    LOCK_FILENAME,
    lock_directory,
    map_array,
    remove_files,
    sync_directory,
)
from jbatch._src.store.manifest import (
    FORMAT_NAME,
    LATEST_VERSION,
    MANIFEST,
    compute_checksum,
    encode_computed_edges,
    encode_tree,
    list_filenames,
    read_manifest,
)
from jbatch._src.store.opening import open_manifest

# Matches the files that a write creates, other than the manifest and the lock.
_STORE_FILENAME_PATTERN = re.compile(r"[0-9a-f]{16}-jbatch-\d+\.(npy|tmp)")
_CHUNK_BYTES = 2**25


class _ArrayFile:
    """An append-only `.npy` file whose dtype is promoted when later rows require it.

    Args:
        unused_paths: Yields a path for the file, and another for each rewrite.
        name: The name of the field, for error messages.
    """

    def __init__(self, unused_paths: Iterator[Path], name: str) -> None:
        self._unused_paths = unused_paths
        self._name = name
        self.path = next(unused_paths)
        self.row_count = 0
        self.dtype: np.dtype = np.dtype(np.uint8)
        self.row_shape: tuple[int, ...] = ()

    def write_rows(self, start: int, rows: np.ndarray) -> None:
        """Writes `rows` at row `start`, and fills the gap after the existing rows with zeros."""
        if not len(rows):
            return
        if not self.row_count:
            self._create_file(rows.dtype, rows.shape[1:])
        else:
            promoted_dtype = promote_dtypes([self.dtype, rows.dtype])
            if promoted_dtype != self.dtype:
                self.convert_dtype(promoted_dtype)
        converted = self._cast_rows(rows)
        self._pad_to_length(start)
        with self.path.open("ab") as file:
            file.write(np.ascontiguousarray(converted).reshape(-1).view(np.uint8).data)
        self.row_count += len(rows)

    def _cast_rows(self, rows: np.ndarray) -> np.ndarray:
        converted = cast_losslessly(rows, self.dtype)
        if converted is None:
            raise ValueError(
                f"{self._name} mixes dtypes, and its {rows.dtype} values cannot be cast losslessly "
                f"to {self.dtype}. Use one dtype for the field in all examples."
            )
        return converted

    def _create_file(self, dtype: np.dtype, row_shape: tuple[int, ...]) -> None:
        self.dtype = dtype
        self.row_shape = row_shape
        self.row_count = 0
        self._write_header("wb")

    def _pad_to_length(self, row_count: int) -> None:
        row_bytes = int(np.prod(self.row_shape)) * self.dtype.itemsize
        padding_bytes = (row_count - self.row_count) * row_bytes
        if padding_bytes:
            os.truncate(self.path, self.path.stat().st_size + padding_bytes)
        self.row_count = row_count

    def convert_dtype(self, dtype: np.dtype) -> None:
        """Rewrites the existing rows as `dtype`, into a new file."""
        self._write_header("r+b")
        old_path = self.path
        rows = map_array(old_path).view(self.dtype)
        self.path = next(self._unused_paths)
        self._create_file(dtype, self.row_shape)
        rows_per_chunk = _CHUNK_BYTES // max(rows[:1].nbytes, 1) + 1
        for start in range(0, len(rows), rows_per_chunk):
            self.write_rows(start, self._cast_rows(rows[start : start + rows_per_chunk]))
        del rows  # Unmaps the old file before it is deleted.
        remove_files([old_path])

    def _write_header(self, mode: str) -> None:
        # numpy pads the header, so its length does not depend on the row count.
        dtype = np.dtype(f"V{self.dtype.itemsize}") if is_extension(self.dtype) else self.dtype
        header = {
            "descr": np.lib.format.dtype_to_descr(dtype),
            "fortran_order": False,
            "shape": (self.row_count, *self.row_shape),
        }
        with self.path.open(mode) as file:
            np.lib.format.write_array_header_1_0(file, header)

    def close(self, row_count: int, dtype: Any, row_shape: tuple[int, ...] = ()) -> str:
        """Pads the file with zeros to `row_count` rows, syncs it, and returns its filename.

        `dtype` and `row_shape` are used only if no row has been written.
        """
        if not self.row_count:
            self._create_file(np.dtype(dtype), row_shape)
        self._pad_to_length(row_count)
        self._write_header("r+b")
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())
        return self.path.name


class _StoreWriter:
    """Writes the array files of one generation of a store.

    Args:
        directory: The directory of the store.
        write_id: A unique id, which prefixes every filename and is recorded in the manifest.
    """

    def __init__(self, directory: Path, write_id: str) -> None:
        self._directory = directory
        self._write_id = write_id
        self._unused_paths = (directory / f"{write_id}-jbatch-{index}.npy" for index in count())
        self._schema: Schema | None = None
        self._files: dict[tuple[str, str], _ArrayFile] = {}
        self._value_ranges: dict[str, list[int]] = {}
        # The number of rows written, by axis and by pair of node axes.
        self._row_totals: Counter[str | tuple[str, str]] = Counter()
        self._string_bytes = 0
        self.example_count = 0

    def _get_file(self, category: str, name: str) -> _ArrayFile:
        if (category, name) not in self._files:
            self._files[category, name] = _ArrayFile(self._unused_paths, name)
        return self._files[category, name]

    def append(self, chunk: Columns) -> None:
        """Writes the examples of `chunk` after those already written."""
        previous_schema = self._schema or chunk.schema
        chunk_name = chunk.schema.describe_chunk(self.example_count)
        self._schema = previous_schema.merge(chunk.schema, chunk_name)
        encode_tree(
            self._schema.tree
        )  # Raises for an unsupported container before data is written.
        for axis_name, sizes in chunk.sizes.items():
            self._get_file("sizes", axis_name).write_rows(self.example_count, np.asarray(sizes))
        for field in chunk.schema.fields:
            if field.radius:
                continue
            values = chunk.get_stored_values(field)
            if is_shift(field) and field.dtype == INDEX_DTYPE:
                values = narrow_values(values.astype(INDEX_DTYPE), field)
            if not field.dtype_is_unknown:  # Otherwise the rows are zeros of a provisional shape.
                self._get_file("field", field.name).write_rows(self._row_totals[field.axes], values)
            if self._schema.field_by_name[field.name].optional:
                presence_file = self._get_file("present", field.name)
                if not previous_schema.field_by_name.get(field.name, field).optional:
                    presence_file.write_rows(0, np.ones(self.example_count, bool))
                presence_file.write_rows(self.example_count, chunk.get_presence(field))
            if values.dtype.kind in "iu" and not field.targets:
                minimum, maximum = self._value_ranges.get(field.name, (0, 0))
                minimum = min(minimum, int(values.min(initial=0)))
                maximum = max(maximum, int(values.max(initial=0)))
                self._value_ranges[field.name] = [minimum, maximum]
        if chunk.has_strings:
            self._append_strings(chunk)
        self._update_row_totals(chunk)
        self.example_count += len(chunk)

    def _append_strings(self, chunk: Columns) -> None:
        records = list(map(chunk.get_string_record, range(len(chunk))))
        lengths = np.array([*map(len, records)], np.int32)
        data = np.frombuffer(b"".join(records), np.uint8)
        self._get_file("strings", "lengths").write_rows(self.example_count, lengths)
        self._get_file("strings", "data").write_rows(self._string_bytes, data)
        self._string_bytes += len(data)

    def _update_row_totals(self, chunk: Columns) -> None:
        schema = chunk.schema
        axis_totals = chunk.counts.sum(0).tolist()
        self._row_totals.update(dict(zip(schema.axis_index_by_name, axis_totals, strict=True)))
        # Every pair of node axes is counted, because a later chunk may add an optional pair field.
        node_axes = [axis.name for axis in schema.axes if axis.kind is AxisKind.NODE]
        node_counts = chunk.counts[:, : len(node_axes)].astype(np.int64)
        pair_totals = (node_counts.T @ node_counts).ravel().tolist()
        self._row_totals.update(dict(zip(product(node_axes, node_axes), pair_totals, strict=True)))

    def _close_field(self, field: Field) -> dict[str, Any]:
        """Closes the files of `field` and returns its manifest entry."""
        file = self._get_file("field", field.name)
        is_narrowed = field.dtype == INDEX_DTYPE and file.dtype in NARROW_DTYPES
        if file.row_count and file.dtype != field.dtype and not (field.targets or is_narrowed):
            file.convert_dtype(field.dtype)
        filename = file.close(self._row_totals[field.axes], field.dtype, field.shape)
        entry = {
            "name": field.name,
            "axis": field.axis,
            "target": field.targets if len(field.targets) > 1 else next(iter(field.targets), None),
            "file": filename,
            "dtype": str(file.dtype),
            "as_int32": field.dtype == INDEX_DTYPE,
            "shape": field.shape,
            "range": self._value_ranges.get(field.name) if field.dtype.kind in "iu" else None,
        }
        if field.second_axis:
            entry["across"] = field.second_axis
        if field.optional:
            entry["present"] = self._get_file("present", field.name).close(self.example_count, bool)
        return entry

    def close(self, part_indices: np.ndarray | None) -> dict[str, Any]:
        """Writes `part_indices` unless all are zero, closes all files and returns the manifest."""
        schema = self._schema
        assert schema is not None
        string_filenames = None
        if ("strings", "data") in self._files:
            string_filenames = [
                self._get_file("strings", "lengths").close(self.example_count, np.int32),
                self._get_file("strings", "data").close(self._string_bytes, np.uint8),
            ]
        manifest: dict[str, Any] = {
            "format": FORMAT_NAME,
            "version": LATEST_VERSION,
            "id": self._write_id,
            "count": self.example_count,
            "axes": list(schema.axis_index_by_name),
            "sizes": [
                self._get_file("sizes", axis.name).close(self.example_count, np.int32)
                for axis in schema.axes[:-1]
            ],
            "fields": [self._close_field(field) for field in schema.fields if not field.radius],
            "strings": string_filenames,
            "tree": encode_tree(schema.tree),
        }
        if part_indices is not None and part_indices.any():
            parts_file = self._get_file("parts", "parts")
            parts_file.write_rows(0, part_indices)
            manifest["parts"] = parts_file.close(self.example_count, np.int32)
        if schema.edge_layouts:
            manifest["edge_layouts"] = sorted(schema.edge_layouts)
        if schema.radii:
            manifest["computed_edges"] = encode_computed_edges(schema)
        manifest["checksums"] = {
            filename: compute_crc32(read_blocks(self._directory / filename))
            for filename in list_filenames(manifest)
        }
        return json.loads(json.dumps(manifest | {"checksum": compute_checksum(manifest)}))


def split_into_chunks(columns: Columns) -> Iterator[Columns]:
    """Yields consecutive subsets of `columns` of about `_CHUNK_BYTES` each, and at least one."""
    example_bytes = np.full(len(columns), 64)
    for field in columns.schema.fields:
        row_bytes = np.int64(np.prod(field.shape) * field.dtype.itemsize + 8)
        example_bytes += columns.get_row_counts(field) * row_bytes
    boundaries = np.diff(example_bytes.cumsum() // _CHUNK_BYTES).nonzero()[0] + 1
    for start, stop in zip([0, *boundaries], [*boundaries, len(columns)], strict=True):
        yield columns.take(slice(start, stop))


def check_replaceable(directory: Location) -> None:
    """Raises unless `directory` is empty, a store, or holds only files of an interrupted write."""
    if directory.is_dir() and all(
        _STORE_FILENAME_PATTERN.fullmatch(path.name) or path.name == LOCK_FILENAME
        for path in directory.iterdir()
    ):
        return
    try:
        read_manifest(directory)
    except ValueError as error:
        raise FileExistsError(f"{error} It was not modified. Save to another path.") from None


def list_store_files[P: (Path, RemotePath)](directory: P) -> list[P]:
    """Returns the files in `directory` that writes created, except the manifest and the lock."""
    return [path for path in directory.iterdir() if _STORE_FILENAME_PATTERN.fullmatch(path.name)]


def write_store(
    directory: Path, chunks: Iterable[Columns], example_class: type, part_indices: np.ndarray | None
) -> None:
    """Saves `chunks` as one store, atomically replacing any store in `directory`.

    New files get unique names, and replacing the manifest is the only step that changes what the
    directory opens as. An existing store therefore stays intact wherever a write is interrupted.

    Args:
        directory: The directory to write to.
        chunks: One or more chunks of examples.
        example_class: The named tuple class of the examples.
        part_indices: `int32[G]`, the value of `Store.parts`, or `None` if it is all zero.
    """
    directory_existed = directory.exists()
    if directory_existed:
        check_replaceable(directory)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with lock_directory(directory):
            stale_paths = list_store_files(directory)
            temporary_manifest = write_generation(
                directory, chunks, example_class, directory, part_indices
            )
            temporary_manifest.replace(directory / MANIFEST)
            sync_directory(directory)
            remove_files(stale_paths)
    except BaseException:
        if not directory_existed:
            with suppress(OSError):
                directory.rmdir()
        raise


def write_generation(
    directory: Path,
    chunks: Iterable[Columns],
    example_class: type,
    destination: Location,
    part_indices: np.ndarray | None,
) -> Path:
    """Writes new files next to the existing ones, and returns their temporary manifest's path.

    Args:
        directory: The locked directory to write to.
        chunks: One or more chunks of examples.
        example_class: The named tuple class of the examples.
        destination: Where the store will be saved: `directory`, or the URL to upload it to.
        part_indices: `int32[G]`, the value of `Store.parts`, or `None` if it is all zero.
    """
    write_id = secrets.token_hex(8)
    temporary_manifest = directory / f"{write_id}-jbatch-0.tmp"
    try:
        writer = _StoreWriter(directory, write_id)
        for chunk in chunks:
            writer.append(chunk)
        if (
            not writer.example_count
            and (destination / MANIFEST).exists()
            and read_manifest(destination).get("count")
        ):
            raise ValueError(
                f"There are no examples to write, so the store at {destination} was not replaced. "
                "Check whether the input is an exhausted iterator."
            )
        manifest = writer.close(part_indices)
        # A store that cannot be opened must not replace the existing one.
        open_manifest(directory, manifest, example_class)
        with temporary_manifest.open("w", encoding="utf-8") as file:
            json.dump(manifest, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        sync_directory(directory)
    except BaseException:
        remove_files(directory.glob(f"{write_id}-*"))
        raise
    return temporary_manifest
