"""Plots docs/padded-batch.png from the first example of docs/concepts.md. Needs the plot extra."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
GRAPH_COLORS = ["#9ecae1", "#fdbe85", "#a1d99b"]
PADDING_COLOR = "#e6e6e6"

markdown = (DOCS_DIRECTORY / "concepts.md").read_text()
example_source = re.findall(r"```python\n(.*?)```", markdown, re.S)[0]
example_namespace: dict = {}
exec(example_source, example_namespace)
batch = example_namespace["batch"]
graph = batch.graph
fields_by_axis = {
    "n_node": {'graph.nodes["x"]': graph.nodes["x"], "node_mask": batch.node_mask},
    "n_edge": {
        "graph.senders": graph.senders,
        "graph.receivers": graph.receivers,
        "edge_mask": batch.edge_mask,
    },
    "n_graph": {
        'graph.globals["y"]': graph.globals["y"],
        "graph.n_node": graph.n_node,
        "ids": batch.ids,
        "graph_mask": batch.graph_mask,
    },
}

figure, subplot = plt.subplots(figsize=(7.5, 5))
y = 0.0
for axis, fields in fields_by_axis.items():
    graph_ids = batch.ids[batch.graph_of(axis)]
    subplot.text(
        -0.7, y + 0.1, f"{axis} = {len(graph_ids)}", ha="right", va="center", weight="bold"
    )
    for x in range(len(graph_ids)):
        subplot.text(x, y + 0.2, x, ha="center", va="center", color="dimgrey", size=8)
    for name, array in fields.items():
        y += 1
        subplot.text(-0.7, y, name, ha="right", va="center", family="monospace")
        values = np.asarray(array).tolist()
        for x, (value, graph_id) in enumerate(zip(values, graph_ids, strict=True)):
            color = GRAPH_COLORS[graph_id] if graph_id >= 0 else PADDING_COLOR
            subplot.add_patch(plt.Rectangle((x - 0.5, y - 0.5), 1, 1, fc=color, ec="white", lw=2))
            subplot.text(x, y, value, ha="center", va="center", size=9)
    y += 1.5

legend_colors = {f"graph {graph_id}": color for graph_id, color in enumerate(GRAPH_COLORS)}
legend_colors["padding"] = PADDING_COLOR
handles = [plt.Rectangle((0, 0), 1, 1, fc=color) for color in legend_colors.values()]
subplot.legend(handles, legend_colors, loc="lower right", frameon=False)
subplot.set(xlim=(-0.6, len(batch.node_mask) - 0.4), ylim=(y - 0.9, -0.4))
subplot.axis("off")
figure.savefig(DOCS_DIRECTORY / "padded-batch.png", dpi=130, bbox_inches="tight")
