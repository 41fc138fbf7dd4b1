"""Collates nested containers leaf by leaf, and checks that their structures match."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from jbatch._src.core.dtypes import promote_dtypes


def as_tensor(value: Any) -> Any:
    """Returns a numeric numpy array or scalar as a tensor, and anything else unchanged."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    # An extension dtype, such as bfloat16, cannot be passed to `from_numpy`.
    if value.dtype.isbuiltin == 2 and hasattr(torch, value.dtype.name):
        return torch.from_numpy(np.array(value, np.float32)).to(getattr(torch, value.dtype.name))
    if value.dtype.kind not in "biufc":
        return value
    # torch supports neither read-only arrays nor negative strides, so those are copied.
    return torch.from_numpy(np.require(value, promote_dtypes([value.dtype]), ["C", "W", "E"]))


def _format_location(path: str) -> str:
    return f" in {path}" if path else ""


def check_keys(samples: Mapping[int, Any], path: str, ignored_keys: Collection[str] = ()) -> None:
    """Raises `ValueError` unless all mappings have the same keys.

    Args:
        samples: The mappings, by sample index.
        path: The location of the mappings within a sample, for the error message.
        ignored_keys: Keys that may be present in only some mappings.
    """
    first_index, expected = next((index, sample.keys()) for index, sample in samples.items())
    for index, sample in samples.items():
        if sample.keys() == expected:
            continue
        mismatched_keys = (sample.keys() ^ expected) - set(ignored_keys)
        if mismatched_keys:
            key = min(mismatched_keys, key=str)
            verb = "is missing" if key in expected else "has"
            raise ValueError(
                f"Sample {index} {verb} the key {key!r}{_format_location(path)}, unlike sample "
                f"{first_index}. All samples must have the same keys."
            )


def check_lengths(samples: Mapping[int, Any], path: str) -> None:
    """Raises `ValueError` unless all sequences have the same length.

    Args:
        samples: The sequences, by sample index.
        path: The location of the sequences within a sample, for the error message.
    """
    first_index, expected = next((index, len(sample)) for index, sample in samples.items())
    for index, sample in samples.items():
        if len(sample) != expected:
            raise ValueError(
                f"Sample {index} has {len(sample)} entries{_format_location(path)}, but sample "
                f"{first_index} has {expected}. All samples must have the same length."
            )


def collate_nested(
    samples: Sequence[Any], collate_leaf: Callable[[Any], Any], path: str = ""
) -> Any:
    """Collates mappings to dicts, named tuples to their type, and other sequences to lists.

    Args:
        samples: The samples. The first determines the structure.
        collate_leaf: Collates one leaf of all samples, or returns `NotImplemented` for containers.
        path: The location of `samples` within the original samples, for error messages.
    """
    first = samples[0]
    if type(first) not in (tuple, list, dict):
        result = collate_leaf(samples)
        if result is not NotImplemented:
            return result
    if type(first) is not tuple and isinstance(first, Mapping):
        check_keys(dict(enumerate(samples)), path)
        collated = {}
        for key in first:
            values = [sample[key] for sample in samples]
            collated[key] = collate_nested(values, collate_leaf, f"{path}[{key!r}]")
        return collated
    if type(first) is not tuple and not isinstance(first, Sequence):
        raise TypeError(f"DataLoader found invalid type: '{type(first)}'{_format_location(path)}")
    if len(set(map(len, samples))) > 1:
        check_lengths(dict(enumerate(samples)), path)
    parts = [
        collate_nested(column, collate_leaf, f"{path}[{index}]")
        for index, column in enumerate(zip(*samples, strict=True))
    ]
    return type(first)(*parts) if hasattr(first, "_fields") else parts
