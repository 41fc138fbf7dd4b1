"""The saved store that a part was opened from, and the check of the indices read from it.

Indices are validated when a store is built, but a file can change afterwards. Opening does not
read them, so every reader of a part that has an `Origin` checks the indices that it reads.
"""

import dataclasses
from collections.abc import Buffer, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jbatch._src.core.locations import Location
from jbatch._src.core.ragged import compute_starts
from jbatch._src.core.schema import Field

CORRUPTION_REMEDY = "Restore it from a copy, or build it again."


@dataclass(frozen=True, eq=False)
class Origin:
    """The files of a saved store.

    Attributes:
        location: The path or URL of the store.
        directory: The directory of the mapped files: `location`, or its local cache.
        write_id: The id of the write that created the store.
        checksums: The checksum of each file by name. Empty before format version 3.
        source_indices: `int32[G]`, the saved value of `Store.parts`, or `None` if it is all zero.
        contents: The buffer of each opened file by name, which its array is a view of.
    """

    location: Location
    directory: Path
    write_id: str
    checksums: Mapping[str, str]
    source_indices: np.ndarray | None = None
    contents: dict[str, Buffer] = dataclasses.field(default_factory=dict, repr=False)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # A memory map cannot be pickled, and arrays that are pickled by value no longer use it.
        return Origin, (self.location, self.directory, self.write_id, self.checksums)


class InvalidIndex(NamedTuple):
    """An index that is outside its example.

    Attributes:
        example_index: The position of the example among those that were checked.
        value: The index.
        target: The name of the axis that it points into.
        size: The example's row count on `target`.
    """

    example_index: int
    value: int
    target: str
    size: int

    def make_error(self, subject: str, field: Field, origin: Origin | None) -> ValueError:
        """Returns the error for this value of `field`. `subject` names the example."""
        store = "Its store" if origin is None else f"The store at {origin.location}"
        return ValueError(
            f"{subject} has the index {self.value} in {field.name}, which is out of range for its "
            f"{self.target}={self.size}. {store} is corrupt. {CORRUPTION_REMEDY}"
        )


def view_target_columns(values: np.ndarray, field: Field) -> list[np.ndarray]:
    """Returns for each of `field.targets` a view of the `[N, ...]` indices that point into it.

    The views are unsigned, so that a negative index exceeds every size.
    """
    unsigned = np.asarray(values).view(f"u{values.itemsize}")
    if len(field.targets) == 1:
        return [unsigned]
    return [unsigned[..., column] for column in range(len(field.targets))]


def find_invalid_index(
    field: Field,
    values: np.ndarray,
    row_counts: np.ndarray,
    sizes: Mapping[str, np.ndarray],
    is_present: np.ndarray,
) -> InvalidIndex | None:
    """Returns an index of `field` that is out of range for its example, or `None`.

    Args:
        field: An index field.
        values: `int[N, ...]`, the rows of `G` examples in order.
        row_counts: `int[G]`, each example's row count in `values`.
        sizes: For each ragged axis, `int32[G]`, each example's size.
        is_present: `bool[G]`, whether each example has the field.
    """
    if not values.size:
        return None
    nonempty = row_counts.nonzero()[0]
    starts = compute_starts(row_counts)[nonempty]
    for target, indices in zip(field.targets, view_target_columns(values, field), strict=True):
        maxima = np.maximum.reduceat(indices, starts).reshape(len(nonempty), -1).max(axis=1)
        limits = np.asarray(sizes[target])[nonempty]
        is_invalid = (maxima >= limits) & is_present[nonempty]
        if is_invalid.any():
            position = is_invalid.argmax()
            value = int(maxima.view(values.dtype)[position])
            return InvalidIndex(int(nonempty[position]), value, target, int(limits[position]))
    return None
