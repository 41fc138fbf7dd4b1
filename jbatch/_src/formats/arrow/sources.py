"""Detects inputs that contain Arrow data, and converts them to Arrow tables."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jbatch._src.core.extras import require_extra
from jbatch._src.core.locations import is_url
from jbatch._src.core.ragged import compute_offsets
from jbatch._src.formats.arrow import hugging_face
from jbatch._src.formats.arrow.columns import JSON_FIELD
from jbatch._src.formats.arrow.decoding import decode_table
from jbatch._src.formats.arrow.parquet import ColumnSelector, ParquetFiles, is_parquet_name
from jbatch._src.ingest.values import is_text, to_numpy

if TYPE_CHECKING:
    import pyarrow as pa

_CHUNK_BYTES = 2**25
_CHUNK_ROWS = 2**17


def _is_instance(value: object, module_name: str, *class_names: str) -> bool:
    """Returns whether `value` is an instance of one of `class_names`, without an import.

    If an instance exists, the module `module_name` is already imported.
    """
    module = sys.modules.get(module_name)
    return isinstance(value, tuple(getattr(module, name, ()) for name in class_names))


def _is_dataframe(source: object) -> bool:
    return any(_is_instance(source, library, "DataFrame") for library in ("pandas", "polars"))


def is_pandas_dataframe(source: object) -> bool:
    """Returns whether `source` is a pandas `DataFrame`."""
    return _is_instance(source, "pandas", "DataFrame")


def is_hugging_face_dataset(source: object) -> bool:
    """Returns whether `source` is a Hugging Face `Dataset`."""
    return _is_instance(source, "datasets.arrow_dataset", "Dataset")


def is_dataset_dict(source: object) -> bool:
    """Returns whether `source` is a Hugging Face `DatasetDict` or `IterableDatasetDict`."""
    return _is_instance(source, "datasets", "DatasetDict", "IterableDatasetDict")


def _to_path_list(source: Any) -> list[Any]:
    """Returns `source` as a list of paths, or `[]` if it is neither a path nor a list of paths."""
    paths = source if type(source) in (list, tuple) else [source]
    return list(paths) if all(isinstance(path, str | os.PathLike) for path in paths) else []


def is_table(source: Any) -> bool:
    """Returns whether `source`, which may be any collection of examples, is read by column."""
    if is_hugging_face_dataset(source):
        return hugging_face.is_readable_as_table(source)
    paths = _to_path_list(source)
    if paths:
        # Strings that are not paths are untokenized text, for which another reader raises.
        path = paths[0]
        if not isinstance(path, str) or is_parquet_name(path) or os.path.exists(path):
            return True
        return is_url(path) and not path.startswith("http")  # Text may start with a web address.
    return (
        isinstance(source, ParquetFiles)
        or _is_instance(source, "pyarrow", "Table", "RecordBatch", "RecordBatchReader")
        or _is_instance(source, "pyarrow.dataset", "Dataset")
        or _is_dataframe(source)
    )


def to_table_source(source: Any, function_name: str = "from_arrow") -> Any:
    """Converts `source`, the argument of `function_name`, to an input that a store can read."""
    with require_extra("arrow", function_name):
        import pyarrow as pa
    paths = _to_path_list(source)
    if paths:
        return ParquetFiles.from_paths(paths)
    if is_table(source) or _is_instance(source, "datasets", "Dataset", "IterableDataset"):
        return source
    if hasattr(source, "__arrow_c_stream__"):
        return pa.RecordBatchReader.from_stream(source)
    hint = ""
    if is_dataset_dict(source):
        hint = f" Choose one of its splits, {list(source)}."
    elif type(source) in (list, tuple) and not source:
        hint = " It is empty. Check that the glob pattern matches a file."
    raise TypeError(
        f"{function_name} requires a pyarrow table, a Hugging Face Dataset, or paths of Parquet "
        f"files or directories, got {type(source).__name__}.{hint}"
    )


def iterate_tables(
    source: Any, select_columns: ColumnSelector, bounded: bool
) -> Iterator[pa.Table]:
    """Yields the rows of `source` as tables. Yields nothing if it has no rows.

    Args:
        source: An input for which `is_table` is true.
        select_columns: Maps the column names of `source` to the names to read.
        bounded: Whether to limit the size of each table. Otherwise one table has all rows.
    """
    tables = _read_source(source, select_columns)
    tables = (decoded for table in tables for decoded in decode_table(table))
    if bounded:
        tables = (chunk for table in tables for chunk in _split_table(table))
    pending: list[pa.Table] = []
    byte_count = 0
    row_count = 0
    for table in tables:
        pending.append(table)
        row_count += len(table)
        if not bounded:
            continue
        byte_count += table.nbytes
        if byte_count >= _CHUNK_BYTES // 2 or row_count >= _CHUNK_ROWS:
            yield _flush_tables(pending)
            byte_count = 0
            row_count = 0
    if row_count:
        yield _flush_tables(pending)


def _read_source(source: Any, select_columns: ColumnSelector) -> Iterable[pa.Table]:
    """Returns the selected columns of `source` as consecutive tables of any size."""
    with require_extra("arrow", "Reading Parquet"):
        import pyarrow as pa
    paths = _to_path_list(source)
    if paths:
        source = ParquetFiles.from_paths(paths)
    elif is_pandas_dataframe(source):
        source = _convert_pandas_dataframe(source, select_columns)
    elif _is_dataframe(source) or isinstance(source, pa.RecordBatch):
        source = pa.table(source)

    if isinstance(source, ParquetFiles):
        return source.iterate_tables(select_columns)
    if is_hugging_face_dataset(source):
        column_names = select_columns(hugging_face.get_output_columns(source))
        return hugging_face.read_dataset(source, column_names, _CHUNK_BYTES)
    if isinstance(source, pa.Table):
        return [source.select(select_columns(source.schema.names))]
    if not isinstance(source, pa.RecordBatchReader):
        scanner = source.scanner(batch_size=1024, batch_readahead=1, fragment_readahead=1)
        source = scanner.to_reader()
    column_names = select_columns(source.schema.names)
    return (pa.table(batch).select(column_names) for batch in source)


def _flush_tables(pending: list[pa.Table]) -> pa.Table:
    """Returns the zero-copy concatenation of `pending`, and clears the list."""
    import pyarrow as pa

    table = pa.concat_tables(pending) if len(pending) > 1 else pending[0]
    pending.clear()
    return table


def _split_table(table: pa.Table) -> Iterator[pa.Table]:
    """Bisects `table` until each slice is within the chunk limits or has one row."""
    if len(table) < 2 or (table.nbytes <= _CHUNK_BYTES and len(table) <= _CHUNK_ROWS):
        yield table
    else:
        yield from _split_table(table.slice(0, len(table) // 2))
        yield from _split_table(table.slice(len(table) // 2))


def _convert_pandas_dataframe(dataframe: Any, select_columns: ColumnSelector) -> pa.Table:
    """Returns the selected columns of `dataframe`. The other columns may contain any objects.

    Object columns are converted here, because pyarrow rejects multidimensional cells and
    replaces NaN inside a cell with null.
    """
    import pyarrow as pa
    from pandas.arrays import ArrowExtensionArray

    dataframe = dataframe.rename(columns=str)
    dataframe = dataframe[select_columns(list(dataframe.columns))]
    converted_columns = {
        name: ArrowExtensionArray(_convert_object_column(name, series))
        for name, series in dataframe.items()
        if series.dtype == object
    }
    return pa.table(dataframe.assign(**converted_columns))


def _convert_object_column(name: str, series: Any) -> pa.Array:
    """Converts the object column `name`. A NaN cell becomes null; NaN inside a cell is kept."""
    import pyarrow as pa

    cells = np.where(series.isna(), None, series.to_numpy())
    first_cell = next((cell for cell in cells if cell is not None), None)
    try:
        if getattr(first_cell, "ndim", 0):
            return _to_nested_lists([None if cell is None else to_numpy(cell) for cell in cells])
        return pa.array(cells, from_pandas=False)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        if all(cell is None or _is_message_list(cell) for cell in cells):
            return _encode_json(cells)
        raise TypeError(
            f"Cannot read the column {name}: {error}. Cast it, or exclude it with "
            f"exclude_keys=[{name!r}]."
        ) from None


def _is_message_list(cell: object) -> bool:
    return isinstance(cell, list) and (not cell or (isinstance(cell[0], dict) and is_text(cell)))


def _encode_json(cells: Iterable[Any]) -> pa.Array:
    """Converts cells that have no common Arrow type, such as chat messages with mixed content."""
    import pyarrow as pa

    return pa.array([{JSON_FIELD: json.dumps(cell, default=str)} for cell in cells])


def _to_nested_lists(cells: list[np.ndarray | None]) -> pa.Array:
    """Converts arrays of any rank to nested lists. pyarrow itself accepts only 1-D arrays."""
    import pyarrow as pa

    non_null_cells = [cell for cell in cells if cell is not None]
    data_cells = [cell for cell in non_null_cells if cell.size] or non_null_cells
    if any(cell.dtype.kind not in "biuf" for cell in data_cells):  # Strings, or arrays of arrays.
        return pa.array(cells, from_pandas=False)
    ndim = max(cell.ndim for cell in data_cells)
    if any(cell.ndim != ndim for cell in data_cells if cell.size):
        raise ValueError("its arrays differ in their number of dimensions")
    empty_shape = (0,) * ndim
    shapes = np.array(
        [cell.shape if cell is not None and cell.ndim == ndim else empty_shape for cell in cells]
    )
    array = pa.array(np.concatenate([cell.ravel() for cell in data_cells]))
    null_mask = pa.array([cell is None for cell in cells])
    for depth in reversed(range(ndim)):
        lengths = shapes[:, depth].repeat(shapes[:, :depth].prod(axis=1))
        mask = None if depth else null_mask
        array = pa.LargeListArray.from_arrays(compute_offsets(lengths), array, mask=mask)
    return array
