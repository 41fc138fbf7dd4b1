"""The checksums of a store's files: CRC-32, as 8 hexadecimal digits."""

import zlib
from collections.abc import Buffer, Iterable, Iterator
from typing import Any

from jbatch._src.core.locations import Location

_BLOCK_BYTES = 2**23


def compute_crc32(blocks: Iterable[Buffer]) -> str:
    """Returns the checksum of the concatenation of `blocks`."""
    checksum = 0
    for block in blocks:
        checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def check_crc32(filename: str, blocks: Iterable[Buffer], expected: str) -> None:
    """Raises `ValueError` unless `blocks`, the contents of `filename`, have that checksum."""
    actual = compute_crc32(blocks)
    if actual != expected:
        raise ValueError(
            f"{filename} has the checksum {actual}, but the manifest records {expected}"
        )


def make_progress_bar(description: str, total_bytes: int) -> Any:
    """Returns a progress bar that counts bytes, and appears after one second."""
    from tqdm import tqdm  # `tqdm.auto` warns in a notebook that has no widgets.

    return tqdm(
        total=total_bytes, desc=description, unit="B", unit_scale=True, delay=1, leave=False
    )


def read_blocks(path: Location, progress: Any = None) -> Iterator[bytes]:
    """Yields the contents of the file at `path` in blocks, and counts them in `progress`."""
    with path.open("rb") as file:
        for block in iter(lambda: file.read(_BLOCK_BYTES), b""):
            yield block
            if progress is not None:
                progress.update(len(block))
