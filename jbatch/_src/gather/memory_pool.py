"""A pool that reuses the memory of blocks of batches.

The C allocator may return a freed block of this size to the operating system, and faulting its
pages in again costs several times as much as filling it. A buffer is reused only once no array
refers to it, so this is as safe as the allocator's own reuse: JAX and torch keep a reference to
an array for as long as they alias or copy it.
"""

import weakref
from collections import deque

import numpy as np

# Buffers, each with a weak reference to the block that all of its views keep alive.
type _Pool = deque[tuple[memoryview, weakref.ref[np.ndarray]]]

_MIN_POOLED_BYTES = 2**17
# The most recent buffers of each power-of-two capacity. Most blocks and arenas take 2 MB.
_POOL_BY_CAPACITY: dict[int, _Pool] = {
    2**bits: deque(maxlen=16 if bits == 21 else 4 if bits < 23 else 2) for bits in range(17, 25)
}


def allocate_block(byte_count: int) -> np.ndarray:
    """Returns an uninitialised `uint8[byte_count]` whose memory nothing else refers to."""
    if byte_count < _MIN_POOLED_BYTES:
        return np.empty(byte_count, np.uint8)
    capacity = 1 << (byte_count - 1).bit_length()
    if capacity not in _POOL_BY_CAPACITY:
        return np.empty(byte_count, np.uint8)
    pool = _POOL_BY_CAPACITY[capacity]
    buffer = _pop_unused_buffer(pool) or np.empty(capacity, np.uint8).data
    block = np.frombuffer(buffer, np.uint8, byte_count)
    pool.append((buffer, weakref.ref(block)))
    return block


def _pop_unused_buffer(pool: _Pool) -> memoryview | None:
    # The newest buffer is the most likely to be in cache. An entry is out of the deque while it
    # is inspected, so two threads never get the same one.
    in_use = []
    try:
        while True:
            buffer, block_reference = pool.pop()
            if block_reference() is None:
                return buffer
            in_use.append((buffer, block_reference))
    except IndexError:
        return None
    finally:
        pool.extend(reversed(in_use))
