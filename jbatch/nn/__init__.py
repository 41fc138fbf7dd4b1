"""Operations on padded batches whose values and gradients are independent of the padding."""

from typing import TYPE_CHECKING

from jbatch.nn.dense import from_dense, to_dense, to_dense_adjacency
from jbatch.nn.geometry import edge_lengths, edge_vectors
from jbatch.nn.reductions import masked_mean, masked_sum, pool, sum_messages, zero_padding

if TYPE_CHECKING:
    from jbatch.nn.normalization import BatchNorm

__all__ = [
    "BatchNorm",
    "edge_lengths",
    "edge_vectors",
    "from_dense",
    "masked_mean",
    "masked_sum",
    "pool",
    "sum_messages",
    "to_dense",
    "to_dense_adjacency",
    "zero_padding",
]


def __getattr__(name: str) -> "type[BatchNorm]":
    # The layer is imported on first use, so that the functions do not load Flax.
    if name != "BatchNorm":
        raise AttributeError(f"module 'jbatch.nn' has no attribute {name!r}")
    from jbatch.nn.normalization import BatchNorm

    return BatchNorm


def __dir__() -> list[str]:
    return __all__
