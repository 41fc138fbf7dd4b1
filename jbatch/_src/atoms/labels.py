"""Converts a chunk of structures and their labels to columns."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from jraph import GraphsTuple

from jbatch._src.columns.columns import Columns
from jbatch._src.core.axes import GRAPHS
from jbatch._src.core.paths import Path, format_path, matches_path, resolve_path
from jbatch._src.core.schema import FieldSpec
from jbatch._src.formats.graphs import GraphReader
from jbatch._src.ingest.field_names import FieldLog, check_spelling
from jbatch._src.ingest.options import ReadOptions
from jbatch._src.ingest.stored import add_strings
from jbatch._src.store.store import Store

_STRUCTURE_KEYS = ("numbers", "positions", "cell", "pbc")


def build_columns(graphs: list[GraphsTuple], first_index: int, options: ReadOptions) -> Columns:
    """Returns the columns of `graphs`, in which every label is optional.

    Args:
        graphs: Frames from `FrameReader`, with `n_edge`. Their labels may be modified.
        first_index: The index of the first graph in the dataset, for error messages.
        options: The read options, such as `exclude_keys`.
    """
    strings = _pop_non_numeric_labels([graph.globals for graph in graphs], options)
    node_keys = {key for graph in graphs for key in graph.nodes}
    global_keys = {key for graph in graphs for key in graph.globals}
    field_specs = make_label_specs(tuple(node_keys), tuple(global_keys))
    # A label may be missing from a whole chunk, so `LabelTracker` checks the options' names.
    optional = (*options.optional, *options.axes)
    options = replace(options, optional=optional, field_log=FieldLog(is_partial=True))
    reader = GraphReader(options.with_inherited(field_specs))
    example_ids = range(first_index, first_index + len(graphs))
    columns = reader.read(graphs, example_ids).narrow_dtypes()
    return add_strings(columns, strings) if any(strings) else columns


@lru_cache(maxsize=256)
def make_label_specs(
    node_keys: tuple[str, ...], global_keys: tuple[str, ...]
) -> tuple[FieldSpec, ...]:
    """Declares every label optional, because it may be missing from later frames."""
    parts = (("globals", GRAPHS.name, global_keys), ("nodes", "n_node", node_keys))
    return tuple(
        FieldSpec((part, key), axis, (), True)
        for part, axis, keys in parts
        for key in sorted(keys)
        if key not in _STRUCTURE_KEYS
    )


def _pop_non_numeric_labels(
    globals_trees: list[dict[str, Any]], options: ReadOptions
) -> list[dict[str, Any]]:
    """Removes the text and the booleans of keys that are numeric in other frames.

    Args:
        globals_trees: The globals of each frame. Modified in place.
        options: Names the labels that are excluded.

    Returns:
        The removed text of each frame by dotted path, or `[]` if no key has mixed types.
    """
    key_kinds = {(key, _get_kind(value)) for tree in globals_trees for key, value in tree.items()}
    candidates = {(key, "text") for key, kind in key_kinds if kind != "text"}
    candidates |= {(key, "boolean") for key, kind in key_kinds if kind == "number"}
    conflicts = sorted(
        (key, kind)
        for key, kind in candidates & key_kinds
        if not options.is_excluded(("globals", key))
    )
    if not conflicts:
        return []
    records = []
    for tree in globals_trees:
        record = {}
        for key, kind in conflicts:
            if tree.get(key) is not None and _get_kind(tree[key]) == kind:
                value = tree.pop(key)
                if kind == "text":
                    record[format_path(("globals", key))] = value
        records.append(record)
    return records


def _get_kind(value: object) -> str:
    """Returns `"boolean"` or `"number"` for such an array, and `"text"` for any other value."""
    if type(value) is not np.ndarray or value.dtype.kind in "OSUT":
        return "text"
    return "boolean" if value.dtype == bool else "number"


@dataclass(frozen=True)
class LabelledChunk:
    """The columns of a chunk of frames.

    Attributes:
        columns: The chunk's graphs.
        paths: The paths of all labels of the frames, including excluded ones and text.
    """

    columns: Columns
    paths: set[Path]

    def __len__(self) -> int:
        return len(self.columns)


def list_label_paths(graphs: list[GraphsTuple]) -> set[Path]:
    """Returns the path of each node or global feature that any of `graphs` has."""
    node_paths = {("nodes", key) for graph in graphs for key in graph.nodes}
    return {*node_paths, *{("globals", key) for graph in graphs for key in graph.globals}}


class LabelTracker:
    """Applies the rules for labels that depend on all chunks of a dataset.

    Args:
        options: The user's `axes=` and `exclude_keys=`.
    """

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._numeric_names: set[str] = set()
        # For each global label, the graphs of the chunks in which it is boolean.
        self._boolean_ranges: defaultdict[str, list[slice]] = defaultdict(list)

    def track_chunks(self, chunks: Iterable[LabelledChunk]) -> Iterator[Columns]:
        """Yields the columns of `chunks`, and then checks the options' names against all labels."""
        paths: set[Path] = {("edges", "shift")}
        start = 0
        for chunk in chunks:
            paths |= chunk.paths
            for field in chunk.columns.schema.fields:
                if field.axis == GRAPHS.name and field.dtype == bool:
                    self._boolean_ranges[field.name].append(slice(start, start + len(chunk)))
                else:
                    self._numeric_names.add(field.name)
            start += len(chunk)
            yield chunk.columns
        check_spelling("exclude_keys", self._options.excluded, paths)
        for name in self._options.axes:
            if start and not any(matches_path(name, path) for path in paths):
                resolve_path(name, paths, "axes=")  # Raises an error that lists the fields.

    def mask_booleans(self, store: Store) -> dict[str, np.ndarray]:
        """Returns each label that is boolean in some chunks only, masked in those chunks.

        A boolean in a numeric label, as in `gap=F`, is not a measurement of 0 or 1.

        Args:
            store: The store of the tracked chunks.
        """
        labels: dict[str, np.ndarray] = {}
        for name in sorted(self._numeric_names & self._boolean_ranges.keys()):
            labels[name] = np.ma.array(store.field(name), copy=True)
            for graph_range in self._boolean_ranges[name]:
                labels[name][graph_range] = np.ma.masked
        return labels
