"""`GraphStream`: the parts that batch a stream of graphs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Unpack

import numpy as np

from jbatch._src.columns.columns import get_sizes_by_axis
from jbatch._src.core.schema import Schema
from jbatch._src.core.validation import Packing, check_choice, check_packing
from jbatch._src.formats.graphs import GraphReader, to_graph_collection
from jbatch._src.gather.address_table import AddressTable
from jbatch._src.gather.outputs import Fill
from jbatch._src.graphs.batch import Batch
from jbatch._src.graphs.layout import make_graph_layout
from jbatch._src.ingest.options import ReadKeywords, ReadOptions
from jbatch._src.loader.layouts import GatherLayout
from jbatch._src.loader.placement import Sharding, make_placement
from jbatch._src.loader.protocols import Json, Placement
from jbatch._src.loader.stream import Stream
from jbatch._src.loader.stream_source import check_not_table
from jbatch._src.loader.stream_windows import WindowPlan, WindowRequest
from jbatch._src.sampling.budget import Budget, check_budget
from jbatch._src.sampling.sizes import MAX_NODES, SizeTable
from jbatch._src.sampling.windows import plan_window


class GraphStream(Stream[Batch]):
    """Yields fixed-shape batches from an iterable of graphs, which may be endless.

    Graphs are packed tightly within a window, which changes their order within it. The first
    window fixes the fields and dtypes. `batch.ids` are positions in the stream, modulo 2**31.
    A stream has no length. It resumes with `get_state` and `set_state`.

    Args:
        graphs: Anything that `GraphStore.from_graphs` takes, with one graph in each item.
        budget: The padded lengths on one device.
        lookahead: The most graphs held at once, unless one step needs more.
        packing: `"tight"`, or `"in_order"` to keep the stream's order.
        seed: A non-negative integer that selects among tight packings.
        oversize: What to do with a graph that does not fit: `"error"` or `"skip"`.
        template: A graph that has every field and type. It is read with the first window, as graph
            -1, but is not batched. It declares the `optional` fields that first appear later.
        fill: A padding value, scalar or row, by dotted path. Other fields are padded with zeros.
        sharding: The devices to place batches on, as for `GraphLoader`.
        per_host: Whether each host passes its own shard, in which `batch.ids` then count. All
            hosts take the same number of steps, and one that has run out yields padding. By
            default each host must read the same stream, and a difference raises.
        stack: A number of steps to put on a leading axis, for `lax.scan`.
        prefetch: If not 0, a thread reads the next window.
        **options: The options of `GraphStore.from_graphs`.

    Attributes:
        budget: The padded lengths on one device.
        skipped: The positions of the graphs skipped so far in the latest iteration.

    Examples:
        >>> graphs = ({"num_nodes": n} for n in [6, 6, 4, 4])
        >>> stream = jbatch.GraphStream(graphs, jbatch.Budget(n_node=11, n_edge=1, n_graph=4))
        >>> [int(batch.node_mask.sum()) for batch in stream]
        [10, 10]
    """

    def __init__(
        self,
        graphs: Iterable[Any],
        budget: Budget,
        *,
        lookahead: int = 1024,
        packing: Packing = "tight",
        seed: int = 0,
        oversize: Literal["error", "skip"] = "error",
        template: Any = None,
        fill: Fill | None = None,
        sharding: Sharding = None,
        per_host: bool = False,
        stack: int | None = None,
        prefetch: int = 0,
        **options: Unpack[ReadKeywords],
    ) -> None:
        check_not_table(graphs, "GraphLoader", "GraphStore")
        self.budget = check_budget(budget)
        placement = make_placement(sharding, stack)
        parts = _GraphStreamParts(
            ReadOptions.from_extra_keywords(GraphStream.__init__, options),
            self.budget,
            check_packing(packing, True),
            check_choice("oversize", oversize, "error", "skip"),
            fill,
            placement,
        )
        super().__init__(
            to_graph_collection(graphs),
            parts,
            placement,
            lookahead=lookahead,
            seed=seed,
            template=template,
            sharding=sharding,
            per_host=per_host,
            prefetch=prefetch,
        )


@dataclass(frozen=True)
class _GraphStreamParts:
    """The `StreamParts` that pack graphs under a budget. `GraphStream` describes the attributes."""

    options: ReadOptions
    budget: Budget
    packing: Packing
    oversize: str
    fill: Fill | None
    placement: Placement
    bins_per_batch: tuple[int, ...] = (1,)

    def make_reader(self) -> GraphReader:
        return GraphReader(self.options)

    def describe(self) -> Json:
        return {"budget": dict(self.budget), "packing": self.packing, "oversize": self.oversize}

    def detect_padding(self, table: AddressTable) -> None:
        pass

    def make_layout(self, schema: Schema, paddings: Sequence[None]) -> GatherLayout[Batch]:
        return make_graph_layout(schema, [self.budget], self.placement, self.fill)

    def plan_window(self, request: WindowRequest) -> WindowPlan:
        budget = self.budget
        table = request.table
        sizes = SizeTable.from_mapping(get_sizes_by_axis(table.schema, table.counts))
        capacity = sizes.get_capacity(budget)
        is_oversized = sizes.find_oversized(budget)
        if is_oversized.any() and self.oversize == "error":
            row = int(is_oversized.argmax())
            position = request.positions[row]
            max_nodes = budget.get(MAX_NODES)
            raise ValueError(
                sizes.format_oversize_error(row, capacity, position, "'skip'", max_nodes)
            )
        is_pending = ~is_oversized
        plan = plan_window(
            sizes.values[:, is_pending],
            capacity,
            budget.n_graph - 1,
            request.step_shapes[0],
            self.packing,
            request.is_last,
            request.rng,
        ).relabel(is_pending.nonzero()[0])
        is_pending[plan.ids] = False
        rows = np.arange(len(is_pending))
        return WindowPlan(table, rows, plan, rows[is_pending], rows[is_oversized])
