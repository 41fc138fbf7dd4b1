"""Collects a function's outputs over all examples, without padding and in dataset order."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.core.dtypes import Array, cast_losslessly, is_inexact, promote_dtypes
from jbatch._src.loader.epochs import Epoch, Pipeline
from jbatch._src.loader.hosts import fetch_to_host
from jbatch._src.loader.output_rows import broadcast_per, is_none, select_real_rows
from jbatch._src.loader.protocols import Layout, OutputMask
from jbatch._src.sampling.schedule import Schedule


def predict[B](
    pipeline: Pipeline[B], fn: Callable[[B], Any], per: Any, missing: ArrayLike | None
) -> Any:
    """Implements `Loader.predict`."""
    position = pipeline.get_initial_position(0)
    plan = pipeline.sampler.sampler.get_inference_plan()
    schedule = Schedule(plan, pipeline.step_shapes, position.start)
    bins = schedule.get_bins_in_step_order()
    indices_by_choice = {
        choice: pipeline.source.get_output_indices(bins, choice, None)
        for choice in jax.tree.leaves(per, is_none)
    }
    for indices, row_count in indices_by_choice.values():
        if len(indices) < row_count and missing is None:
            raise ValueError(
                f"{row_count - len(indices)} of the {row_count} rows were skipped, truncated or "
                "padding, and get no prediction. Give their value, as in missing=np.nan."
            )
    batches: Iterable[B] = Epoch(pipeline, position, schedule, 0)
    if not len(schedule):  # A padding-only batch still shows the structure of the outputs.
        batches = [pipeline.placement.place_single_step(pipeline.make_padding_block())]
    collector = _OutputCollector(per)
    collector.run(fn, batches, pipeline.layout)
    for choice, sizes in collector.sizes_by_choice.items():
        indices_by_choice[choice] = pipeline.source.get_output_indices(
            bins, choice, np.concatenate(sizes)
        )
    rows_by_leaf = zip(*collector.rows_by_batch, strict=True)
    return collector.structure.unflatten(
        [
            _scatter_rows(_concatenate_rows(rows), *indices_by_choice[choice], missing)
            for choice, rows in zip(collector.leaf_choices, rows_by_leaf, strict=True)
        ]
    )


class _OutputCollector:
    """Runs a function on batches, and keeps the real rows of its outputs.

    Attributes:
        structure: The tree structure of the outputs.
        leaf_choices: The choice of `per` for each leaf of the outputs.
        rows_by_batch: For each batch, the real rows of each leaf.
        sizes_by_choice: For each batch, the row counts of its examples, if the layout has them.
    """

    def __init__(self, per: Any) -> None:
        self._per = per
        self.structure: Any = None
        self.leaf_choices: list[Hashable] = []
        self.rows_by_batch: list[list[np.ndarray]] = []
        self.sizes_by_choice: dict[Hashable, list[np.ndarray]] = {}

    def run[B](self, fn: Callable[[B], Any], batches: Iterable[B], layout: Layout[Any, B]) -> None:
        choices = jax.tree.leaves(self._per, is_none)
        pending = None
        for batch in batches:
            # The masks are copied before fn, which may donate the batch whose arrays they are.
            masks = {choice: layout.get_output_mask(batch, choice) for choice in choices}
            masks = {choice: mask._replace(mask=mask.mask.copy()) for choice, mask in masks.items()}
            # The previous step ran while this batch was gathered. Its outputs are read now, since
            # fn may overwrite a buffer that it returned, or that is still being transferred.
            if pending:
                self._collect_rows(*pending)
            outputs = fn(batch)
            leaves, structure = jax.tree.flatten(outputs)
            if self.structure is None:
                self.structure = structure
                self.leaf_choices = broadcast_per(self._per, outputs)
            pending = leaves, masks
        if pending:
            self._collect_rows(*pending)

    def _collect_rows(self, leaves: list[Array], masks: dict[Hashable, OutputMask]) -> None:
        host_masks = {}
        for choice, output_mask in masks.items():
            host_masks[choice] = fetch_to_host(output_mask.mask)
            if output_mask.sizes is not None:
                sizes = fetch_to_host(output_mask.sizes)
                self.sizes_by_choice.setdefault(choice, []).append(sizes[sizes >= 0])
        self.rows_by_batch.append(
            [
                select_real_rows(fetch_to_host(leaf), host_masks[choice], choice)
                for leaf, choice in zip(leaves, self.leaf_choices, strict=True)
            ]
        )


def _concatenate_rows(rows_by_batch: Sequence[np.ndarray]) -> np.ndarray:
    """Returns one output's rows of all batches."""
    row_shapes = sorted({rows.shape[1:] for rows in rows_by_batch})
    if len(row_shapes) > 1:
        raise ValueError(
            f"An output has rows of the shapes {row_shapes} in different batches. Pad it to one "
            "width in fn, or use nn.from_dense and per='node'."
        )
    return np.concatenate(rows_by_batch)


def _scatter_rows(
    rows: np.ndarray, indices: np.ndarray, row_count: int, missing: ArrayLike | None
) -> np.ndarray:
    """Returns `row_count` rows, with `rows` at `indices` and `missing` elsewhere."""
    shape = (row_count, *rows.shape[1:])
    dtype = rows.dtype
    if len(indices) == row_count:
        result = np.empty(shape, dtype)
    else:
        # A fraction or NaN widens an integer output, and a negative value an unsigned one.
        if not is_inexact(dtype) and cast_losslessly(np.asarray(missing), dtype) is None:
            dtype = promote_dtypes([dtype, np.asarray(missing).dtype])
        result = np.full(shape, missing, dtype)
    result[indices] = rows
    return result
