"""Copies ASE's `Atoms` to graphs without edges."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from jraph import GraphsTuple

from jbatch._src.core.axes import GRAPHS
from jbatch._src.core.extras import require_extra
from jbatch._src.core.radius import check_cutoff
from jbatch._src.ingest.metadata import to_global_value
from jbatch._src.ingest.options import ReadOptions
from jbatch._src.ingest.values import is_text, to_numpy
from jbatch._src.radius.validation import check_geometry

if TYPE_CHECKING:
    from ase import Atoms
    from ase.cell import Cell

# The index of the first frame in a chunk, and the chunk's frames as graphs without edges.
FrameChunk = tuple[int, list[GraphsTuple]]
_IDENTITY_CELL = np.eye(3)
_NON_NUMERIC_TYPES = (bool, np.bool_, type(None))
_TENSOR_SUFFIXES = ("stress", "stresses", "virial", "virials")
# By the shape of a flat tensor (Voigt or row-major), the indices that expand it to 3 x 3.
_TENSOR_INDICES = {
    (6,): np.array([[0, 5, 4], [5, 1, 3], [4, 3, 2]]),
    (9,): np.arange(9).reshape(3, 3),
}


def attach_results(atoms: Atoms, results: dict[str, Any]) -> Atoms:
    """Returns `atoms` with `results` as those of its calculator, for `FrameReader` to read.

    Unlike ASE's `SinglePointCalculator`, this accepts any key and does not copy the structure.
    """
    atoms.calc = SimpleNamespace(results=results)
    return atoms


class FrameReader:
    """Copies ASE frames to graphs without edges, and validates their geometry.

    Args:
        cutoff: The neighbour radius for which each frame is validated.
        options: The user's `axes=` and `exclude_keys=`.

    Attributes:
        options: The given options, with each name in `axes` reduced to its key in the frames.
    """

    def __init__(self, cutoff: float, options: ReadOptions | None = None) -> None:
        self.cutoff = check_cutoff(cutoff)
        options = ReadOptions() if options is None else options
        axes = {
            name.removeprefix("nodes.").removeprefix("globals."): axis
            for name, axis in options.axes.items()
        }
        self.options = replace(options, axes=axes)
        with require_extra("atoms", "Reading atoms"):
            from ase import Atoms
            from ase.outputs import all_outputs

        self._atoms_class = Atoms
        self._output_specs = all_outputs

    def read_frame(
        self, atoms: object, frame_name: str, include_results: bool = True
    ) -> GraphsTuple:
        """Returns a copy of `atoms` as a graph without edges.

        Args:
            atoms: The frame. Any type but `ase.Atoms` raises `TypeError`.
            frame_name: The frame's name in error messages.
            include_results: Whether to copy the results of `atoms.calc`.
        """
        if not isinstance(atoms, self._atoms_class):
            raise TypeError(f"Expected an ase.Atoms, but {frame_name} is a {type(atoms).__name__}.")
        nodes = {key: rows.copy() for key, rows in atoms.arrays.items()}
        globals_tree: dict[str, Any] = {}
        try:
            cell = _complete_cell(atoms.cell, atoms.pbc)
            pbc = atoms.pbc.copy()
            check_geometry(nodes["positions"], cell, pbc, self.cutoff)
            results = _get_calculator_results(atoms) if include_results else {}
            for labels, is_result in ((atoms.info, False), (results, True)):
                for key, value in labels.items():
                    self._add_label(nodes, globals_tree, str(key), value, is_result)
        except ValueError as error:
            raise ValueError(f"Cannot read {frame_name}: {error}.") from None
        move_mask = _make_move_mask(atoms) if atoms.constraints else None
        if move_mask is not None:
            nodes.setdefault("move_mask", move_mask)
        nodes["numbers"] = nodes["numbers"].astype(np.int32)
        for key, value in (("cell", cell), ("pbc", pbc)):
            if key in globals_tree:
                globals_tree[f"info_{key}"] = globals_tree[key]
            globals_tree[key] = value[None]
        for part in (nodes, globals_tree):
            for key in _select_tensor_keys(*part):
                row_shape = np.shape(part[key])[1:]
                if row_shape in _TENSOR_INDICES and not self.options.get_pair_axes((key,)):
                    part[key] = part[key].take(_TENSOR_INDICES[row_shape], axis=1)
        n_node = np.array([len(atoms)], np.int32)
        return GraphsTuple(nodes, None, None, None, globals_tree, n_node, None)

    def _add_label(
        self,
        nodes: dict[str, Any],
        globals_tree: dict[str, Any],
        key: str,
        value: Any,
        is_result: bool,
    ) -> None:
        """Copies a label to `nodes` or to `globals_tree`, whichever its axis belongs to.

        Args:
            nodes: The node features of the frame.
            globals_tree: The global features of the frame.
            key: The label's name.
            value: The label's value.
            is_result: Whether the label is a calculator's result, and not an entry of `info`.
        """
        axis = self.options.axes.get(key)
        output_spec = self._output_specs.get(key) if is_result else None
        has_node_prefix = is_result and key.startswith("node_")
        is_global = axis == GRAPHS.name or (axis is None and not has_node_prefix)
        if is_global and output_spec is None:
            globals_tree[key] = _convert_info(value)
            return
        if _is_non_numeric(value):
            if axis is None or is_text(value):
                globals_tree[key] = _convert_info(None if value is None else str(value))
            return
        if self.options.excluded and self.options.is_excluded((key,)):
            globals_tree[key] = None  # The value may be invalid. Only its name is needed.
            return
        try:
            rows = np.array(to_numpy(value), None if output_spec is None else output_spec.dtype)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{key} is not numeric ({error}). Add it to exclude_keys=") from None
        atom_count = len(nodes["numbers"])
        if axis is None:
            axis = "n_node" if _is_per_atom(rows, output_spec, atom_count) else GRAPHS.name
        if axis == GRAPHS.name:
            # Some calculators return a scalar as an array of shape (1,).
            is_scalar = output_spec is not None and not output_spec.shapespec and rows.size == 1
            globals_tree[key] = rows.reshape(1) if is_scalar else rows[None]
        elif isinstance(axis, tuple):
            nodes[key] = _split_pair_blocks(rows, atom_count)
        elif axis == "n_node":
            # Extended XYZ has one spelling for a scalar and for a vector of length 1.
            nodes[key] = np.atleast_1d(rows)
        else:
            globals_tree[key] = np.atleast_1d(rows)


def _is_per_atom(rows: np.ndarray, output_spec: Any, atom_count: int) -> bool:
    """Returns whether a calculator's result has a row per atom.

    Args:
        rows: The result's value.
        output_spec: ASE's definition of the result, or `None` for one named `node_...`.
        atom_count: The number of atoms in the frame.
    """
    if output_spec is None:
        return rows.ndim > 0
    shape = output_spec.shapespec
    if shape[:1] == ("natoms",):
        return True
    # `ase.io` reports a per-atom column named `dipole` or `stress` as the structure's result.
    if shape == (6,):
        return rows.shape in ((atom_count, 6), (atom_count, 9))
    return rows.shape == (atom_count, *shape) and rows.size > 1


def _is_empty_array(value: object) -> bool:
    """Returns whether `value` is an array of shape `(0,)`, which is how ASE parses `""`."""
    return type(value) is np.ndarray and value.shape == (0,)


def _convert_info(value: Any) -> Any:
    """Converts a value of `Atoms.info` to an array with one row, or to text."""
    return "" if _is_empty_array(value) else to_global_value(value)


def _is_non_numeric(value: object) -> bool:
    """Returns whether the result `value` is text, or ASE's parse of `None`, `F` or `""`."""
    return type(value) in _NON_NUMERIC_TYPES or _is_empty_array(value) or is_text(value)


@lru_cache(maxsize=256)
def _select_tensor_keys(*keys: str) -> list[str]:
    return [key for key in keys if key.lower().endswith(_TENSOR_SUFFIXES)]


def _split_pair_blocks(matrix: np.ndarray, atom_count: int) -> np.ndarray:
    """Returns a `[3 * N, 3 * N]` matrix as `[N, N, 3, 3]`, and any other array unchanged."""
    if matrix.shape != (3 * atom_count, 3 * atom_count):
        return matrix
    return matrix.reshape(atom_count, 3, atom_count, 3).swapaxes(1, 2)


def _make_move_mask(atoms: Atoms) -> np.ndarray | None:
    """Returns the `move_mask` column of extended XYZ, or `None` if no constraint fixes an atom.

    It is `bool[N]` for `FixAtoms`, and `bool[N, 3]` if there is a `FixCartesian`.
    """
    from ase.constraints import FixAtoms, FixCartesian

    constraints = [item for item in atoms.constraints if isinstance(item, FixAtoms | FixCartesian)]
    if not constraints:
        return None
    move_mask = np.ones((len(atoms), 3), bool)
    for constraint in constraints:
        move_mask[constraint.index] &= (
            False if isinstance(constraint, FixAtoms) else ~constraint.mask
        )
    is_per_atom = all(isinstance(constraint, FixAtoms) for constraint in constraints)
    return move_mask[:, 0] if is_per_atom else move_mask


def _complete_cell(cell: Cell, pbc: np.ndarray) -> np.ndarray:
    """Returns a copy of `cell` with each zero vector replaced by an orthogonal unit vector."""
    cell_rows = cell.array.tolist()
    is_nonzero = list(map(any, cell_rows))
    if all(is_nonzero):
        return cell.array.copy()
    if any(map(operator.gt, pbc.tolist(), is_nonzero)):
        raise ValueError(
            f"it has pbc={pbc.tolist()}, but its cell {cell_rows} has a zero vector in a periodic "
            "direction. Set the cell, or set pbc=False"
        )
    return cell.complete().array if any(is_nonzero) else _IDENTITY_CELL.copy()


def _get_calculator_results(atoms: Atoms) -> Mapping[str, Any]:
    """Returns the cached results of `atoms.calc`, or raises if they are stale. Computes nothing."""
    calculator = atoms.calc
    results = getattr(calculator, "results", {})
    calculated_atoms = getattr(calculator, "atoms", None)
    if not results or calculated_atoms is None:
        return results
    # `check_state` takes longer than the neighbour search, so compare the bytes first.
    if _serialize_geometry(calculated_atoms) == _serialize_geometry(atoms):
        return results
    changes = calculator.check_state(atoms)
    if changes:
        raise ValueError(
            f"its calculator's results are for other {' and '.join(changes)}. The frame was "
            "modified after the calculation, or shares its calculator. Attach a separate "
            "SinglePointCalculator to each frame, or set calc=None"
        )
    return results


def _serialize_geometry(atoms: Atoms) -> list[bytes]:
    arrays = (atoms.arrays["positions"], atoms.arrays["numbers"], atoms.cell.array, atoms.pbc)
    return list(map(np.ndarray.tobytes, arrays))
