"""Resolves `per=`, and selects the real rows of model outputs."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jbatch._src.core.dtypes import Array
from jbatch._src.ingest.values import to_numpy


def resolve_per_axis(per: object, axes: Sequence[str]) -> str:
    """Returns the one of `axes` that `per` names, with or without the prefix `n_`."""
    axis = per if per in axes else f"n_{per}"
    if axis not in axes:
        choices = [name.removeprefix("n_") for name in axes]
        raise ValueError(f"Unknown per={per!r}. Use one of {choices}.")
    return str(axis)


def is_none(value: object) -> bool:
    """Returns whether `value` is `None`, which is a leaf in a pytree of choices for `per`."""
    return value is None


def broadcast_per(per: Any, outputs: Any) -> list[Hashable]:
    """Returns the choice for each leaf of `outputs`, from a pytree `per` that is their prefix."""
    structure: Any = jax.tree.structure(outputs)
    try:
        return structure.flatten_up_to(jax.tree.broadcast(per, outputs, is_none))
    except ValueError:
        raise ValueError(
            f"per= must be one name, or a pytree of names with the structure of the outputs, but "
            f"is {jax.tree.structure(per, is_none)} for the outputs {structure}."
        ) from None


def select_real_rows(output: Array, mask: np.ndarray, per: Hashable) -> np.ndarray:
    """Returns a copy of the rows of `output` where `mask` is `True`."""
    array = to_numpy(output)
    if array.shape[: mask.ndim] != mask.shape:
        raise ValueError(
            f"An output has shape {array.shape}, but one row per {per or 'example'} needs a shape "
            f"that starts with {mask.shape}. Check per=."
        )
    return array[mask]
