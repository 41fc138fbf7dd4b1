"""Finds Parquet files, and reads them in small batches with one unified schema."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING
from urllib.parse import unquote

from jbatch._src.core.locations import Location, PathLike, parse_location
from jbatch._src.formats.arrow.decoding import decode_array, get_decoded_type

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

# Maps the column names of a table to the names to read.
ColumnSelector = Callable[[list[str]], list[str]]

_BATCH_BYTES = 2**21
_BATCH_ROWS = 2**13
_BUFFER_BYTES = 2**18


def is_parquet_name(name: str) -> bool:
    """Returns whether the file name `name` has a Parquet extension."""
    return name.lower().endswith((".parquet", ".parq", ".pq"))


@dataclass(frozen=True)
class ParquetFiles:
    """An ordered list of Parquet files.

    Attributes:
        files: Each file's path, and its Hive partition values by column name, as given by
            directories such as `split=train/`.
    """

    files: list[tuple[Location, dict[str, pa.Scalar]]]

    @classmethod
    def from_paths(cls, paths: Sequence[PathLike]) -> ParquetFiles:
        """Returns the files at `paths`, with each directory expanded in natural sort order."""
        files: list[tuple[Location, dict[str, pa.Scalar]]] = []
        for raw_path in paths:
            path = parse_location(raw_path)
            if not path.exists():
                raise FileNotFoundError(f"There is no Parquet file or directory at {path}.")
            if not path.is_dir():
                if not (is_parquet_name(path.name) or _has_parquet_magic(path)):
                    raise ValueError(
                        f"{path} is not a Parquet file. Read another format into a table first, "
                        "as with pyarrow.csv.read_csv(path) or pyarrow.json.read_json(path)."
                    )
                files.append((path, {}))
                continue
            file_paths = list(_find_parquet_files(path))
            if not file_paths:
                raise ValueError(
                    f"{path} has no Parquet files. Open a saved store with GraphStore.open or "
                    "SequenceStore.open, and a saved Dataset with datasets.load_from_disk."
                )
            files += zip(file_paths, _read_partition_values(path, file_paths), strict=True)
        return cls(files)

    def iterate_tables(self, select_columns: ColumnSelector) -> Iterator[pa.Table]:
        """Yields all rows in small tables, with the columns that `select_columns` returns.

        Each column is promoted to a type common to all files, and is null for the rows of a
        file from which it is missing.
        """
        import pyarrow as pa

        schema = self._unify_schemas(select_columns)
        for path, partition_values in self.files:
            with _open_parquet(path) as file:
                stored_names = [name for name in file.schema_arrow.names if name in schema.names]
                constants = {
                    field.name: partition_values.get(field.name, pa.scalar(None, field.type))
                    for field in schema
                    if field.name not in stored_names
                }
                batch_size = _compute_batch_size(file)
                for batch in file.iter_batches(batch_size, columns=stored_names, use_threads=False):
                    columns = [
                        pa.repeat(constants[name], len(batch))
                        if name in constants
                        else decode_array(batch[name])
                        for name in schema.names
                    ]
                    yield pa.table(columns, schema=schema)

    def _unify_schemas(self, select_columns: ColumnSelector) -> pa.Schema:
        """Returns the common schema of the selected columns, partition columns included."""
        import pyarrow as pa

        schema = pa.schema([])
        for path, partition_values in self.files:
            with _open_parquet(path) as file:
                types = {field.name: field.type for field in file.schema_arrow}
                for name, value in partition_values.items():
                    types.setdefault(name, value.type)
                names = select_columns(list(types))
                file_schema = pa.schema([(name, get_decoded_type(types[name])) for name in names])
                schema = pa.unify_schemas([schema, file_schema], promote_options="permissive")
        return schema


def _get_relative_path(path: Location, directory: Location) -> PurePosixPath:
    if isinstance(path, Path) and isinstance(directory, Path):
        return PurePosixPath(*path.relative_to(directory).parts)
    return PurePosixPath(str(path)).relative_to(str(directory))


def _read_partition_values(
    directory: Location, paths: list[Location]
) -> list[dict[str, pa.Scalar]]:
    """Returns the Hive partition values below `directory` for each file in `paths`.

    As in `pyarrow.dataset`, a key is `int32` if all of its values are, and otherwise a string.
    That library's own inference fails for a key whose values are all null.
    """
    import pyarrow as pa
    import pyarrow.dataset as ds

    parents = [_get_relative_path(path, directory).parent for path in paths]
    segments = (segment for parent in parents for segment in parent.parts if "=" in segment)
    keys = dict.fromkeys(unquote(segment.partition("=")[0]) for segment in segments)
    partitioning = ds.HivePartitioning(pa.schema([(key, pa.string()) for key in keys]))
    records = [
        ds.get_partition_keys(partitioning.parse(f"{parent.as_posix()}/")) for parent in parents
    ]
    columns = {key: pa.array([record.get(key) for record in records]) for key in keys}
    for key, column in columns.items():
        if column.null_count < len(column):
            with suppress(pa.ArrowInvalid):
                columns[key] = column.cast(pa.int32())
    return [{key: column[row] for key, column in columns.items()} for row in range(len(paths))]


def _make_natural_sort_key(path: Location) -> list[int | str]:
    segments = re.split(r"([0-9]+)", path.name)
    return [int(segment) if index % 2 else segment for index, segment in enumerate(segments)]


def _find_parquet_files(directory: Location) -> Iterator[Location]:
    """Yields the Parquet files below `directory`, skipping markers, checksums and other files."""
    entries: list[Location] = list(directory.iterdir())
    # The inner sort breaks ties such as `part-01` and `part-1`.
    for path in sorted(sorted(entries, key=str), key=_make_natural_sort_key):
        if path.name.startswith((".", "_")) and not (path.is_dir() and "=" in path.name):
            continue
        if path.is_dir():
            yield from _find_parquet_files(path)
        elif is_parquet_name(path.name) or _has_parquet_magic(path):
            yield path


def _has_parquet_magic(path: Location) -> bool:
    with path.open("rb") as file:  # Hive and Athena write files without an extension.
        return file.read(4) == b"PAR1"


@contextmanager
def _open_parquet(path: Location) -> Iterator[pq.ParquetFile]:
    """Opens `path`, and converts Arrow errors in the block to a `ValueError` that names it."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # Without `buffer_size`, or with `pre_buffer`, an entire row group is read at once.
        with (
            nullcontext(path) if isinstance(path, Path) else path.open("rb") as source,
            pq.ParquetFile(source, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file,
        ):
            yield file
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def _compute_batch_size(file: pq.ParquetFile) -> int:
    """Returns a row count that decodes to about `_BATCH_BYTES` or less in every row group."""
    batch_size = _BATCH_ROWS
    for row_group in map(file.metadata.row_group, range(file.num_row_groups)):
        columns = map(row_group.column, range(row_group.num_columns))
        byte_count = sum(
            max(column.total_uncompressed_size, 8 * column.num_values) for column in columns
        )
        if row_group.num_rows:
            row_count = _BATCH_BYTES * row_group.num_rows // max(byte_count, 1) + 1
            batch_size = min(batch_size, row_count)
    return batch_size
