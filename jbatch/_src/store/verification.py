"""Verifies the files and the indices of a store."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.columns.origin import CORRUPTION_REMEDY, Origin
from jbatch._src.columns.strings import Strings
from jbatch._src.core.locations import Location, get_file_size
from jbatch._src.core.paths import Path
from jbatch._src.store.checksums import check_crc32, make_progress_bar, read_blocks
from jbatch._src.store.manifest import read_manifest
from jbatch._src.store.writing import split_into_chunks


def verify_columns(columns: Columns) -> None:
    """Raises `ValueError` if a file that `columns` was opened from, or an index, is corrupt."""
    origins = {
        (part.origin.location, part.origin.write_id): part.origin
        for part in columns.parts
        if part.origin is not None
    }
    for origin in origins.values():
        _verify_origin(origin)
    first_id = 0
    for chunk in split_into_chunks(columns):
        chunk.check_indices(range(first_id, first_id + len(chunk)))
        first_id += len(chunk)
    unverified = [str(origin.location) for origin in origins.values() if not origin.checksums]
    if unverified:
        warnings.warn(
            f"Only the sizes and indices of {', '.join(unverified)} were verified, because stores "
            "before format version 3 have no checksums. To add them, open and save each store.",
            stacklevel=3,
        )


def verify_copied_files(
    columns: Columns, is_excluded: Callable[[Path], bool] = lambda path: False
) -> None:
    """Raises `ValueError` if a file that saving `columns` would copy from fails its checksum.

    It reads the memory maps, which remain valid if the saved store has since been replaced.

    Args:
        columns: The examples to save.
        is_excluded: Returns whether the field at a path is omitted from the copy.
    """
    names = {field.name for field in columns.schema.fields if not is_excluded(field.path)}
    arrays = [part.strings.data for part in columns.parts if isinstance(part.strings, Strings)]
    for part in columns.parts:
        for array_by_name in (part.data, part.present):
            arrays += [array for name, array in array_by_name.items() if name in names]
    buffer_ids = {id(_get_buffer(array)) for array in arrays}
    for origin in {part.origin for part in columns.parts}:
        if origin is None or not origin.checksums:
            continue
        with _report_mismatch(origin, origin.directory):
            for filename, contents in origin.contents.items():
                if id(contents) in buffer_ids:
                    check_crc32(filename, [contents], origin.checksums[filename])


def _get_buffer(array: object) -> object:
    """Returns the object that owns the memory of `array`, or `None` if numpy does."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array


@contextmanager
def _report_mismatch(origin: Origin, directory: Location) -> Iterator[None]:
    """Adds a remedy to a `ValueError` about a file in `directory`: the store, or its cache."""
    try:
        yield
    except ValueError as error:
        if directory == origin.location:
            message = f"The store at {directory} is corrupt: {error}. {CORRUPTION_REMEDY}"
        else:
            message = (
                f"The cached copy of {origin.location} is corrupt: {error}. Delete {directory}, "
                "and open the store again."
            )
        raise ValueError(message) from None


def _verify_origin(origin: Origin) -> None:
    """Verifies the files of a saved store, and their copies in the local cache."""
    location = origin.location
    if read_manifest(location).get("id") != origin.write_id:
        raise ValueError(
            f"The store at {location} was replaced after it was opened. Open it again."
        )
    for directory in dict.fromkeys([location, origin.directory]):
        with _report_mismatch(origin, directory):
            _verify_files(directory, origin.checksums)


def _verify_files(directory: Location, checksums: Mapping[str, str]) -> None:
    """Raises `ValueError` unless each file in `checksums` is in `directory` and matches."""
    for filename in checksums:
        if not (directory / filename).exists():
            raise ValueError(f"{filename} is missing")
    total_bytes = sum(get_file_size(directory / filename) for filename in checksums)
    with make_progress_bar("Verifying", total_bytes) as progress:
        for filename, checksum in checksums.items():
            check_crc32(filename, read_blocks(directory / filename, progress), checksum)
