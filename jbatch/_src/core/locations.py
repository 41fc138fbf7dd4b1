"""Locations of files: local paths, and URLs that fsspec resolves."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

PathLike = str | os.PathLike[str]

# A protocol has at least two characters, unlike a Windows drive. `::` chains several protocols.
_URL_PATTERN = re.compile(r"([A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")
_LOCAL_PREFIXES = ("file://", "local://")


@dataclass(frozen=True, order=True)
class RemotePath:
    """A file or directory at a URL, with the methods of `Path` that jbatch uses.

    It holds no client, so unpickling one needs no network access.

    Attributes:
        url: The URL that the user supplied.
        components: The names that lead from `url` to this file or directory.
    """

    url: str
    components: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "/".join([self.url.removesuffix("/"), *self.components])

    def __truediv__(self, name: str) -> RemotePath:
        return RemotePath(self.url, (*self.components, name))

    @property
    def name(self) -> str:
        """The last component of the path."""
        return str(self).rpartition("/")[2]

    def get_filesystem(self) -> tuple[Any, str]:
        """Returns the fsspec file system, and this path within it."""
        import fsspec

        filesystem, root = fsspec.url_to_fs(self.url)
        if not self.components:
            return filesystem, root
        return filesystem, "/".join([root.rstrip("/"), *self.components])

    def clear_listing_cache(self) -> None:
        """Discards fsspec's cached listings, which hide the writes of other processes."""
        filesystem, _ = self.get_filesystem()
        filesystem.invalidate_cache()

    def exists(self) -> bool:
        """Returns whether there is a file or directory at this path."""
        filesystem, path = self.get_filesystem()
        return filesystem.exists(path)

    def is_dir(self) -> bool:
        """Returns whether this is a directory, or in an object store a prefix of a key."""
        filesystem, path = self.get_filesystem()
        return filesystem.isdir(path)

    def iterdir(self) -> Iterator[RemotePath]:
        """Yields the entries of this directory."""
        filesystem, path = self.get_filesystem()
        for entry in filesystem.ls(path, detail=False):
            # An object store may list a marker object for the directory itself.
            if entry.strip("/") != path.strip("/"):
                yield self / entry.rstrip("/").rpartition("/")[2]

    def open(self, mode: str) -> BinaryIO:
        """Opens the file in `mode`, which is `"rb"` or `"wb"`."""
        filesystem, path = self.get_filesystem()
        return filesystem.open(path, mode)

    def read_bytes(self) -> bytes:
        """Returns the contents of the file."""
        filesystem, path = self.get_filesystem()
        return filesystem.cat_file(path)

    def replace(self, target: RemotePath) -> None:
        """Moves the file to `target`, which is on the same file system and may exist."""
        filesystem, path = self.get_filesystem()
        _, target_path = target.get_filesystem()
        filesystem.mv(path, target_path)

    def unlink(self) -> None:
        """Deletes the file, if it exists."""
        filesystem, path = self.get_filesystem()
        with suppress(FileNotFoundError):
            filesystem.rm_file(path)


Location = Path | RemotePath


def is_url(path: PathLike) -> bool:
    """Returns whether `path` starts with a protocol, such as `gs://`."""
    return _URL_PATTERN.match(str(path)) is not None


def parse_location(path: PathLike) -> Location:
    """Returns a `RemotePath` for a URL, and a `Path` for a local path or a `file://` URL.

    Raises:
        ValueError: If `path` is a URL whose `//` has been collapsed, as `pathlib` does.
    """
    if str(path).startswith(_LOCAL_PREFIXES):
        _, local_path = RemotePath(str(path)).get_filesystem()
        return Path(local_path)
    if is_url(path):
        location = RemotePath(str(path))
        location.clear_listing_cache()
        return location
    local = Path(path).expanduser()
    url = local.as_posix().replace(":/", "://", 1)
    if is_url(url) and not os.path.exists(local.parts[0]):
        raise ValueError(
            f"The path {str(path)!r} looks like a URL that pathlib has shortened. Pass the URL as "
            f"a string, such as {url!r}."
        )
    return local


def get_file_size(location: Location) -> int:
    """Returns the size in bytes of the file at `location`."""
    if isinstance(location, Path):
        return location.stat().st_size
    filesystem, path = location.get_filesystem()
    return filesystem.size(path)
