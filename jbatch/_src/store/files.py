"""File system operations for stores: memory mapping, locking and syncing."""

import errno
import math
import mmap
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jbatch._src.core.locations import Location

LOCK_FILENAME = "jbatch.lock"
# Smaller files are read instead of mapped, because a process is limited to about 65,000 mappings.
_MIN_MAPPED_BYTES = 2**14
_LOCK_POLL_SECONDS = 0.05

if sys.platform == "win32":

    def _map_file(file: BinaryIO, size: int) -> mmap.mmap:
        return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)

    def _acquire_lock(path: Path) -> int:
        # Windows cannot delete an open file, so this removes only the lock of a dead writer.
        path.unlink(missing_ok=True)
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)

    def sync_directory(directory: Path) -> None:
        """Does nothing, because Windows cannot sync a directory."""

else:
    import fcntl

    def _map_file(file: BinaryIO, size: int) -> mmap.mmap:
        # By default each mapping keeps a duplicate descriptor open, and a process has few.
        return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, trackfd=False)

    def _acquire_lock(path: Path) -> int:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EWOULDBLOCK, errno.EACCES):
                    raise
                # Cluster file systems without locks report that with many different codes, such
                # as ENOSYS, ENOLCK or 524 on Cray's, and must still be writable.
                return descriptor
            # The previous writer deletes the file on exit, possibly after `os.open` above.
            if not os.path.samestat(os.fstat(descriptor), path.stat()):
                raise BlockingIOError
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def sync_directory(directory: Path) -> None:
        """Flushes the entries of `directory` to disk, so that they survive a power failure."""
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            with suppress(OSError):  # Some network file systems cannot sync a directory.
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def map_array(path: Path) -> np.ndarray:
    """Returns a C-ordered `.npy` file as a read-only array that holds no file descriptor.

    The array's `base` is a buffer with the entire file, including its header.
    """
    with path.open("rb") as file:
        if np.lib.format.read_magic(file) != (1, 0):
            raise ValueError("it is not a version 1.0 .npy file")
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
        data_offset = file.tell()
        expected_size = data_offset + math.prod(shape) * dtype.itemsize
        if fortran_order or dtype.hasobject or expected_size != os.fstat(file.fileno()).st_size:
            raise ValueError("its size does not match its header, or its layout is unsupported")
        if expected_size < _MIN_MAPPED_BYTES:
            file.seek(0)
            return np.ndarray(shape, dtype, file.read(), data_offset)
        return np.ndarray(shape, dtype, _map_file(file, expected_size), data_offset)


def remove_files(paths: Iterable[Location]) -> None:
    """Deletes the files at `paths`, except those that cannot be deleted."""
    for path in paths:
        # Windows cannot delete a mapped file. The next write removes it.
        with suppress(OSError):
            path.unlink()


def _try_acquire_lock(path: Path) -> int | None:
    """Returns the descriptor that holds the lock at `path`, or `None` if another one does."""
    try:
        return _acquire_lock(path)
    except (BlockingIOError, FileExistsError):
        return None
    except FileNotFoundError:
        if not path.parent.exists():
            raise
    except PermissionError:
        if not path.exists():
            raise
    return None


@contextmanager
def lock_directory(
    directory: Path, *, wait: bool = False, location: Location | None = None
) -> Iterator[None]:
    """Holds the write lock of `directory`. It is released even if the process is killed.

    Args:
        directory: An existing directory.
        wait: Whether to wait while another writer holds the lock.
        location: The store that an error names. Defaults to `directory`.

    Raises:
        FileExistsError: If another writer holds the lock and `wait` is false.
    """
    lock_path = directory / LOCK_FILENAME
    descriptor = _try_acquire_lock(lock_path)
    while descriptor is None:
        if not wait:
            raise FileExistsError(
                f"Another write to {location or directory} is in progress. Wait for it to finish, "
                "or give each writer a separate directory and open them together."
            )
        time.sleep(_LOCK_POLL_SECONDS)
        descriptor = _try_acquire_lock(lock_path)
    try:
        yield
    finally:
        with suppress(OSError):
            lock_path.unlink()
        os.close(descriptor)
