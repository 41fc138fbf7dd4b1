"""The layout part for batches of graphs."""

from collections.abc import Sequence
from functools import partial

from jbatch._src.core.schema import Schema
from jbatch._src.gather.outputs import Fill
from jbatch._src.graphs.batch import Batch
from jbatch._src.graphs.outputs import make_graph_gatherer
from jbatch._src.graphs.unpadding import get_mask_and_counts
from jbatch._src.loader.layouts import GatherLayout
from jbatch._src.loader.protocols import OutputMask, Placement
from jbatch._src.sampling.budget import Budget


def make_graph_layout(
    schema: Schema,
    budgets: Sequence[Budget],
    placement: Placement,
    fill: Fill | None,
    sizes_may_change: bool = False,
) -> GatherLayout[Batch]:
    """Returns the layout that pads graphs to a `Batch`.

    Args:
        schema: The schema of the graphs.
        budgets: The padded lengths of each shape.
        placement: Determines the leading axes and the alignment.
        fill: Padding values by dotted path.
        sizes_may_change: Whether graphs may differ from their recorded sizes.
    """
    gatherers = [
        make_graph_gatherer(
            schema, budget, placement.leading_shape, fill, placement.prefers_aligned_shards
        )
        for budget in budgets
    ]
    return GatherLayout(gatherers, partial(_get_output_mask, sizes_may_change))


def _get_output_mask(sizes_may_change: bool, batch: Batch, per: object) -> OutputMask:
    mask, counts = get_mask_and_counts(batch, per)
    if not sizes_may_change or counts is None:
        return OutputMask(mask)
    return OutputMask(mask, (counts + 1) * batch.graph_mask - 1)
