"""Detects float64 fields whose variation would be lost when JAX rounds them to float32."""

from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.core.schema import Field

# The largest acceptable rounding error, as a fraction of the range of a field.
_MAX_RELATIVE_ERROR = 1e-3
# A range below this fraction of the magnitude is float64's own rounding: the field is constant.
_CONSTANT_TOLERANCE = 2.0**-44
_FLOAT32 = np.finfo(np.float32)
# Up to this magnitude, rounding to float32 changes a value by less than 0.001.
MAX_SAFE_SAMPLE_MAGNITUDE = 2.0**15
_FIRST_BLOCK_EXAMPLES = 16
_MAX_BLOCK_EXAMPLES = 2**14
_BLOCK_VALUES = 2**16


@dataclass
class _Statistics:
    """The extremes and the largest rounding error of the finite values read so far."""

    minimum: float = np.inf
    maximum: float = -np.inf
    max_error: float = 0.0

    @property
    def magnitude(self) -> float:
        return max(-self.minimum, self.maximum)

    @property
    def is_safe(self) -> bool:
        """Whether the range is wide enough for any further values, which can only widen it."""
        error_bound = max(self.magnitude * float(_FLOAT32.eps), float(_FLOAT32.tiny))
        return (self.maximum - self.minimum) * _MAX_RELATIVE_ERROR > error_bound

    def update(self, values: np.ndarray) -> None:
        values = values[np.isfinite(values)]
        self.minimum = float(values.min(initial=self.minimum))
        self.maximum = float(values.max(initial=self.maximum))
        with np.errstate(over="ignore"):
            errors = abs(values - values.astype(np.float32))
        self.max_error = float(errors.max(initial=self.max_error))


def _iterate_blocks(columns: Columns, field: Field) -> Iterator[np.ndarray]:
    """Yields the present values of `field` as vectors, starting with those of a few examples."""
    start = 0
    block_size = _FIRST_BLOCK_EXAMPLES
    while start < len(columns):
        block = columns.take(slice(start, start + block_size))
        if field.optional:
            block = block.take(block.get_presence(field))
        values = block.get_values(field).reshape(-1)
        for offset in range(0, len(values), _BLOCK_VALUES):
            yield values[offset : offset + _BLOCK_VALUES]
        start += block_size
        block_size = min(4 * block_size, _MAX_BLOCK_EXAMPLES)


class RoundingCheck:
    """Compares the rounding error of each float64 field with its range, over several chunks.

    Reading a field stops as soon as its range is known to be wide enough, which for ordinary data
    is after its first few examples.
    """

    def __init__(self) -> None:
        self._statistics_by_name: dict[str, _Statistics] = {}

    def update(self, columns: Columns) -> None:
        """Adds the values of `columns`, unless JAX's current x64 setting keeps float64."""
        if jax.dtypes.canonicalize_dtype(np.float64) == np.float64:
            return
        for field in columns.schema.fields:
            if field.dtype != np.float64:
                continue
            statistics = self._statistics_by_name.setdefault(field.name, _Statistics())
            for values in () if statistics.is_safe else _iterate_blocks(columns, field):
                statistics.update(values)
                if statistics.is_safe:
                    break

    def check(self, is_sample: bool = False) -> None:
        """Raises `ValueError` if rounding exceeds a thousandth of the range of a field.

        Args:
            is_sample: Whether only a few examples of a dataset were read. Their values may be
                close by chance, so only a field of large magnitude raises.
        """
        for name, statistics in self._statistics_by_name.items():
            value_range = statistics.maximum - statistics.minimum
            if (
                statistics.is_safe
                or value_range <= statistics.magnitude * _CONSTANT_TOLERANCE
                or statistics.max_error <= value_range * _MAX_RELATIVE_ERROR
                or (is_sample and statistics.magnitude <= MAX_SAFE_SAMPLE_MAGNITUDE)
            ):
                continue
            raise ValueError(
                f"{name} has float64 values from {statistics.minimum} to {statistics.maximum}. JAX "
                f"would round them to float32 by up to {statistics.max_error:.3g}, which exceeds "
                f"{_MAX_RELATIVE_ERROR} of their range. Subtract a reference value, such as "
                f"{statistics.minimum}; in a store, with store.with_fields({{{name!r}: "
                f"store.field({name!r}) - reference}}). Or enable jax_enable_x64, or remove the "
                "field."
            )


def check_float_rounding(columns: Columns, is_sample: bool = False) -> None:
    """Applies a `RoundingCheck` to `columns`. `RoundingCheck.check` describes `is_sample`."""
    rounding_check = RoundingCheck()
    rounding_check.update(columns)
    rounding_check.check(is_sample)
