"""ProGraML's five batch builders, each with one static output shape."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jbatch._src.core.validation import check_integer
from jbatch._src.formats.sequences import SequenceReader
from jbatch._src.formats.snapshots import copy_example
from jbatch._src.gather.address_table import AddressTable
from jbatch._src.gather.gatherer import Gatherer
from jbatch._src.gather.outputs import make_field_outputs
from jbatch._src.graphs.batch import Batch
from jbatch._src.graphs.collate import collate
from jbatch._src.ingest.options import ReadOptions
from jbatch._src.ingest.values import read_counts
from jbatch._src.packing.plan import Plan
from jbatch._src.sampling.budget import Budget, check_budget
from jbatch._src.sampling.schedule import StepShape
from jbatch._src.sequences.batches import TOKEN_MASK
from jbatch._src.sequences.node_sequence_batches import NodeSequenceBatch, NodeSequences
from jbatch._src.sequences.pad_sequences import pad_sequences
from jbatch.programl.batcher import check_handler
from jbatch.programl.protocol import Builder, EpochType


class Labels(NamedTuple):
    """The labels of a batch, padded to `R` rows.

    Attributes:
        y: `[R, Dy]`, the node labels, or the graph labels if there are none. Padding is zero.
        mask: `bool[R]`, `True` for real rows.
    """

    y: Any
    mask: Any


def _pad_rows(arrays: list[Any], row_count: int) -> Labels:
    """Concatenates `arrays` along axis 0, and pads the result with zeros to `row_count` rows."""
    columns = SequenceReader(ReadOptions()).read(arrays)
    output_specs = Labels(make_field_outputs(columns.schema)["tokens"], TOKEN_MASK)
    lengths = {"n_token": row_count, "n_sequence": len(arrays)}
    gatherer = Gatherer(columns.schema, output_specs, lengths)
    return gatherer.gather_batch(AddressTable.from_columns(columns))


def _get_labels(record: Any) -> np.ndarray:
    """Returns the `node_y` of `record`, or else its `graph_y` as one row."""
    if record.tuple.node_y is None and record.tuple.graph_y is None:
        raise ValueError(f"Graph {record.id} has neither node_y nor graph_y.")
    return record.tuple.graph_y[None] if record.tuple.node_y is None else record.tuple.node_y


class ZeroRBuilder(Builder):
    """Builds batches of `Labels`, with `max_elements // Dy` rows.

    Args:
        max_elements: The maximum number of label elements in a batch. It is never exceeded.

    Examples:
        >>> from jbatch.programl import GraphRecord, GraphTuple, ZeroRBuilder
        >>> graph = GraphTuple([[]] * 3, [[]] * 3, [[5, 0]], graph_y=[0, 1])
        >>> batch = ZeroRBuilder(4).MakeBatch("train", iter([GraphRecord(7, graph)]))
        >>> batch.graph_ids, batch.data.y.tolist(), batch.data.mask.tolist()
        ([7], [[0, 1], [0, 0]], [True, False])
    """

    def __init__(self, max_elements: int = 100_000) -> None:
        self._max_elements = check_integer("max_elements", max_elements)
        super().__init__((self._max_elements, 0, 0))

    def _measure_record(self, record: Any) -> tuple[int, int]:
        return _get_labels(record).size, 0

    def _build_data(self, records: list[Any]) -> Labels:
        labels = list(map(_get_labels, records))
        row_size = max(int(np.prod(labels[0].shape[1:])), 1)
        return _pad_rows(labels, self._max_elements // row_size)


class FixedCountBuilder(Builder):
    """Builds batches of graph ids with constant `data`, like ProGraML's mock model.

    Args:
        batch_size: The maximum number of graphs in a batch.
        data: The `data` of every batch.

    Examples:
        >>> from jbatch.programl import FixedCountBuilder, GraphRecord
        >>> records = [GraphRecord(n, None) for n in range(3)]
        >>> [batch.graph_ids for batch in FixedCountBuilder(2).BatchIterator("test", records)]
        [[0, 1], [2]]
    """

    def __init__(self, batch_size: int = 100, data: Any = 123) -> None:
        super().__init__((0, 0, check_integer("batch_size", batch_size)))
        self._data = data

    def _build_data(self, records: list[Any]) -> Any:
        return self._data


class GGNNData(NamedTuple):
    """The data of a `GGNNBuilder` batch.

    Attributes:
        disjoint_graph: The padded graphs, with the fields of `GraphTuple.to_jraph`.
        graphs: The records of the real graphs, in row order.
    """

    disjoint_graph: Batch
    graphs: list[Any]


class GGNNBuilder(Builder):
    """Builds batches of `GGNNData`. A graph that exceeds the space left starts the next batch.

    Args:
        budget: The padded node, edge and graph counts.
        exact: Whether to drop batches of fewer than `budget.n_graph - 1` graphs.
        max_node_count_limit_handler: The action for a graph that exceeds `budget`: `"error"`,
            `"skip"`, or `"include"`, which batches it alone and doubles `n_node` and `n_edge`
            until it fits.
        min_graph_count: In training, a batch with fewer real graphs becomes `EmptyBatch()`.

    Examples:
        >>> from jbatch.programl import GGNNBuilder, GraphRecord, GraphTuple
        >>> graph = GraphTuple([[], [[0, 1]], []], [[], [0], []], [[5, 0], [6, 1]])
        >>> builder = GGNNBuilder(jbatch.Budget(n_node=4, n_edge=2, n_graph=3))
        >>> batch = builder.MakeBatch("val", iter([GraphRecord(7, graph)]))
        >>> batch.data.disjoint_graph.graph.edges["flow"].tolist()
        [1, 0]
    """

    def __init__(
        self,
        budget: Budget,
        *,
        exact: bool = False,
        max_node_count_limit_handler: str = "error",
        min_graph_count: int = 1,
    ) -> None:
        self.budget = check_budget(budget)
        self._min_graph_count = check_integer("min_graph_count", min_graph_count)
        max_nodes = check_integer("n_node", self.budget.get("n_node"), 2) - 1
        max_edges = check_integer("n_edge", self.budget.get("n_edge"))
        limits = (max_nodes, max_edges, self.budget.n_graph - 1)
        super().__init__(limits, exact, check_handler(max_node_count_limit_handler))

    def _measure_record(self, record: Any) -> tuple[int, int]:
        return record.tuple.node_count, record.tuple.edge_count

    def _get_min_graph_count(self, epoch_type: EpochType) -> int:
        return self._min_graph_count if epoch_type is EpochType.TRAIN else 1

    def _build_data(self, records: list[Any]) -> GGNNData:
        budget = self.budget
        # An oversized graph is always alone in its batch, so only the first can exceed the budget.
        node_count, edge_count = self._measure_record(records[0])
        while node_count >= budget.n_node or edge_count > budget.n_edge:
            budget = Budget(budget, n_node=2 * budget.n_node, n_edge=2 * budget.n_edge)
        graphs = [record.tuple.to_jraph() for record in records]
        return GGNNData(collate(graphs, budget), records)


class _SequenceBuilder(Builder):
    """Validates and stores the options that the two LSTM builders share."""

    def __init__(
        self,
        encoder: Callable[[Any], Any],
        vocabulary_size: int,
        *,
        batch_size: int = 64,
        padded_sequence_length: int = 25_000,
    ) -> None:
        self._encoder = encoder
        self._pad_token = check_integer("vocabulary_size", vocabulary_size)
        self._batch_size = check_integer("batch_size", batch_size)
        length = check_integer("padded_sequence_length", padded_sequence_length)
        self.padded_sequence_length = min(length, getattr(encoder, "max_encoded_length", length))
        self.cut_tokens = 0
        super().__init__((0, 0, self._batch_size))


class GraphLSTMData(NamedTuple):
    """The data of a `GraphLSTMBuilder` batch, with one row for each of `B` graphs.

    Attributes:
        encoded_sequences: `int32[B, T]`, left-padded with the vocabulary size.
        graph_x: `[B, Dx]`, the graph features, or `None`.
        graph_y: `[B, Dy]`, the graph labels, or `None`.
        mask: `bool[B, T]`, `True` for real tokens.
        graph_mask: `bool[B]`, `True` for real rows.
    """

    encoded_sequences: np.ndarray
    graph_x: np.ndarray | None
    graph_y: np.ndarray | None
    mask: np.ndarray
    graph_mask: np.ndarray


class GraphLSTMBuilder(_SequenceBuilder):
    """Builds batches of `GraphLSTMData`. The last batch is padded with masked rows.

    Args:
        encoder: Returns the tokens of a record. Its `max_encoded_length`, if any, caps `T`.
        vocabulary_size: The number of token ids, which is also the padding token.
        batch_size: `B`, the number of rows.
        padded_sequence_length: `T`, the row length. Longer sequences are truncated at the end.

    Attributes:
        cut_tokens: The number of tokens truncated so far.

    Examples:
        >>> from jbatch.programl import GraphLSTMBuilder, GraphRecord, GraphTuple
        >>> record = GraphRecord(7, GraphTuple([[]] * 3, [[]] * 3, [[5, 0]]))
        >>> builder = GraphLSTMBuilder(lambda _: [1, 2], 9, batch_size=2, padded_sequence_length=3)
        >>> builder.MakeBatch("val", iter([record])).data.encoded_sequences.tolist()
        [[9, 1, 2], [9, 9, 9]]
    """

    def _build_data(self, records: list[Any]) -> GraphLSTMData:
        encoded = [copy_example(self._encoder(record)) for record in records]
        rows = encoded + [[]] * (self._batch_size - len(records))
        tokens, mask = pad_sequences(
            rows, self.padded_sequence_length, dtype=np.int32, value=self._pad_token
        )
        self.cut_tokens += sum(map(len, encoded)) - int(mask.sum())
        graph_x = self._stack_feature(records, "graph_x")
        graph_y = self._stack_feature(records, "graph_y")
        graph_mask = np.arange(self._batch_size) < len(records)
        return GraphLSTMData(tokens, graph_x, graph_y, mask, graph_mask)

    def _stack_feature(self, records: list[Any], name: str) -> np.ndarray | None:
        """Returns the graph feature `name` padded to `B` rows, or `None` if no record has it."""
        values = [getattr(record.tuple, name) for record in records]
        missing_ids = [
            record.id for record, value in zip(records, values, strict=True) if value is None
        ]
        if len(missing_ids) == len(records):
            return None
        if missing_ids:
            raise ValueError(
                f"Graph {missing_ids[0]} has no {name}, but other graphs in its batch do."
            )
        return _pad_rows([value[None] for value in values], self._batch_size).y


class NodeLSTMData(NamedTuple):
    """The data of a `NodeLSTMBuilder` batch.

    Attributes:
        sequences: The padded tokens and their mapping to nodes.
        targets: The concatenated `node_y` of all graphs. It is not padded, so its length varies.
    """

    sequences: NodeSequenceBatch
    targets: np.ndarray


class NodeLSTMBuilder(_SequenceBuilder):
    """Builds batches of `NodeLSTMData`. The last batch is padded with masked rows.

    Args:
        encoder: Returns, for a record, an object with `encoded`, `node` and
            `encoded_node_length`, or those three as a tuple.
        vocabulary_size: The number of token ids, which is also the padding token.
        max_nodes: `N`, the number of node slots per row. It is capped at `T`.
        **options: `batch_size`, the number of rows `B`, and `padded_sequence_length`, the row
            length `T`.

    Attributes:
        cut_tokens: The number of tokens truncated so far.
        cut_nodes: The number of encoded nodes whose tokens were all truncated.

    Examples:
        >>> from jbatch.programl import GraphRecord, GraphTuple, NodeLSTMBuilder
        >>> graph = GraphTuple([[]] * 3, [[]] * 3, [[5, 0], [6, 1]], node_y=[[1, 0], [0, 1]])
        >>> builder = NodeLSTMBuilder(lambda _: ([3, 4], [1], [2]), 9, max_nodes=2, batch_size=1)
        >>> builder.MakeBatch("val", iter([GraphRecord(7, graph)])).data.sequences.node_indices
        array([[-1,  1]], dtype=int32)
    """

    def __init__(
        self,
        encoder: Callable[[Any], Any],
        vocabulary_size: int,
        *,
        max_nodes: int = 5000,
        **options: int,
    ) -> None:
        super().__init__(encoder, vocabulary_size, **options)
        self.max_nodes = min(check_integer("max_nodes", max_nodes), self.padded_sequence_length)
        self.cut_nodes = 0

    def _encode_record(self, record: Any) -> dict[str, Any]:
        """Returns `record` as an example for `NodeSequences`."""
        encoding = self._encoder(record)
        if hasattr(encoding, "encoded"):
            encoding = (encoding.encoded, encoding.node, encoding.encoded_node_length)
        if record.tuple.node_y is None or record.tuple.node_x_dimensionality < 2:
            raise ValueError(f"Graph {record.id} must have node_y, and a selector in node_x[:, 1].")
        arrays = map(np.array, encoding)
        example = dict(zip(("tokens", "nodes", "token_counts"), arrays, strict=True))
        example["tokens"] = read_counts("token", example["tokens"])
        return example | {"labels": record.tuple.node_y, "selectors": record.tuple.node_x[:, 1]}

    def _build_data(self, records: list[Any]) -> NodeLSTMData:
        examples = [self._encode_record(record) for record in records]
        graph_ids = [record.id for record in records]
        sequences = NodeSequences(examples, graph_ids, self.padded_sequence_length, self.max_nodes)
        self.cut_tokens += sequences.cut_tokens
        self.cut_nodes += sequences.cut_nodes
        plan = Plan._from_bin_size(np.arange(len(records)), 1)
        padded_plan = StepShape(rows=self._batch_size).complete_steps(plan)
        gatherer = sequences.make_gatherer((self._batch_size,), self._pad_token)
        batch = gatherer.gather_batch(AddressTable.from_columns(sequences.columns), padded_plan)
        targets = np.concatenate([example["labels"] for example in examples])
        return NodeLSTMData(batch, targets)
