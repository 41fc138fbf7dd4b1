"""Converts the free-form graph-level metadata of ASE and networkx to global features."""

from contextlib import suppress
from copy import copy
from typing import Any

from jbatch._src.core.dtypes import is_numeric
from jbatch._src.ingest.values import is_text, to_numpy


def to_global_value(value: Any) -> Any:
    """Returns numbers as a new one-row array, a copy of text, or the `repr` of another object."""
    if value is None or is_text(value):
        return copy(value)
    with suppress(ValueError):
        array = to_numpy(value)
        if is_numeric(array.dtype):
            return array[None].copy()
    return repr(value)
