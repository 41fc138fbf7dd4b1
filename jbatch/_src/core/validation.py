"""Validates the options that samplers and loaders share, and seeds their epochs."""

import os
from functools import cache
from numbers import Integral
from typing import Any, Literal, cast

import numpy as np

INT32_MAX = 2**31 - 1
_DEFAULT_MEMORY_BYTES = 2**39

Packing = Literal["tight", "in_order"]
Oversize = Literal["error", "skip", "separate"]
Overlong = Literal["error", "skip", "split", "truncate"]
Side = Literal["pre", "post"]


def check_integer(name: str, value: Any, minimum: int = 1, maximum: int | None = INT32_MAX) -> int:
    """Returns `value` as an `int`, after checking its type and bounds.

    Args:
        name: The name of the argument, for error messages.
        value: A Python integer, or an integer scalar of numpy, JAX or torch.
        minimum: The inclusive lower bound.
        maximum: The inclusive upper bound, or `None` for no bound.

    Raises:
        TypeError: If `value` is not an integer, or is a `bool`.
        ValueError: If `value` is out of bounds.
    """
    if type(value) is not int:
        if getattr(value, "ndim", None) == 0 and "int" in str(value.dtype):
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer, not {value!r}.")
        value = int(value)
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    if maximum is not None and value > maximum:
        raise ValueError(f"{name}={value} is beyond int32 range. Use at most {maximum}.")
    return value


def check_choice(name: str, value: Any, *choices: str) -> str:
    """Returns `value`, the argument called `name`, after checking that it is in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"Unknown {name}={value!r}. Use one of {', '.join(map(repr, choices))}.")
    return value


def check_packing(packing: str | None, shuffle: bool) -> Packing:
    """Returns the validated `packing`. `None` means `"tight"` if `shuffle`, else `"in_order"`."""
    if packing is None:
        return "tight" if shuffle else "in_order"
    return cast(Packing, check_choice("packing", packing, "tight", "in_order"))


def check_oversize(oversize: str) -> Oversize:
    """Returns `oversize`, after checking that it is a valid policy."""
    return cast(Oversize, check_choice("oversize", oversize, "error", "skip", "separate"))


def check_seed(seed: Any) -> int:
    """Returns `seed` as an `int`, after checking that it is a non-negative integer."""
    return check_integer("seed", seed, 0, None)


def make_epoch_generator(seed: int, epoch: int) -> np.random.Generator:
    """Returns the random generator from which all randomness of `epoch` must derive."""
    epoch = check_integer("epoch", epoch, 0)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch,)))


def make_epoch_order(count: int, shuffle: bool, seed: int, epoch: int) -> np.ndarray:
    """Returns `arange(count)`, uniformly permuted for `seed` and `epoch` if `shuffle` is set."""
    return make_epoch_generator(seed, epoch).permutation(count) if shuffle else np.arange(count)


@cache
def get_physical_memory_bytes() -> int:
    """Returns the size of physical memory, or 512 GiB on a platform without `os.sysconf`."""
    if not hasattr(os, "sysconf"):
        return _DEFAULT_MEMORY_BYTES
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
