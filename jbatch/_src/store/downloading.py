"""Opens a store at a URL, through a local cache with one store directory per URL.

A file gets its name in the cache only once it is complete and verified, and names are unique to a
write. So a cached file is never stale, and an interrupted download loses only one file.
"""

import hashlib
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from jbatch._src.columns.columns import Columns
from jbatch._src.core.locations import RemotePath, get_file_size
from jbatch._src.store.checksums import check_crc32, make_progress_bar, read_blocks
from jbatch._src.store.files import LOCK_FILENAME, lock_directory, remove_files
from jbatch._src.store.manifest import MANIFEST, get_checksums, list_filenames, read_manifest
from jbatch._src.store.opening import (
    check_manifest,
    open_latest_manifest,
    open_manifest,
    report_corruption,
)


def get_cache_directory(location: RemotePath) -> Path:
    """Returns the directory, which may not exist yet, that caches the store at `location`."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    root = Path(os.environ.get("JBATCH_CACHE_DIR") or user_cache / "jbatch")
    digest = hashlib.sha256(str(location).encode()).hexdigest()[:32]
    return root.expanduser().resolve() / digest


def open_remote_store(
    location: RemotePath, example_class: type, write_id: str | None = None
) -> tuple[Columns, str]:
    """Returns the columns of the store at `location`, and the id of the write that created it.

    Args:
        location: The URL of the store.
        example_class: The named tuple class that its examples must have.
        write_id: The id that the caller expects. If that write is cached, it is opened without
            any request, so that workers need no credentials.
    """
    directory = get_cache_directory(location)
    if write_id is not None:
        with suppress(ValueError, FileNotFoundError):
            manifest = read_manifest(directory)
            if manifest.get("id") == write_id:
                return open_manifest(directory, manifest, example_class, location), write_id
    check_manifest(location, read_manifest(location), example_class)
    directory.mkdir(parents=True, exist_ok=True)
    # Processes wait for each other, so only one downloads, and none deletes another's files.
    with lock_directory(directory, wait=True):
        return open_latest_manifest(
            location, lambda manifest: _open_cached(location, manifest, directory, example_class)
        )


def _open_cached(
    location: RemotePath, manifest: dict[str, Any], directory: Path, example_class: type
) -> Columns:
    """Makes the locked cache `directory` a copy of the store with `manifest`, and opens it."""
    check_manifest(location, manifest, example_class)
    with report_corruption(location):
        filenames = list_filenames(manifest)
        checksums = get_checksums(manifest)
    kept_names = {*filenames, MANIFEST, LOCK_FILENAME}
    remove_files([path for path in directory.iterdir() if path.name not in kept_names])
    missing_names = [name for name in filenames if not (directory / name).exists()]
    _download_files(location, missing_names, checksums, directory)
    try:
        columns = open_manifest(directory, manifest, example_class, location)
    except ValueError:
        remove_files([directory / name for name in filenames])
        if len(missing_names) == len(filenames):
            raise
        # The fault may be in a file that was cached earlier, so all are downloaded once more.
        _download_files(location, filenames, checksums, directory)
        columns = open_manifest(directory, manifest, example_class, location)
    _write_verified(directory / MANIFEST, [json.dumps(manifest).encode()], None)
    return columns


def _download_files(
    location: RemotePath, filenames: list[str], checksums: dict[str, str], directory: Path
) -> None:
    """Copies `filenames` from `location` to `directory`, verifying those in `checksums`."""
    with report_corruption(location, (ValueError, FileNotFoundError)):
        total_bytes = sum(get_file_size(location / name) for name in filenames)
        with make_progress_bar("Downloading", total_bytes) as progress:
            for name in filenames:
                blocks = read_blocks(location / name, progress)
                _write_verified(directory / name, blocks, checksums.get(name))


def _write_verified(path: Path, blocks: Iterable[bytes], checksum: str | None) -> None:
    """Atomically writes `blocks` to `path`, if they match `checksum` or that is `None`."""
    temporary_path = path.with_name(f"{secrets.token_hex(8)}.tmp")
    try:
        with temporary_path.open("wb") as file:
            if checksum is None:
                file.writelines(blocks)
            else:
                check_crc32(path.name, _copy_blocks(blocks, file), checksum)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        remove_files([temporary_path])


def _copy_blocks(blocks: Iterable[bytes], file: BinaryIO) -> Iterator[bytes]:
    """Yields each of `blocks` after writing it to `file`."""
    for block in blocks:
        file.write(block)
        yield block
