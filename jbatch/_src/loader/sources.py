"""Sources whose examples are already in arrays, and several sources zipped together."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.columns.rounding import check_float_rounding
from jbatch._src.core.ragged import compute_offsets, concatenate_ranges
from jbatch._src.formats.snapshots import select_spaced_ids
from jbatch._src.gather.address_table import EMPTY_INDICES, AddressTable, GatherInput
from jbatch._src.loader.protocols import ReadRequest, RowSource
from jbatch._src.packing.plan import Plan

_FINGERPRINT_EXAMPLES = 256
_FINGERPRINT_ROWS = 64


class OutputSpans(NamedTuple):
    """The rows that each planned id has in a prediction.

    Attributes:
        starts: `int[G]`, the index of each id's first row.
        counts: `int[G]`, each id's number of rows.
        total: The length of the prediction.
        order: If an id's rows are not consecutive, the index in the prediction of each row that
            `starts` refers to.
    """

    starts: np.ndarray
    counts: np.ndarray
    total: int
    order: np.ndarray | None = None

    @classmethod
    def from_counts(cls, counts: np.ndarray) -> OutputSpans:
        """Returns consecutive spans of `counts` rows."""
        counts = np.asarray(counts)
        offsets = compute_offsets(counts)
        return cls(offsets[:-1], counts, int(offsets[-1]))

    def get_output_indices(self, ids: np.ndarray) -> tuple[np.ndarray, int]:
        """Returns the index in the prediction of each row of `ids`, and `total`."""
        rows = concatenate_ranges(self.starts[ids], self.counts[ids])
        return rows if self.order is None else self.order[rows], self.total


class HasColumns(Protocol):
    """A store, or a view of one. A source keeps this, not the columns, since it pickles by path."""

    @property
    def columns(self) -> Columns: ...


@dataclass(eq=False)
class StoredSource(RowSource[GatherInput]):
    """Reads examples from columns.

    Attributes:
        store: Holds the columns.
        get_spans: Takes `per`, and returns the rows that each id has in a prediction.
        get_description: Returns the `data` entry of a saved state.
        example_ids: `int32[G]`, the id to report for each example, if not its index.
    """

    store: HasColumns
    get_spans: Callable[[Any], OutputSpans]
    get_description: Callable[[], object]
    example_ids: np.ndarray | None = None
    is_materialized: bool = True

    def __post_init__(self) -> None:
        self.store.columns.check_device_values(self.example_ids)
        check_float_rounding(self.store.columns)

    @cached_property
    def _address_table(self) -> AddressTable:
        return AddressTable.from_columns(self.store.columns)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_address_table"}

    def read(self, request: ReadRequest) -> Iterator[GatherInput]:
        example_ids = EMPTY_INDICES if self.example_ids is None else self.example_ids
        yield GatherInput(self._address_table, request.bins, example_ids)

    def get_output_indices(
        self, bins: Plan, per: Hashable, sizes: np.ndarray | None
    ) -> tuple[np.ndarray, int]:
        return self.get_spans(per).get_output_indices(bins.ids)

    def count_rows(self, bins: Plan, per: Hashable) -> int:
        return int(self.get_spans(per).counts[bins.ids].sum())

    def describe(self) -> object:
        return self.get_description()

    def compute_fingerprint(self) -> str:
        return fingerprint_columns(self.store.columns)


def fingerprint_columns(columns: Columns) -> str:
    """Returns a hash of the first rows of evenly spaced examples."""
    sample_ids = select_spaced_ids(len(columns), _FINGERPRINT_EXAMPLES)
    sample = columns.take(np.array(sample_ids, np.int64))
    for axis_index, axis in enumerate(columns.schema.axes):
        counts = sample.counts[:, axis_index].clip(0, _FINGERPRINT_ROWS)
        sample = sample.slice_rows(axis.name, np.zeros_like(counts), counts)
    stored_fields = (field for field in columns.schema.fields if not field.radius)
    fields = sorted(stored_fields, key=lambda field: field.path)
    values = b"".join(sample.get_values(field).tobytes() for field in fields)
    return hashlib.sha256(values).hexdigest()[:16]


@dataclass(eq=False)
class ZippedSource(RowSource[tuple[Any, ...]]):
    """Several sources whose rows go into one batch. Either all are materialized, or none is.

    Attributes:
        sources: The sources.
        resolve_per: Takes `per`, and returns the index of the source that it names, and the `per`
            for that source.
        id_ranges: For each source, its range of the sampler's ids. With `None`, each has all ids.
        description: Returns the `data` entry of a saved state. The default lists the sources'.
    """

    sources: Sequence[RowSource[Any]]
    resolve_per: Callable[[Any], tuple[int, Hashable]]
    id_ranges: Sequence[range] | None = None
    description: Callable[[], object] | None = None

    def __post_init__(self) -> None:
        self.is_materialized = all(source.is_materialized for source in self.sources)

    def _select_bins(self, bins: Plan, source_index: int) -> Plan:
        if self.id_ranges is None:
            return bins
        id_range = self.id_ranges[source_index]
        return bins._select_id_range(id_range.start, id_range.stop)

    def read(self, request: ReadRequest) -> Iterator[tuple[Any, ...]]:
        row_iterators = [
            source.read(request._replace(bins=self._select_bins(request.bins, index)))
            for index, source in enumerate(self.sources)
        ]
        return zip(*row_iterators, strict=True)

    def get_output_indices(
        self, bins: Plan, per: Hashable, sizes: np.ndarray | None
    ) -> tuple[np.ndarray, int]:
        index, per = self.resolve_per(per)
        return self.sources[index].get_output_indices(self._select_bins(bins, index), per, sizes)

    def count_rows(self, bins: Plan, per: Hashable) -> int:
        index, per = self.resolve_per(per)
        return self.sources[index].count_rows(self._select_bins(bins, index), per)

    def describe(self) -> object:
        if self.description:
            return self.description()
        return [source.describe() for source in self.sources]

    def compute_fingerprint(self) -> str:
        return "".join(source.compute_fingerprint() for source in self.sources)
