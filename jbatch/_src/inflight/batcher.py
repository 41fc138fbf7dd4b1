"""`InFlightBatcher`, which keeps one batch shape full while its structures move."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from typing import TYPE_CHECKING

import jax
import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.atoms.constraints import fill_move_mask
from jbatch._src.columns.columns import Columns
from jbatch._src.core.radius import CELL, POSITIONS, Cutoff, EdgeOrder, parse_radii
from jbatch._src.core.validation import check_integer
from jbatch._src.gather.address_table import AddressTable, GatherInput
from jbatch._src.graphs.batch import Batch
from jbatch._src.graphs.collate import check_fits_budget, compute_capacity
from jbatch._src.graphs.outputs import make_graph_gatherer
from jbatch._src.graphs.store import GraphStore
from jbatch._src.inflight.fields import (
    DONE,
    FAILED,
    FAILURE_REASON,
    STEP_COUNT,
    FieldUpdate,
    UpdateReader,
    add_state,
    get_masked_rows,
    make_mutable_columns,
    remove_padding,
    replace_fields,
)
from jbatch._src.inflight.scheduling import Scheduler, fit_budget
from jbatch._src.inflight.verlet import VerletLists, select_structures
from jbatch._src.loader.placement import Sharding, make_placement
from jbatch._src.sampling.budget import Budget, check_budget
from jbatch._src.sampling.sizes import MAX_NODES
from jbatch._src.sampling.standard_lengths import BudgetError

if TYPE_CHECKING:
    from jbatch._src.atoms.conversion import Source


class InFlightBatcher:
    """Yields batches of one shape for relaxation or dynamics, replacing finished structures.

    Call `update_fields` once for each batch. Iteration ends when every structure is done or has
    failed. `batch.ids` are indices into `frames`. A structure's slot can change between batches, so
    keep all of its state in fields. `globals["step_count"]` counts its updates.

    A batch has all edges within the cutoff, and others that the model's cutoff function must
    remove. A structure's edges are searched again only when its atoms or its cell have moved far
    enough to use up the skin. If they then overflow the batch, a structure waits for free rows.

    Args:
        frames: A `GraphStore` of atomic structures, or any input of `GraphStore.from_atoms`.
            Its numeric fields are copied into memory.
        budget: The padded lengths on one device, including the edges within the skin.
        cutoff: The model's cutoff, or one for each edge axis, as for `GraphStore.from_atoms`.
        skin: The distance that the search adds to `cutoff`. In a fixed cell, edges are reused until
            an atom has moved by half of it.
        batch_size: In place of a budget, the mean number of structures on one device. The budget
            also holds any one structure with twice its initial edges.
        state: The initial row of each additional field, by dotted path: `"nodes.name"` for a row
            per atom, and `"globals.name"` for a row per structure. It replaces a field of that
            name. Initial values that differ between structures are fields of `frames`.
        max_steps: The number of updates after which a structure that is not done fails.
        edge_order: `"senders"` or `"receivers"`, the endpoint by which edges are sorted. The
            default is a store's own order, and otherwise `"senders"`.
        sharding: Where to place batches, as for `GraphLoader`. A mesh must be on one host.

    Attributes:
        budget: The budget, given or fitted.

    Raises:
        BudgetError: If a structure's initial size exceeds `budget`.

    Examples:
        >>> from ase.build import bulk
        >>> frames = [bulk("Cu", a=3.4), bulk("Cu", a=3.6)]
        >>> batcher = jbatch.InFlightBatcher(frames, cutoff=3.0, skin=0.5, batch_size=2)
        >>> for batch in batcher:
        ...     cell = 1.01 * batch.graph.globals["cell"]
        ...     batcher.update_fields({"cell": cell}, done=np.linalg.det(cell) > 12)
        >>> batcher.get_results().field("step_count")
        array([7, 1], dtype=int32)
    """

    def __init__(
        self,
        frames: GraphStore | Source | Iterable[Source],
        budget: Budget | None = None,
        *,
        cutoff: Cutoff,
        skin: float = 0.5,
        batch_size: int | None = None,
        state: Mapping[str, ArrayLike] | None = None,
        max_steps: int | None = None,
        edge_order: EdgeOrder | None = None,
        sharding: Sharding = None,
    ) -> None:
        if (budget is None) == (batch_size is None):
            raise TypeError(
                f"Pass exactly one of budget and batch_size, got {budget} and {batch_size}."
            )
        if not 0 <= skin < math.inf:
            raise ValueError(f"skin must be non-negative and finite, got {skin}.")
        self._max_steps = math.inf if max_steps is None else check_integer("max_steps", max_steps)
        placement = make_placement(sharding, stack=None)
        if len(placement.local_shards) != placement.devices:
            raise ValueError(
                "sharding has devices of other hosts. Give each host its own part of frames, and a "
                "mesh of jax.local_devices()."
            )
        radii = parse_radii(cutoff, edge_order or "senders")
        self._cutoffs = {axis: radius.cutoff for axis, radius in radii.items()}
        search_cutoffs = {axis: radius.cutoff + skin for axis, radius in radii.items()}
        self._store = add_state(_read_frames(frames, search_cutoffs, edge_order), state or {})
        columns = self._store.columns
        columns.check_device_values()
        if budget is None:
            budget = fit_budget(columns, check_integer("batch_size", batch_size))
        self.budget = check_budget(budget)
        _check_initial_sizes(columns, self.budget)
        self._capacity = compute_capacity(columns.schema, self.budget)
        self._columns = make_mutable_columns(columns, self._capacity * placement.devices)
        self._table = AddressTable.from_columns(self._columns)
        self._verlet_lists = VerletLists(self._columns, columns.schema.radii, float(skin))
        self._scheduler = Scheduler(self._columns.counts, self._capacity, placement.devices)
        self._update_reader = UpdateReader(columns)
        self._gatherer = make_graph_gatherer(
            self._columns.schema,
            self.budget,
            placement.leading_shape,
            align_bins=placement.prefers_aligned_shards,
        )
        self._delivery = placement.make_delivery(self._gatherer.step_bytes, 1)
        # The numpy batch that has been yielded and not yet updated.
        self._pending_batch: Batch | None = None
        self._updated_names = {STEP_COUNT}
        self._is_done = np.zeros(len(columns), bool)
        self._failure_reasons = np.full(len(columns), "", object)

    def __iter__(self) -> Iterator[Batch]:
        """Yields batches until no structure remains. After a `break`, it continues from there."""
        block_spec, unstack = self._delivery
        while len(self._scheduler):
            plan = self._scheduler.plan_batch()
            self._verlet_lists.load_edges(plan.ids)
            (block,) = self._gatherer.gather_blocks(GatherInput(self._table, plan), block_spec)
            self._pending_batch = jax.tree.map(itemgetter(0), block)
            yield next(iter(unstack(block)))
            if self._pending_batch is not None:
                raise RuntimeError(
                    "The previous batch was not updated, so it would repeat forever. Call "
                    "update_fields once for each batch."
                )

    def update_fields(
        self, fields: Mapping[str, ArrayLike], *, done: ArrayLike | None = None
    ) -> None:
        """Stores the result of one step for the structures of the current batch.

        A structure fails, and keeps the values that it had in the batch, if a field has NaN, if
        its geometry is infinite or degenerate, or if its edges alone exceed the budget.

        Args:
            fields: New values by field name, each with the padded shape that the field has in the
                batch. Padding rows are ignored. Edges, index fields and `pbc` are read-only.
            done: `bool[G]`, whether each graph slot's structure is finished, with these values.
                By default none is.
        """
        batch = self._pending_batch
        if batch is None:
            raise RuntimeError("There is no batch to update. Call update_fields once per batch.")
        graph_mask = batch.graph_mask
        ids = batch.ids[graph_mask]
        updates = self._update_reader.read_updates(fields, batch, ids)
        is_done = np.zeros(len(ids), bool)
        if done is not None:
            is_done = remove_padding("done", done, graph_mask, ())
        if is_done.dtype != bool:
            raise TypeError(f"done must have dtype bool, got {is_done.dtype}.")
        self._pending_batch = None

        for name, update in updates.items():
            self._failure_reasons[ids[update.find_invalid()]] = f"{name} became NaN or infinite."
        if POSITIONS in updates or CELL in updates:
            self._update_geometry(updates, ids, is_done)
        is_valid = self._failure_reasons[ids] == ""
        for update in updates.values():
            update.write_rows(self._columns, ids, is_valid)
        self._updated_names.update(updates)
        self._is_done[ids] = is_done & is_valid

        step_counts = self._columns.data[STEP_COUNT]
        step_counts[ids] += is_valid
        is_expired = is_valid & ~is_done & (step_counts[ids] >= self._max_steps)
        self._failure_reasons[ids[is_expired]] = f"It reached max_steps={self._max_steps}."
        is_finished = is_done | ~is_valid | is_expired
        if is_finished.any():
            self._scheduler.remove_structures(ids[is_finished])

    def _update_geometry(
        self, updates: Mapping[str, FieldUpdate], ids: np.ndarray, is_done: np.ndarray
    ) -> None:
        """Counts the edges of the structures that moved past the skin, and records failures."""
        structures = self._columns.take(ids).get_structures()._replace(ids=ids)
        if POSITIONS in updates:
            structures = structures._replace(positions=updates[POSITIONS].rows)
        if CELL in updates:
            structures = structures._replace(cell=updates[CELL].rows)
        indices = (self._failure_reasons[ids] == "").nonzero()[0]
        indices = indices[self._verlet_lists.find_stale(select_structures(structures, indices))]
        if not len(indices):
            return
        reasons = self._verlet_lists.reset_references(select_structures(structures, indices))
        continuing_ids = ids[indices[~is_done[indices]]]
        counts = self._columns.counts[continuing_ids]
        for index, axis_index in np.argwhere(counts > self._capacity):
            axis = self._columns.schema.axes[axis_index].name
            edge_count = counts[index, axis_index]
            self._failure_reasons[continuing_ids[index]] = (
                f"It has {edge_count} edges within cutoff + skin, but the budget has "
                f"{axis}={self.budget[axis]}. Use a budget with {axis} >= {edge_count}."
            )
        self._failure_reasons[list(reasons)] = list(reasons.values())

    def get_results(self) -> GraphStore:
        """Returns all structures in input order, with their current fields and edges at `cutoff`.

        Fields that were never updated, such as labels, keep their input values. The globals also
        have `step_count`; `done`; `failed`; and the string `failure_reason`, which is empty unless
        `failed`. Before iteration ends, unfinished structures are neither done nor failed.
        """
        fields = {name: get_masked_rows(self._columns, name) for name in self._updated_names}
        status = {
            DONE: self._is_done,
            FAILED: self._failure_reasons != "",
            FAILURE_REASON: self._failure_reasons.tolist(),
        }
        return replace_fields(self._store.with_fields(fields), status).with_cutoff(self._cutoffs)

    def __repr__(self) -> str:
        progress = f"{len(self._scheduler)} of {len(self._store)} structures unfinished"
        return f"InFlightBatcher({progress}, {self.budget})"


def _read_frames(
    frames: GraphStore | Source | Iterable[Source], cutoff: Cutoff, edge_order: EdgeOrder | None
) -> GraphStore:
    """Returns a store of at least one structure, which computes its edges within `cutoff`."""
    if isinstance(frames, GraphStore):
        store = fill_move_mask(frames).with_cutoff(cutoff, edge_order=edge_order)
    else:
        store = GraphStore.from_atoms(
            frames, cutoff=cutoff, edge_order=edge_order or "senders", store_edges=False
        )
    if not len(store):
        raise ValueError("frames has no structures. Pass at least one.")
    return store


def _check_initial_sizes(columns: Columns, budget: Budget) -> None:
    """Raises `BudgetError`, with a sufficient budget, unless each structure fits `budget` alone."""
    is_oversized = (columns.counts > compute_capacity(columns.schema, budget)).any(axis=1)
    is_oversized |= columns.sizes["n_node"] > budget.get(MAX_NODES, math.inf)
    if not is_oversized.any():
        return
    index = int(is_oversized.argmax())
    table, *largest_tables = (
        AddressTable.from_columns(columns.take(slice(start, start + 1)))
        for start in (index, *columns.counts.argmax(axis=0))
    )
    try:
        check_fits_budget(table, budget, largest_tables)
    except BudgetError as error:
        sizes = {axis: int(counts[index]) for axis, counts in columns.sizes.items()}
        raise BudgetError(
            f"Structure {index} has the sizes {sizes} within cutoff + skin, which exceed {budget}. "
            f"{error.budget} is sufficient.",
            error.budget,
        ) from None
