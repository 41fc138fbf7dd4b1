"""Counter-based random numbers for compiled loops, which are equal on every CPU and thread."""

import numpy as np

from jbatch._src.kernel.compilation import compile_inline

# SplitMix64 (Steele, Lea and Flood, 2014) applies `mix_bits` to a counter with this increment.
_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


@compile_inline
def mix_bits(state: np.uint64) -> np.uint64:
    """Returns a 64-bit hash of `state`."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@compile_inline
def fold_in(key: np.uint64, counter: int) -> np.uint64:
    """Returns 64 random bits derived from `key` and `counter`, usable as a new key."""
    return mix_bits(np.uint64(key) + np.uint64(counter + 1) * _SPLITMIX_INCREMENT)


@compile_inline
def sample_integer(key: np.uint64, counter: int, limit: int) -> int:
    """Returns a uniform integer in `[0, limit)` for `key` and `counter`, where `limit <= 2**31`."""
    bits = fold_in(key, counter)
    carry = (bits & np.uint64(0xFFFFFFFF)) * np.uint64(limit) >> np.uint64(32)
    return np.int64(((bits >> np.uint64(32)) * np.uint64(limit) + carry) >> np.uint64(32))  # type: ignore[return-value]  # Compiled, it is a plain integer.


@compile_inline
def sample_fraction(key: np.uint64, counter: int) -> float:
    """Returns a uniform number in `[0, 1)` for `key` and `counter`."""
    return np.int64(fold_in(key, counter) >> np.uint64(11)) * 2.0**-53
