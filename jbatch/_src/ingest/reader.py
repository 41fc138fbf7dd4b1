"""The interface that the graph reader and the sequence reader share."""

from collections.abc import Sequence
from typing import Any, Protocol

from jbatch._src.columns.columns import Columns, ExampleIds
from jbatch._src.ingest.options import ReadOptions


class Reader(Protocol):
    """Converts examples of one type, graphs or sequences, to validated columns.

    Attributes:
        options: The field options that the user passed.
    """

    options: ReadOptions

    def __init__(self, options: ReadOptions) -> None: ...

    def read(self, examples: Sequence[Any], example_ids: ExampleIds | None = None, /) -> Columns:
        """Returns `examples` as columns. Errors identify them by `example_ids`, or by index."""

    def read_columns(self, columns: Columns, first_example_id: int = 0) -> Columns:
        """Re-reads `columns` with `self.options` merged over the field specs in its schema.

        Error messages number the examples from `first_example_id`.
        """


def read_single_examples(
    reader: Reader, examples: Sequence[Any], example_ids: ExampleIds
) -> Columns:
    """Calls `reader.read`, and raises unless it returns one example per element of `examples`."""
    columns = reader.read(examples, example_ids)
    if len(columns) != len(examples):
        raise ValueError(
            "Each item must be one graph here. GraphStore.from_graphs accepts items that hold "
            "several."
        )
    return columns
