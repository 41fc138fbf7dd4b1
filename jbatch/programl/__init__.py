"""ProGraML's graph tuples, batcher, batch protocol and batch builders, in static shapes."""

from jbatch.programl.batcher import GraphBatcher
from jbatch.programl.builders import (
    FixedCountBuilder,
    GGNNBuilder,
    GraphLSTMBuilder,
    NodeLSTMBuilder,
    ZeroRBuilder,
)
from jbatch.programl.graph_tuple import GraphRecord, GraphTuple
from jbatch.programl.protocol import BatchIterator, Data, EmptyBatch, EndOfBatches, EpochType

__all__ = [
    "BatchIterator",
    "Data",
    "EmptyBatch",
    "EndOfBatches",
    "EpochType",
    "FixedCountBuilder",
    "GGNNBuilder",
    "GraphBatcher",
    "GraphLSTMBuilder",
    "GraphRecord",
    "GraphTuple",
    "NodeLSTMBuilder",
    "ZeroRBuilder",
]
