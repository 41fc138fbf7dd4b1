"""Counts the tokens of an epoch, for a loader's report and for the denominator of a loss."""

from typing import Any

import numpy as np

from jbatch._src.gather.gatherer import BlockSpec
from jbatch._src.loader.epochs import Pipeline
from jbatch._src.loader.example_source import ExampleSource
from jbatch._src.loader.protocols import ReadRequest, RowSource
from jbatch._src.packing.plan import Plan
from jbatch._src.sequences.batches import mark_supervised_tokens
from jbatch._src.sequences.concatenation import ConcatenatedSource
from jbatch._src.sequences.layout import get_side_index
from jbatch._src.sequences.sources import PieceDataset

SUPERVISED_UNITS = ("target", "label")
_BLOCK_BYTES = 2**21


def measure_pieces(
    source: RowSource[Any], dataset: PieceDataset, plan: Plan
) -> tuple[Plan, np.ndarray]:
    """Returns `plan` as bins of piece indices, and `int[D, P]`, the real tokens of each piece."""
    if isinstance(source, ExampleSource):
        return plan, source.measure_sizes(plan, dataset.columns.counts)[:, :-1].T
    if isinstance(source, ConcatenatedSource):
        dataset, plan = source.codec.decode_plan(plan)
    sizes = dataset.pieces.lengths.copy()
    for field, masked_counts in dataset.masked_counts.items():
        sizes[dataset.columns.schema.axis_index_by_name[field.axis]] -= masked_counts
    return plan, sizes


def count_sequences(source: RowSource[Any], dataset: PieceDataset, plan: Plan) -> int:
    """Returns the number of sequences in `plan`, in which each counts by its first piece."""
    if isinstance(source, ConcatenatedSource):
        pieces = source.codec.decode_plan(plan)[0].pieces
        return int((pieces.starts[0] == dataset.pieces.starts[0, pieces.example_ids]).sum())
    is_first = np.diff(dataset.pieces.example_ids, prepend=-1) != 0
    return int(is_first[plan.ids].sum())


def count_supervised_tokens(
    pipeline: Pipeline[Any], sides: tuple[str, ...], per: str, epoch: int
) -> int:
    """Returns the number of tokens in an epoch that enter a loss, on all hosts together.

    The batches are gathered on the host, so this transfers nothing to the devices.

    Args:
        pipeline: The parts of a `SequenceLoader`.
        sides: The sorted names of the sides. Empty for plain sequences.
        per: `"target"` or `"label"`, followed by `".<side>"` if there are sides.
        epoch: The epoch number.
    """
    unit = per.partition(".")[0]
    side_index = get_side_index(per, sides, unit)
    schedule = pipeline.get_remaining_batches(pipeline.get_initial_position(epoch)).schedule
    count = 0
    for shape, positions in enumerate(schedule.position_plans):
        step_shape = schedule.step_shapes[shape]
        local_count = len(pipeline.placement.local_shards)
        bins_per_step = step_shape.bin_count // step_shape.devices * local_count
        # The bins of all hosts need not fill whole steps of this host, so empty bins are added.
        offsets = np.pad(positions.offsets, (0, -len(positions) % bins_per_step), "edge")
        bins = Plan(schedule.plan.ids[positions.ids], offsets)
        block_spec = BlockSpec(_BLOCK_BYTES // pipeline.layout.get_step_bytes(shape) + 1)
        request = ReadRequest(epoch, shape, bins, positions.ids, bins_per_step)
        for rows in pipeline.source.read(request):
            for block in pipeline.layout.make_blocks(rows, shape, block_spec):
                batch = block[sides[side_index]] if sides else block
                mask = batch.loss_mask if unit == "target" else mark_supervised_tokens(batch)
                count += int(np.count_nonzero(mask))
    return count
