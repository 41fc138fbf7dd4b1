"""The plots of a report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jbatch._src.core.extras import require_extra

with require_extra("plot", "Plotting"):
    from matplotlib import pyplot, ticker


def plot_report(
    sizes: Mapping[str, np.ndarray],
    batch_fill: Mapping[str, np.ndarray],
    budgets: Mapping[str, Sequence[int]],
    example_name: str,
    title: str,
) -> Any:
    """Returns a figure with a row for each ragged axis: its sizes, and its batches' fill."""
    height = 0.5 + 2.3 * len(sizes)
    figure, panels = pyplot.subplots(
        len(sizes), 2, figsize=(10, height), squeeze=False, layout="constrained"
    )
    for (axis, values), (size_plot, fill_plot) in zip(sizes.items(), panels, strict=True):
        # With fractional edges, narrow bins would show gaps that are not in the data.
        edges = np.unique(np.geomspace(1, values.max(initial=0) + 2, 40).round()) - 1
        size_plot.hist(values, edges, log=bool(len(values)), color="tab:blue")
        lengths = budgets[axis]
        label = "budget " + ", ".join(f"{length:,}" for length in lengths)
        lines = [size_plot.axvline(length, color="tab:red", linestyle="--") for length in lengths]
        lines[0].set_label(label)
        size_plot.set_xscale("symlog", linthresh=1, linscale=0.3)
        size_plot.set_xlim(0.8 * values.min(initial=lengths[0]), 1.5 * max(edges[-1], lengths[-1]))
        size_plot.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
        size_plot.set_xlabel(f"{axis} of a {example_name}", parse_math=False)
        size_plot.set_ylabel(f"{example_name}s")
        size_plot.legend(loc="upper right")

        fill = np.sort(batch_fill[axis])[::-1]
        fractions = np.linspace(0, 1, len(fill) + 1)
        fill_plot.stairs(fill, fractions, fill=True, color="tab:blue", label="real")
        fill_plot.stairs(
            fill * 0 + 1, fractions, baseline=fill, fill=True, color="tab:orange", label="padding"
        )
        fill_plot.set(xlim=(0, 1), ylim=(0, 1), xlabel="batches, fullest first")
        fill_plot.set_ylabel(f"{axis.partition('.')[0]} slots", parse_math=False)
        for plot_axis in (fill_plot.xaxis, fill_plot.yaxis):
            plot_axis.set_major_formatter(ticker.PercentFormatter(1))
        fill_plot.legend(loc="lower left")
    figure.suptitle(title)
    # Otherwise a notebook would show it twice, and a loop would accumulate open figures.
    pyplot.close(figure)
    return figure
