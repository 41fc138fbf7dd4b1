"""Plots the README's chart for `graphs.py --chart`."""

from matplotlib.figure import Figure


def save_chart(path, speedups, fill_ratios):
    """Writes bar charts of `speedups` and `fill_ratios`, both keyed by label, to `path`."""
    labelled_speedups = {
        "jbatch, in order": speedups["in order"],
        "jbatch, defaults": speedups["defaults"],
        "jraph": 1,
        "PyG": speedups["PyG"],
    }
    figure = Figure(figsize=(10, 2.3), layout="constrained")
    panels = (
        (labelled_speedups, "Batching speedup over jraph", "{:.1f}x"),
        (fill_ratios, "Slots that hold real data", "{:.1%}"),
    )
    for axes, (values, title, label_format) in zip(figure.subplots(1, 2), panels, strict=True):
        colors = ["tab:blue" if name.startswith("jbatch") else "darkgray" for name in values]
        bars = axes.barh(list(values), list(values.values()), color=colors)
        axes.bar_label(bars, fmt=label_format, padding=4)
        axes.set(xticks=[], xlim=(0, 1.16 * max(values.values())))
        axes.set_title(title, loc="left")
        axes.invert_yaxis()
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=150)
