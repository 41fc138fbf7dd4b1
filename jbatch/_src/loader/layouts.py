"""General layouts: one gatherer for each shape, and several layouts zipped into one batch."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jbatch._src.gather.address_table import GatherInput
from jbatch._src.gather.gatherer import BlockSpec, Gatherer
from jbatch._src.loader.protocols import Layout, OutputMask


@dataclass(frozen=True)
class GatherLayout[B]:
    """A `Layout` whose arrays the gather kernel fills.

    Attributes:
        gatherers: The gatherer of each shape.
        mask_function: The implementation of `get_output_mask`.
    """

    gatherers: Sequence[Gatherer[B]]
    mask_function: Callable[[B, Any], OutputMask]

    def get_step_bytes(self, shape: int) -> int:
        return self.gatherers[shape].step_bytes

    def make_blocks(self, rows: GatherInput, shape: int, block_spec: BlockSpec) -> Iterator[B]:
        return self.gatherers[shape].gather_blocks(rows, block_spec)

    def get_output_mask(self, batch: B, per: Hashable) -> OutputMask:
        return self.mask_function(batch, per)


@dataclass(frozen=True)
class ZippedLayout[B]:
    """The `Layout` for a `ZippedSource`.

    Attributes:
        layouts: The layout of each source.
        combine: Takes one block of each layout, and returns the combined block.
        mask_function: The implementation of `get_output_mask`.
    """

    layouts: Sequence[Layout[Any, Any]]
    combine: Callable[[tuple[Any, ...]], B]
    mask_function: Callable[[B, Any], OutputMask]

    def get_step_bytes(self, shape: int) -> int:
        return sum(layout.get_step_bytes(shape) for layout in self.layouts)

    def make_blocks(self, rows: tuple[Any, ...], shape: int, block_spec: BlockSpec) -> Iterator[B]:
        block_iterators = [
            layout.make_blocks(source_rows, shape, block_spec)
            for layout, source_rows in zip(self.layouts, rows, strict=True)
        ]
        return map(self.combine, zip(*block_iterators, strict=True))

    def get_output_mask(self, batch: B, per: Hashable) -> OutputMask:
        return self.mask_function(batch, per)
