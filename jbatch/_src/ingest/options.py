"""The options that declare properties of fields which cannot be inferred from the examples."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypedDict, get_args

from jbatch._src.core.paths import Path, matches_path
from jbatch._src.core.schema import FieldSpec
from jbatch._src.core.validation import check_choice
from jbatch._src.ingest.field_names import FieldLog, check_spelling

# The axis that an index field refers to, one axis per column, or `None` if it is not an index.
Target = str | Sequence[str] | None
# The axis of a field, or two axes for a field with a value per pair of nodes.
Axes = str | tuple[str, str]
# The shape of `edge_index` in every graph.
EdgeIndexShape = Literal["[2, E]", "[E, 2]"]


class ReadKeywords(TypedDict, total=False):
    """The keyword arguments of `GraphStore.from_graphs`, for other functions that read graphs."""

    axes: Mapping[str, Axes] | None
    index_fields: Mapping[str, Target] | None
    exclude_keys: Sequence[str] | None
    optional: Sequence[str] | None
    edge_index_layout: EdgeIndexShape | None


@dataclass(frozen=True)
class ReadOptions:
    """The validated field options. A field name is a dotted path or a suffix of one.

    An instance is true if the user set any option.

    Attributes:
        axes: For each field name, its axis, or two node axes for a value per pair of nodes.
        index_fields: For each field name, the axes that its values index.
        excluded: The names of the fields to omit.
        optional: The names of the fields that may be absent from some examples.
        inherited: The field specs of the store that the examples come from. The other attributes
            override them.
        edge_index_layout: The shape of `edge_index`, or `None` to infer it.
        included: The names of the only fields to read, or `None` for all.
        field_log: The fields that `is_excluded` and `is_optional` were called with.
    """

    axes: Mapping[str, Axes] = field(default_factory=dict)
    index_fields: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    excluded: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    inherited: tuple[FieldSpec, ...] = ()
    edge_index_layout: EdgeIndexShape | None = None
    included: tuple[str, ...] | None = None
    field_log: FieldLog = field(default_factory=FieldLog, compare=False, repr=False)

    @classmethod
    def from_keywords(
        cls,
        axes: Mapping[str, Axes] | None = None,
        index_fields: Mapping[str, Target] | None = None,
        exclude_keys: Sequence[str] | None = None,
        optional: Sequence[str] | None = None,
        edge_index_layout: EdgeIndexShape | None = None,
        **unknown_options: object,
    ) -> ReadOptions:
        """Validates the user's keyword arguments, and raises `TypeError` for unknown ones."""
        if unknown_options:
            raise _make_unknown_option_error(sorted(unknown_options), ())
        if edge_index_layout is not None:
            check_choice("edge_index_layout", edge_index_layout, *get_args(EdgeIndexShape))
        if not all(isinstance(option, Mapping | None) for option in (axes, index_fields)):
            raise TypeError(
                "axes and index_fields must be dicts, such as {'edges.reverse': 'n_edge'}."
            )
        field_axes = {name: _validate_axes(value) for name, value in (axes or {}).items()}
        targets = {name: to_name_tuple(target) for name, target in (index_fields or {}).items()}
        excluded = to_name_tuple(exclude_keys)
        return cls(
            field_axes,
            targets,
            excluded,
            to_name_tuple(optional),
            edge_index_layout=edge_index_layout,
        )

    @classmethod
    def from_extra_keywords(
        cls, function: Callable[..., Any], options: ReadKeywords
    ) -> ReadOptions:
        """Validates the `**options` of `function`, whose parameters an error may suggest."""
        unknown_names = sorted(options.keys() - ReadKeywords.__annotations__.keys())
        if unknown_names:
            raise _make_unknown_option_error(unknown_names, inspect.signature(function).parameters)
        return cls.from_keywords(**options)

    def __bool__(self) -> bool:
        has_included = self.included is not None
        return bool(
            self.axes or self.index_fields or self.excluded or self.optional or has_included
        )

    @property
    def declared_axes(self) -> frozenset[str]:
        """The axes that `axes=` and `index_fields=` name."""
        declarations = (*self.axes.values(), *self.index_fields.values())
        return frozenset(name for names in declarations for name in to_name_tuple(names))

    def with_inherited(self, field_specs: tuple[FieldSpec, ...]) -> ReadOptions:
        """Returns a copy of these options for examples from a store with `field_specs`."""
        return replace(self, inherited=field_specs)

    def is_excluded(self, path: Path) -> bool:
        """Returns whether `exclude_keys=` matches `path`. As in PyG, unused names are allowed."""
        return self._match_names(self.excluded, path)

    def is_included(self, path: Path) -> bool:
        """Returns whether `include_keys=` is unset or matches `path`, the full path of a leaf."""
        return self.included is None or any(matches_path(name, path) for name in self.included)

    def is_optional(self, path: Path) -> bool:
        """Returns whether `optional=` matches `path`."""
        return self._match_names(self.optional, path)

    def _match_names(self, names: tuple[str, ...], path: Path) -> bool:
        if names:
            self.field_log.paths.add(path)
        return any(matches_path(name, path) for name in names)

    def check_spelling(self, paths: Iterable[Path] = ()) -> None:
        """Raises if an excluded or optional name nearly matches a logged field or `paths`."""
        if not (self.excluded or self.optional):
            return
        self.field_log.paths.update(paths)
        if not self.field_log.is_partial:
            check_spelling("exclude_keys", self.excluded, self.field_log.paths)
            check_spelling("optional", self.optional, self.field_log.paths)

    @contextmanager
    def defer_spelling_check(self) -> Iterator[None]:
        """Postpones `check_spelling` to the end of a block that reads a dataset in chunks."""
        self.field_log.is_partial = True
        try:
            yield
        finally:
            self.field_log.is_partial = False
        self.check_spelling()

    def get_pair_axes(self, path: Path) -> tuple[str, str] | None:
        """Returns the two axes of the field at `path`, if it has a value per pair of nodes."""
        matching_names = [name for name in self.axes if matches_path(name, path)]
        if matching_names:
            axes = self.axes[max(matching_names, key=len)]
            return None if isinstance(axes, str) else axes
        for spec in self.inherited:
            if spec.second_axis and spec.path == path:
                return spec.axis, spec.second_axis
        return None


def _make_unknown_option_error(names: list[str], parameters: Iterable[str]) -> TypeError:
    """Returns the error for `names`, which may misspell read options or `parameters`."""
    message = f"Unknown options {names}."
    if "num_workers" in names:
        return TypeError(f"{message} Use workers= to set the number of processes.")
    read_names = list(ReadKeywords.__annotations__)
    candidates = {*parameters, *read_names} - {"self", "options"}
    matches = difflib.get_close_matches(names[0], candidates, n=1, cutoff=0.75)
    if matches:
        return TypeError(f"{message} Did you mean {matches[0]!r}?")
    return TypeError(
        f"{message} Besides the parameters in the signature, the options are "
        f"{', '.join(read_names)}."
    )


def _validate_axes(value: object) -> Axes:
    """Returns one value of `axes=` as an axis name or a tuple of two."""
    if isinstance(value, str) and value.startswith("n_"):
        return value
    if isinstance(value, list | tuple) and len(value) == 2:
        first_axis, second_axis = to_name_tuple(value)
        return first_axis, second_axis
    raise ValueError(
        f"axes= takes 'n_node', 'n_edge', 'n_graph' or a new name like 'n_triplet', not {value!r}. "
        "For a value per pair of nodes, use ('n_node', 'n_node')."
    )


def to_name_tuple(value: str | Iterable[str] | None) -> tuple[str, ...]:
    """Returns a name, an iterable of names or `None` as a tuple of names."""
    if value is None:
        return ()
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"Expected a name or a list of names, not {value!r}.")
    return tuple(map(str, names))
