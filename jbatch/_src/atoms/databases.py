"""Reads the rows of ASE databases, with their key-value pairs and `data`."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jbatch._src.atoms.frames import attach_results

if TYPE_CHECKING:
    from ase import Atoms

# A range has about this many bytes of the file, so ranges of large structures have few rows.
_RANGE_BYTES = 2**21
_MAX_RANGE_ROWS = 512


@dataclass(frozen=True)
class RowRange:
    """Consecutive rows of a database file, which a worker process can read by itself.

    Attributes:
        path: The absolute path of an SQLite or LMDB file.
        first_index: The number of rows that precede these in the file.
        ids: The database's id of each row, in ascending order.
    """

    path: str
    first_index: int
    ids: tuple[int, ...]


def split_rows(path: str) -> Iterator[RowRange]:
    """Yields all rows of the database file at `path` in ranges, without decoding any row."""
    path = os.path.abspath(path)
    file_bytes = os.path.getsize(path)

    def make_ranges(ids: Iterator[int], row_count: int) -> Iterator[RowRange]:
        range_size = min(_RANGE_BYTES * row_count // file_bytes + 1, _MAX_RANGE_ROWS)
        for index, range_ids in enumerate(batched(ids, range_size, strict=False)):
            yield RowRange(path, index * range_size, range_ids)

    if _is_lmdb(path):
        with _open_lmdb(path) as database:
            ids = database.ids
        yield from make_ranges(iter(ids), len(ids))
        return
    # ASE's own query fetches all rows at once, and adds its tables to a file that has none.
    with closing(sqlite3.connect(f"{Path(path).as_uri()}?mode=ro", uri=True)) as connection:
        (row_count,) = connection.execute("SELECT COUNT(*) FROM systems").fetchone()
        records = connection.execute("SELECT id FROM systems ORDER BY id")
        yield from make_ranges((row_id for (row_id,) in records), row_count)


class RowReader:
    """Reads ranges of rows. It keeps the last LMDB file open, since opening one lists its ids."""

    def __init__(self) -> None:
        self._lmdb_database: Any = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return RowReader, ()

    def read_rows(self, rows: RowRange) -> list[Any]:
        """Returns an `ase.db.row.AtomsRow` for each id in `rows`."""
        from ase.db import connect

        if _is_lmdb(rows.path):
            if self._lmdb_database is None or str(self._lmdb_database.filename) != rows.path:
                self.close()
                self._lmdb_database = _open_lmdb(rows.path)
            return [self._lmdb_database.get(row_id) for row_id in rows.ids]
        with connect(rows.path, type="db", serial=True, use_lock_file=False) as database:
            selection = [("id", ">=", rows.ids[0]), ("id", "<=", rows.ids[-1])]
            return list(database.select(selection, sort="id"))

    def close(self) -> None:
        """Closes the open LMDB file, if any."""
        if self._lmdb_database is not None:
            self._lmdb_database.close()
            self._lmdb_database = None


def _is_lmdb(path: str) -> bool:
    return path.endswith("aselmdb")


def _open_lmdb(path: str) -> Any:
    """Returns a read-only `LMDBDatabase`."""
    from ase.db import connect

    try:
        return connect(path, type="aselmdb", readonly=True, use_lock_file=False)
    except ImportError as error:
        raise ImportError(
            f"Reading {path} needs a backend: pip install ase-db-backends."
        ) from error
    except Exception as error:  # The `lmdb` package raises its base class for this.
        if "already open" in str(error):
            raise ValueError(
                "this process has the file open. Close that connection, or pass it instead of the "
                "path"
            ) from None
        raise


def get_database_path(database: Any) -> str | None:
    """Returns the path of a connection's file, if another connection can read all its rows.

    That excludes an open transaction, and LMDB, which allows one connection per process.
    """
    is_sqlite = getattr(database, "type", None) == "db"
    return database.filename if is_sqlite and database.connection is None else None


def convert_row(row: Any) -> Atoms:
    """Returns an `ase.db.row.AtomsRow` as a structure with all the labels of the row.

    An entry of `row.data` gets the prefix `data_` if the row has another value of that name.
    """
    atoms = row.toatoms()
    atoms.info = row.key_value_pairs
    results = dict(getattr(atoms.calc, "results", {}))
    for key, value in row.data.items():
        is_taken = key in atoms.info or key in results or key in atoms.arrays
        results[f"data_{key}" if is_taken else str(key)] = value
    return attach_results(atoms, results)
