"""The statistics of a dataset that an interatomic potential is initialized with."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.columns.columns import Columns
from jbatch._src.core.axes import GRAPHS
from jbatch._src.core.paths import matches_path, resolve_path
from jbatch._src.core.schema import Field, Schema
from jbatch._src.store.store import Store

# Atomic numbers from 0, ASE's dummy atom, to 118.
_ELEMENT_COUNT = 119
# The composition matrix of a chunk takes at most 8 MB, and its forces in float64 24 MB.
_CHUNK_GRAPHS = 2**13
_CHUNK_ATOMS = 2**20


@dataclass(frozen=True, eq=False)
class AtomStatistics:
    """The result of `compute_atom_statistics`, for `G` structures in `H` groups.

    Attributes:
        atomic_numbers: `int[K]`, the elements that occur in the store, in ascending order.
        reference_energies: `float64[H, 119]`, the energy per atom by group and atomic number.
            It is NaN for an element that the group has only in structures without an energy. It
            is 0 for an element that the group does not have, and with `energy_field=None`.
        residual_energies: `float64[G]`, each structure's energy minus the reference energies of
            its atoms. As with `store.field`, it is masked where a structure has no energy.
        mean_neighbor_count: The number of edges on the axis `n_edge`, per atom.
        force_rms: The root mean square of the force components, or `None` if there are none.
    """

    atomic_numbers: np.ndarray
    reference_energies: np.ndarray
    residual_energies: np.ndarray
    mean_neighbor_count: float
    force_rms: float | None


def compute_atom_statistics(
    store: Store,
    *,
    groups: ArrayLike | None = None,
    energy_field: str | None = "energy",
    force_field: str = "forces",
) -> AtomStatistics:
    """Returns per-element reference energies, and the scales of a dataset's edges and forces.

    The reference energies of a group are the float64 least-squares fit of its total energies to
    its element counts, as from `numpy.linalg.lstsq`. If the compositions do not determine them, as
    when every structure is water, they are the solution of minimum norm. Absent labels are omitted.

    The store is read in chunks, and no edge is read or computed. Only `residual_energies` takes
    memory in proportion to the number of structures.

    Args:
        store: A `GraphStore` with atomic numbers in `nodes["numbers"]`, as from `from_atoms`.
        groups: `int[G]`, the index of each structure's head or level of theory, such as
            `store.parts`. Each group gets its own reference energies. The default is one group.
        energy_field: The name of the total energies, or `None` for a store without any.
        force_field: The name of the forces. The default may be missing from the store.

    Raises:
        ValueError: If no structure has a value in `energy_field`.

    Examples:
        >>> from ase import Atoms
        >>> energies = {"H2": -2.0, "O2": -9.0, "H2O": -6.5}
        >>> frames = [Atoms(formula, info={"energy": energies[formula]}) for formula in energies]
        >>> store = jbatch.GraphStore.from_atoms(frames, cutoff=5.0)
        >>> statistics = jbatch.compute_atom_statistics(store)
        >>> statistics.atomic_numbers, statistics.reference_energies[0, [1, 8]]
        (array([1, 8]), array([-1. , -4.5]))
    """
    if not isinstance(store, Store):
        raise TypeError(f"store must be a GraphStore, not a {type(store).__name__}.")
    columns = store.columns
    if not len(columns):
        raise ValueError("store has no structures, so it has no statistics.")
    group_indices = _read_groups(groups, len(columns))
    numbers, energy, forces = _find_fields(columns.schema, energy_field, force_field)
    if energy is not None and not columns.get_presence(energy).any():
        raise ValueError(
            f"{energy.name} is missing from all {len(columns)} structures, so no reference energy "
            "can be fitted. Pass energy_field=None for the other statistics."
        )

    fits = [_LeastSquares() for _ in range(int(group_indices.max()) + 1)]
    element_counts = np.zeros(_ELEMENT_COUNT)
    # Whether each group has each element in a structure without an energy.
    has_unlabelled = np.zeros((len(fits), _ELEMENT_COUNT), bool)
    energies = np.zeros(len(columns))
    has_energy = np.zeros(len(columns), bool)
    force_square_sum = 0.0
    force_count = 0
    for graph_range, chunk in _iterate_chunks(columns):
        compositions = _count_elements(chunk, numbers, graph_range.start)
        element_counts += compositions.sum(axis=0)
        if energy is not None:
            has_energy[graph_range] = chunk.get_presence(energy)
            is_labelled = has_energy[graph_range]
            labels = _read_labels(chunk, energy, graph_range.start).ravel()
            energies[graph_range][is_labelled] = labels
            chunk_groups = group_indices[graph_range]
            unlabelled_rows, elements = compositions[~is_labelled].nonzero()
            has_unlabelled[chunk_groups[~is_labelled][unlabelled_rows], elements] = True
            for group in np.unique(chunk_groups[is_labelled]):
                is_member = is_labelled & (chunk_groups == group)
                fits[group].add_rows(compositions[is_member], energies[graph_range][is_member])
        if forces is not None:
            labels = _read_labels(chunk, forces, graph_range.start)
            force_square_sum += float(np.vdot(labels, labels))
            force_count += labels.size

    reference_energies = np.array([fit.compute_solution() for fit in fits])
    for graph_range, chunk in _iterate_chunks(columns):
        graph_indices = np.arange(len(chunk)).repeat(chunk.get_row_counts(numbers))
        atom_groups = group_indices[graph_range][graph_indices]
        atom_energies = reference_energies[atom_groups, chunk.get_stored_values(numbers)]
        energies[graph_range] -= np.bincount(graph_indices, atom_energies, len(chunk))
    energies[~has_energy] = 0
    is_fitted = np.array([fit.is_column_used for fit in fits])
    reference_energies[has_unlabelled & ~is_fitted] = np.nan
    edge_count = int(columns.sizes["n_edge"].sum(dtype=np.int64))
    return AtomStatistics(
        atomic_numbers=element_counts.nonzero()[0],
        reference_energies=reference_energies,
        residual_energies=energies if has_energy.all() else np.ma.array(energies, mask=~has_energy),
        mean_neighbor_count=edge_count / max(int(element_counts.sum()), 1),
        force_rms=math.sqrt(force_square_sum / force_count) if force_count else None,
    )


class _LeastSquares:
    """Solves a least-squares problem whose rows arrive in chunks, by incremental QR factorization.

    The normal equations would square the condition number, and so misjudge the rank when
    compositions are nearly proportional.
    """

    def __init__(self) -> None:
        # The triangular factor of all rows so far. Its last column belongs to the targets.
        self._factor = np.zeros((0, _ELEMENT_COUNT + 1))
        self._row_count = 0

    def add_rows(self, rows: np.ndarray, targets: np.ndarray) -> None:
        """Adds the equations `rows @ x = targets`, for `[M, 119]` rows and `[M]` targets."""
        matrix = np.concatenate([self._factor, np.column_stack([rows, targets])])
        is_used = matrix.any(axis=0)
        factor = np.linalg.qr(matrix[:, is_used], mode="r")
        self._factor = np.zeros((len(factor), _ELEMENT_COUNT + 1))
        self._factor[:, is_used] = factor
        self._row_count += len(rows)

    @property
    def is_column_used(self) -> np.ndarray:
        """`bool[119]`, whether any row so far is nonzero in each column."""
        return self._factor[:, :-1].any(axis=0)

    def compute_solution(self) -> np.ndarray:
        """Returns the `float64[119]` solution of minimum norm, which is 0 in unused columns."""
        coefficients = self._factor[:, :-1]
        is_used = self.is_column_used
        # The factor has the singular values of the dense matrix. This is numpy's threshold for it.
        rcond = np.finfo(np.float64).eps * max(self._row_count, _ELEMENT_COUNT)
        solution = np.zeros(_ELEMENT_COUNT)
        solution[is_used] = np.linalg.lstsq(coefficients[:, is_used], self._factor[:, -1], rcond)[0]
        return solution


def _read_groups(groups: ArrayLike | None, graph_count: int) -> np.ndarray:
    """Validates `groups=` and returns it as `int[G]`, without a copy."""
    if groups is None:
        return np.broadcast_to(0, graph_count)
    if np.ma.is_masked(groups):
        index = np.ma.getmaskarray(groups).argmax()
        raise ValueError(f"groups[{index}] is masked. Use groups.filled(k) to put it in group k.")
    indices = np.asarray(groups)
    if indices.shape != (graph_count,):
        raise ValueError(
            f"groups has shape {indices.shape}, but needs one index for each of the {graph_count} "
            "structures."
        )
    is_integer = indices.dtype.kind in "iu"
    if not is_integer or indices.min() < 0:
        actual = indices.min() if is_integer else f"{indices.dtype} values"
        raise ValueError(
            f"groups must hold non-negative integers, not {actual}. Number its values with "
            "np.unique(groups, return_inverse=True)[1]."
        )
    return indices


def _find_fields(
    schema: Schema, energy_name: str | None, force_name: str
) -> tuple[Field, Field | None, Field | None]:
    """Returns the fields of the atomic numbers, energies and forces, or `None` if absent."""
    numbers = schema.field_by_name.get("nodes.numbers")
    if numbers is None or numbers.shape or numbers.dtype.kind not in "iu":
        raise ValueError(
            "store must have an integer per atom in nodes.numbers. Build it with from_atoms, or "
            "add the field with store.with_fields({'nodes.numbers': atomic_numbers})."
        )
    global_fields = {field.path: field for field in schema.fields if field.axes == GRAPHS.name}
    node_fields = {field.path: field for field in schema.fields if field.axes == "n_node"}
    energy = None
    if energy_name is not None:
        energy = global_fields[resolve_path(energy_name, global_fields, "energy_field=")]
        if math.prod(energy.shape) != 1:
            raise ValueError(
                f"energy_field= must name one number per structure, but {energy.name} has rows of "
                f"shape {energy.shape}."
            )
    forces = None
    if force_name != "forces" or any(matches_path(force_name, path) for path in node_fields):
        forces = node_fields[resolve_path(force_name, node_fields, "force_field=")]
    return numbers, energy, forces


def _iterate_chunks(columns: Columns) -> Iterator[tuple[slice, Columns]]:
    """Yields consecutive ranges of graphs, bounded in graphs and in atoms, with their columns."""
    atom_counts = columns.sizes["n_node"]
    start = 0
    while start < len(columns):
        atom_totals = atom_counts[start : start + _CHUNK_GRAPHS].cumsum()
        stop = start + max(int(atom_totals.searchsorted(_CHUNK_ATOMS, "right")), 1)
        yield slice(start, stop), columns.take(slice(start, stop))
        start = stop


def _count_elements(chunk: Columns, field: Field, first_id: int) -> np.ndarray:
    """Returns `int[G, 119]`, each graph's number of atoms of each element.

    Args:
        chunk: The graphs.
        field: The field of the atomic numbers.
        first_id: The id of the first graph, for error messages.
    """
    numbers = chunk.get_stored_values(field).astype(np.int64)
    graph_indices = np.arange(len(chunk)).repeat(chunk.get_row_counts(field))
    is_invalid = (numbers < 0) | (numbers >= _ELEMENT_COUNT)
    if is_invalid.any():
        row = is_invalid.argmax()
        raise ValueError(
            f"Graph {first_id + graph_indices[row]} has {numbers[row]} in {field.name}, but atomic "
            f"numbers are from 0 to {_ELEMENT_COUNT - 1}."
        )
    flat_indices = graph_indices * _ELEMENT_COUNT + numbers
    counts = np.bincount(flat_indices, minlength=len(chunk) * _ELEMENT_COUNT)
    return counts.reshape(len(chunk), _ELEMENT_COUNT)


def _read_labels(chunk: Columns, field: Field, first_id: int) -> np.ndarray:
    """Returns the rows of `field` in the graphs that have it, as finite float64 values.

    Args:
        chunk: The graphs.
        field: The field of the label.
        first_id: The id of the first graph, for error messages.
    """
    graph_indices = chunk.get_presence(field).nonzero()[0]
    labelled = chunk.take(graph_indices)
    rows = labelled.get_stored_values(field).astype(np.float64, copy=False)
    is_finite = np.isfinite(rows)
    if not is_finite.all():
        position = tuple(np.argwhere(~is_finite)[0])
        index = graph_indices.repeat(labelled.get_row_counts(field))[position[0]]
        raise ValueError(
            f"Graph {first_id + index} has {rows[position]} in {field.name}. Select the other "
            "graphs with store[ids]."
        )
    return rows
