"""Selects the reader for a file of atomic structures."""

from __future__ import annotations

import codecs
import io
import os
from collections.abc import Iterator
from typing import Any

from jbatch._src.atoms.databases import split_rows
from jbatch._src.atoms.xyz import split_frames


def read_file(path: str) -> Iterator[Any]:
    """Yields the contents of the file at `path`, in any format that `ase.io` reads.

    Yields:
        An `XyzFrame` or a `RowRange` where workers can do the parsing, and otherwise an
        `ase.Atoms` or an `ase.db.row.AtomsRow`.

    Raises:
        ValueError: If the file is invalid or has no structures.
    """
    is_empty = True
    try:
        for item in _iterate_contents(path):
            is_empty = False
            yield item
    except FileNotFoundError as error:
        file_path, _, selection = path.rpartition("@")
        if not os.path.isfile(file_path):
            raise
        raise FileNotFoundError(
            f"{path} does not exist, and from_atoms does not parse a selection after '@'. Pass "
            f"ase.db.connect({file_path!r}).select({selection!r}) for a database, or "
            f"ase.io.iread({path!r}) for another file."
        ) from error
    except (PermissionError, ImportError):
        raise
    except Exception as error:  # ASE's parsers raise many exception types.
        reason = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        if os.path.isdir(path):
            reason = "it is a directory. Pass the paths of its files"
        raise ValueError(f"from_atoms cannot read {path}: {reason}") from error
    if is_empty:
        raise ValueError(
            f"from_atoms cannot read {path}: it has no structures. Remove it from the paths."
        )


def _iterate_contents(path: str) -> Iterator[Any]:
    from ase.db import connect
    from ase.io import iread
    from ase.io.formats import filetype, open_with_compression

    file_format = filetype(path)
    match file_format:
        case "extxyz":
            yield from split_frames(path)
        case "db":
            yield from split_rows(path)
        case "json":
            with open_with_compression(path) as file:
                yield from connect(file, serial=True).select()
        case "postgresql" | "mysql":
            yield from connect(path, serial=True).select()
        case "cif":
            with open_with_compression(path, "rb") as file:
                contents = io.BytesIO(file.read().removeprefix(codecs.BOM_UTF8))
            yield from iread(contents, format=file_format, parallel=False)
        case _:
            yield from iread(path, format=file_format, parallel=False, do_not_split_by_at_sign=True)
