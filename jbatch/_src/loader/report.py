"""How well a budget suits a dataset, as text, an HTML table or plots."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jbatch._src.sampling.budget import Budget
from jbatch._src.sampling.schedule import Schedule

_COLUMNS = ("axis", "min", "median", "mean", "99%", "max", "budget", "fill", "binds")
_MAX_LISTED_IDS = 10


class RowCounts(NamedTuple):
    """The rows of an epoch's `K` batches on `A` axes, of which the last counts the examples.

    Attributes:
        real: `int[A, K]`, the real rows.
        slots: `int[A, K]`, the rows including padding.
        batches: The number of batches of each shape.
    """

    real: np.ndarray
    slots: np.ndarray
    batches: tuple[int, ...]


def count_rows(
    schedule: Schedule, sizes: np.ndarray, budgets: Sequence[Mapping[str, int]]
) -> RowCounts:
    """Returns the rows of each device's batches.

    Args:
        schedule: The steps of the epoch.
        sizes: `int[A - 1, G]`, indexed by the plan's ids.
        budgets: For each shape, the length of one bin on every axis, in the order of `sizes`.
    """
    real_rows = []
    slots = []
    for positions, step_shape, budget in zip(
        schedule.position_plans, schedule.step_shapes, budgets, strict=True
    ):
        bins = positions.relabel(schedule.plan.ids)
        bin_rows = np.array([*map(bins.totals, sizes), bins.counts])
        real_rows.append(bin_rows.reshape(len(bin_rows), -1, step_shape.rows).sum(axis=-1))
        slots.append([length * step_shape.rows for length in budget.values()])
    batch_counts = tuple(rows.shape[1] for rows in real_rows)
    batch_slots = np.repeat(np.transpose(slots), batch_counts, axis=1)
    return RowCounts(np.hstack(real_rows), batch_slots, batch_counts)


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """Statistics of one epoch of a loader. It prints as text, and as a table in a notebook.

    Attributes:
        sizes: `int[G]`, the size of each example, by ragged axis.
        budgets: The padded lengths of each shape, by axis.
        batches: The number of batches of each shape, padding-only batches included.
        fill: For each axis, the fraction of all its slots that hold real rows.
        binds: For each axis, the fraction of batches in which it is the fullest axis.
        skipped: `int64[S]`, the ids of skipped examples.
        batch_fill: For each axis, `float[K]`, the fraction of each batch that is real.
        drawn: The number of examples in the batches.
        noun: The word for an example, such as `"graph"`.
        notes: Additional lines from the loader.
        fitted: For graphs, the result of `Budget.fit` for the same mean batch size, if it saves
            slots.
        saving: The fraction of all ragged slots that `fitted` would save with tight packing.
        pair_fill: With `max_nodes`, the fraction of all `[G, n, n]` slots that hold real pairs.

    Examples:
        >>> jbatch.SequenceLoader([[5, 6], [7]], 4, batch_size=2).report().fill["n_token"]
        0.375
    """

    sizes: Mapping[str, np.ndarray]
    budgets: tuple[Mapping[str, int], ...]
    batches: tuple[int, ...]
    fill: dict[str, float]
    binds: dict[str, float]
    skipped: np.ndarray
    batch_fill: dict[str, np.ndarray]
    drawn: int
    noun: str
    notes: tuple[str, ...] = ()
    fitted: Budget | None = None
    saving: float = 0.0
    pair_fill: float | None = None

    @classmethod
    def _from_counts(
        cls,
        counts: RowCounts,
        *,
        sizes: Mapping[str, np.ndarray],
        budgets: Sequence[Mapping[str, int]],
        skipped: np.ndarray,
        noun: str,
        axes: Sequence[str] | None = None,
        reserved: np.ndarray | int = 0,
        notes: Sequence[str] = (),
    ) -> Report:
        """Returns the report of any loader. Arguments that are not listed are the attributes.

        Args:
            counts: The real rows and the slots of every batch.
            axes: The names of the axes of `counts`. The default is the keys of a budget.
            reserved: `int[A, 1]`, the slots of a batch that always hold padding.
        """
        real, slots, batches = counts
        axes = list(axes or budgets[0])
        fullest_axes = (real / (slots - reserved).clip(1)).argmax(axis=0)[real[-1] > 0]
        binds = np.bincount(fullest_axes, minlength=len(axes)) / max(len(fullest_axes), 1)
        fill = real.sum(axis=1) / slots.sum(axis=1).clip(1)
        return cls(
            sizes=sizes,
            budgets=tuple(budgets),
            batches=batches,
            fill=dict(zip(axes, fill.tolist(), strict=True)),
            binds=dict(zip(axes, binds.tolist(), strict=True)),
            skipped=skipped,
            batch_fill=dict(zip(axes, real / slots.clip(1), strict=True)),
            drawn=int(real[-1].sum()),
            noun=noun,
            notes=tuple(notes),
        )

    def _format_heading(self) -> str:
        example_count = len(next(iter(self.sizes.values())))
        batch_count = sum(self.batches)
        heading = (
            f"{example_count:,} {self.noun}s in {batch_count:,} batches, "
            f"{self.drawn / max(batch_count, 1):.1f} {self.noun}s a batch"
        )
        if self.drawn != example_count - len(self.skipped):
            return f"{self.drawn:,} samples of {heading}"
        return heading

    def _get_lengths(self, axis: str) -> list[int]:
        return sorted({budget[axis] for budget in self.budgets})

    def _format_rows(self) -> list[list[str]]:
        rows = []
        for axis, fill in self.fill.items():
            statistics = [""] * 5
            sizes = self.sizes.get(axis, ())
            if len(sizes):
                statistics = [f"{size:,.0f}" for size in np.quantile(sizes, [0, 0.5, 0.99, 1])]
                statistics.insert(2, f"{np.mean(sizes):,.1f}")
            lengths = self._get_lengths(axis)
            budget = " to ".join(f"{length:,}" for length in sorted({lengths[0], lengths[-1]}))
            rows.append([axis, *statistics, budget, f"{fill:.1%}", f"{self.binds[axis]:.0%}"])
        return rows

    def _format_notes(self) -> list[str]:
        notes = []
        if sum(self.batches):
            binding_axis = max(self.binds, key=self.binds.__getitem__)
            notes.append(f"The limit that binds most often is {binding_axis}.")
        if len(self.budgets) > 1:
            for batch_count, budget in zip(self.batches, self.budgets, strict=True):
                lengths = ", ".join(f"{axis}={length:,}" for axis, length in budget.items())
                notes.append(f"{batch_count:,} of the batches take {lengths}.")
        skipped_note = f"Skipped {self.noun}s: {len(self.skipped):,}"
        if len(self.skipped):
            ellipsis = ", ..." if len(self.skipped) > _MAX_LISTED_IDS else ""
            ids = ", ".join(map(str, self.skipped[:_MAX_LISTED_IDS]))
            skipped_note += f" (ids {ids}{ellipsis})"
        return [*notes, f"{skipped_note}.", *self.notes]

    def __repr__(self) -> str:
        rows = [list(_COLUMNS), *self._format_rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in rows
        ]
        return "\n".join([self._format_heading(), "", *lines, "", *self._format_notes()])

    def _repr_html_(self) -> str:
        heading = _wrap_in_tags("strong", [self._format_heading()])
        header = f"<thead><tr>{_wrap_in_tags('th', _COLUMNS)}</tr></thead>"
        body = "".join(f"<tr>{_wrap_in_tags('td', row)}</tr>" for row in self._format_rows())
        notes = _wrap_in_tags("p", self._format_notes())
        return f"<div>{heading}<table>{header}<tbody>{body}</tbody></table>{notes}</div>"

    def plot(self) -> Any:
        """Returns a matplotlib figure of the example sizes and of the fill of the batches."""
        from jbatch._src.loader.report_plots import plot_report

        lengths = {axis: self._get_lengths(axis) for axis in self.sizes}
        return plot_report(self.sizes, self.batch_fill, lengths, self.noun, self._format_heading())


def _wrap_in_tags(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)
