"""The protocol between ProGraML's batch builders and its epoch loop."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jbatch._src.loader.prefetch import prefetch_iterator
from jbatch.programl.batcher import Grouper


class EpochType(enum.Enum):
    """The phase of an epoch. The strings `"train"`, `"val"` and `"test"` are also accepted."""

    TRAIN = "train"
    VAL = "val"
    TEST = "test"


class Data(NamedTuple):
    """A batch: the ids of its real graphs, in row order, and the model input."""

    graph_ids: list[Any]
    data: Any
    end_of_batches: bool = False

    @property
    def graph_count(self) -> int:
        """The number of real graphs."""
        return len(self.graph_ids)


def EmptyBatch() -> Data:
    """Returns the sentinel for a batch that the epoch loop must skip."""
    return Data([], None)


def EndOfBatches() -> Data:
    """Returns the sentinel that ends the epoch loop."""
    return Data([], None, end_of_batches=True)


class BatchIterator(NamedTuple):
    """An epoch's batches, and the number of graphs that will be read for them."""

    batches: Iterator[Data]
    graph_count: int


_BatchIteratorTuple = BatchIterator  # In `Builder`, the method `BatchIterator` shadows the class.


def _check_record(record: Any) -> Any:
    if not hasattr(record, "id"):
        raise TypeError(
            "Builders require records with .id and .tuple, such as GraphRecord(id, graph), got "
            f"{type(record).__name__}."
        )
    return record


class Builder(ABC):
    """Builds batches of one static shape from an iterator of graph records.

    Args:
        limits: The maximum node, edge and graph counts of a batch. 0 means no limit.
        exact: Whether to drop batches with fewer graphs than the maximum.
        handler: The action for a graph over a limit: `"error"`, `"skip"` or `"include"`.

    Attributes:
        skipped: The ids of the oversized graphs that were omitted, in all epochs so far.
        dropped: The ids of the graphs in batches dropped for too few graphs, in all epochs so far.
        batch_count: The number of batches built.
    """

    def __init__(
        self, limits: tuple[int, int, int], exact: bool = False, handler: str = "error"
    ) -> None:
        self._limits = limits
        self._exact = exact
        self._handler = handler
        self.skipped: list[Any] = []
        self.dropped: list[Any] = []
        self.batch_count = 0
        # One grouper per active iterator, which buffers the graph that did not fit.
        self._groupers: dict[Iterator[Any], Grouper] = {}

    def _measure_record(self, record: Any) -> tuple[int, int]:
        """Returns the sizes of `record` that count against the node and edge limits."""
        return 0, 0

    def _get_min_graph_count(self, epoch_type: EpochType) -> int:
        """Returns the minimum number of real graphs in a batch of an `epoch_type` epoch."""
        return 1

    @abstractmethod
    def _build_data(self, records: list[Any]) -> Any:
        """Returns `Data.data` for a batch of `records`."""

    def MakeBatch(self, epoch_type: Any, graph_iterator: Iterator[Any], ctx: Any = None) -> Data:
        """Returns the next batch, `EmptyBatch()` or `EndOfBatches()`.

        Args:
            epoch_type: An `EpochType` or its string value.
            graph_iterator: The graph records. Pass the same iterator throughout an epoch.
            ctx: Unused; accepted for compatibility with ProGraML.
        """
        min_graph_count = self._get_min_graph_count(EpochType(epoch_type))
        if not isinstance(graph_iterator, Iterator):
            raise TypeError(
                f"graph_iterator must be an iterator, got {type(graph_iterator).__name__}. "
                "Call iter(graphs) once, and pass the result to each MakeBatch call."
            )
        if graph_iterator not in self._groupers:
            self._groupers[graph_iterator] = Grouper(
                map(_check_record, graph_iterator),
                self._measure_record,
                self._limits,
                exact=self._exact,
                handler=self._handler,
                skipped=self.skipped,
                dropped=self.dropped,
            )
        records = self._groupers[graph_iterator].read_next_group()
        if not records:
            del self._groupers[graph_iterator]
            return EndOfBatches()
        graph_ids = [record.id for record in records]
        if len(records) < min_graph_count:
            self.dropped += graph_ids
            return EmptyBatch()
        self.batch_count += 1
        return Data(graph_ids, self._build_data(records))

    def BatchIterator(
        self, epoch_type: Any, graphs: Iterable[Any], ctx: Any = None
    ) -> Iterator[Data]:
        """Yields all batches, including `EmptyBatch()` but not `EndOfBatches()`.

        Args:
            epoch_type: An `EpochType` or its string value.
            graphs: The graph records of one epoch.
            ctx: Unused; accepted for compatibility with ProGraML.

        Raises:
            ValueError: At the end of the epoch, if no batch contained a graph.
        """
        records = iter(graphs)
        has_graphs = False
        try:
            while True:
                batch = self.MakeBatch(epoch_type, records, ctx)
                if batch.end_of_batches:
                    break
                has_graphs |= bool(batch.graph_ids)
                yield batch
        finally:
            self._groupers.pop(records, None)
        if not has_graphs:
            raise ValueError("The epoch has no batches.")

    def epoch(self, epoch_type: Any, graphs: Any, *, prefetch: int = 10) -> _BatchIteratorTuple:
        """Returns the batches of one epoch, with the number of input graphs.

        Args:
            epoch_type: An `EpochType` or its string value.
            graphs: A collection of graph records that supports `len`.
            prefetch: The number of batches to build ahead on a background thread; 0 for none.
        """
        if not hasattr(graphs, "__len__"):
            raise TypeError(
                f"graphs must support len(), got {type(graphs).__name__}. Use BatchIterator for "
                "other iterables."
            )
        batches = self.BatchIterator(EpochType(epoch_type), graphs)
        if prefetch:
            batches = prefetch_iterator(batches, prefetch)
        return BatchIterator(batches, len(graphs))
