"""Writes a store to a URL: to a local staging directory first, then file by file."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.core.locations import RemotePath, get_file_size
from jbatch._src.store.checksums import make_progress_bar, read_blocks
from jbatch._src.store.downloading import get_cache_directory
from jbatch._src.store.files import lock_directory, remove_files
from jbatch._src.store.manifest import MANIFEST, read_manifest
from jbatch._src.store.writing import check_replaceable, list_store_files, write_generation


def upload_store(
    location: RemotePath,
    chunks: Iterable[Columns],
    example_class: type,
    part_indices: np.ndarray | None,
    *,
    cache: bool,
) -> None:
    """Saves `chunks` as one store, replacing any store at `location` once all files are there.

    Args:
        location: The URL to write to.
        chunks: One or more chunks of examples.
        example_class: The named tuple class of the examples.
        part_indices: `int32[G]`, the value of `Store.parts`, or `None` if it is all zero.
        cache: Whether to keep the files in the local cache, so that opening downloads nothing.
    """
    if location.exists():
        check_replaceable(location)
    cache_directory = get_cache_directory(location)
    staging_directory = cache_directory.with_suffix(".upload")
    staging_directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(staging_directory, location=location):
        remove_files(list_store_files(staging_directory))  # The files of a killed write.
        try:
            manifest_path = write_generation(
                staging_directory, chunks, example_class, location, part_indices
            )
            array_paths = sorted(staging_directory.glob("*.npy"))
            _upload_generation(location, array_paths, manifest_path)
            if cache:
                cache_directory.mkdir(exist_ok=True)
                with lock_directory(cache_directory, wait=True):
                    for path in array_paths:
                        path.replace(cache_directory / path.name)
        finally:
            remove_files(list_store_files(staging_directory))


def _upload_generation(location: RemotePath, array_paths: list[Path], manifest_path: Path) -> None:
    """Uploads the arrays, then replaces the manifest, then deletes the arrays that it named."""
    paths = [*array_paths, manifest_path]
    filesystem, remote_directory = location.get_filesystem()
    filesystem.makedirs(remote_directory, exist_ok=True)
    try:
        with make_progress_bar("Uploading", sum(map(get_file_size, paths))) as progress:
            for path in paths:
                with (location / path.name).open("wb") as file:
                    for block in read_blocks(path, progress):
                        file.write(block)
        replaced_paths = _list_current_files(location)
    except BaseException:
        remove_files(location / path.name for path in paths)
        raise
    (location / manifest_path.name).replace(location / MANIFEST)
    remove_files(replaced_paths)


def _list_current_files(location: RemotePath) -> list[RemotePath]:
    """Returns the array files of the store that is now at `location`, if there is one.

    Files of other ids are excluded: a URL has no lock, so another host may be uploading them.
    """
    with suppress(ValueError, FileNotFoundError):
        prefix = f"{read_manifest(location).get('id')}-"
        return [path for path in list_store_files(location) if path.name.startswith(prefix)]
    return []
