"""String fields, stored as one JSON record per example and excluded from batches."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


class StringRecords(Protocol):
    """Maps an example's row to an encoded JSON object of its string fields, by dotted path."""

    def __getitem__(self, row: int) -> bytes: ...


@dataclass(frozen=True, eq=False)
class Strings:
    """The string records of `G` examples in one buffer.

    Attributes:
        data: `uint8[offsets[-1]]`, the concatenated JSON objects.
        offsets: `int64[G + 1]`. Record `i` is `data[offsets[i] : offsets[i + 1]]`.
    """

    data: np.ndarray
    offsets: np.ndarray

    @classmethod
    def encode(cls, records: Iterable[Mapping[str, Any]]) -> Strings:
        """Encodes `records`, one mapping from dotted path to value per example."""
        encoder = json.JSONEncoder(default=_convert_to_json_value, separators=(",", ":"))
        # The encoder emits ASCII, so string lengths are byte lengths.
        encoded_records = list(map(encoder.encode, records))
        offsets = np.cumsum([0, *map(len, encoded_records)], dtype=np.int64)
        return cls(np.frombuffer("".join(encoded_records).encode(), np.uint8), offsets)

    def __getitem__(self, row: int) -> bytes:
        return self.data[self.offsets[row] : self.offsets[row + 1]].tobytes()


def decode_record(record: bytes) -> dict[str, Any]:
    """Returns the string fields in one example's `record`, which may be empty, by dotted path."""
    return json.loads(record or "{}")


def _convert_to_json_value(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value.tolist() if hasattr(value, "tolist") else str(value)
