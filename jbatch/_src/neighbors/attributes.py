"""The times and weights that decide which edges are sampled, and their validation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.core.axes import Axis
from jbatch._src.core.dtypes import is_inexact
from jbatch._src.core.paths import format_path
from jbatch._src.core.schema import Field
from jbatch._src.core.validation import check_choice
from jbatch._src.ingest.datetimes import to_time_array
from jbatch._src.ingest.options import to_name_tuple
from jbatch._src.neighbors.adjacency import Adjacency, get_node_and_edge_axes
from jbatch._src.neighbors.csc import CscIndex, build_attributed_index
from jbatch._src.neighbors.reverse_edges import find_reversed_axes
from jbatch._src.neighbors.seeds import Seeds

_INT64 = np.iinfo(np.int64)


@dataclass(frozen=True)
class EdgeAttributes:
    """The fields that sampling reads. The default is uniform sampling, regardless of time.

    Attributes:
        time_fields: The name of the time field of each node axis or edge axis that has one.
        time_dtype: The dtype in which times are compared: `int64`, or the finest `datetime64`.
        max_times: `int64[S]`, the latest time that each seed sees, or `None` without times.
        selects_last: Whether the latest edges are selected, instead of random ones.
        weight_fields: The name of the weight field of each edge axis that has one.
    """

    time_fields: Mapping[str, str] = field(default_factory=dict)
    time_dtype: np.dtype = field(default_factory=lambda: np.dtype(np.int64))
    max_times: np.ndarray | None = None
    selects_last: bool = False
    weight_fields: Mapping[str, str] = field(default_factory=dict)

    def get_times(self, axis_name: str, adjacency: Adjacency) -> np.ndarray | None:
        """Returns the `int64` time of each row of an axis, or `None` if it has no time field."""
        name = self.time_fields.get(axis_name)
        if name is None:
            return None
        return _convert_times(adjacency.field_values[name], self.time_dtype, name)

    def get_index(self, axis: Axis, adjacency: Adjacency) -> CscIndex:
        """Returns the index to sample the edges of `axis` from. It is built on the first call."""
        timed_axes = (axis.name, axis.endpoint_axes[0])
        weight_field = self.weight_fields.get(axis.name)
        field_names = (*map(self.time_fields.get, timed_axes), weight_field)
        if not any(field_names):
            return adjacency.csc_indices[axis.name]
        cache_key = (axis.name, field_names, self.time_dtype)
        if cache_key not in adjacency.attributed_indices:
            senders, receivers = adjacency.get_endpoints(axis)
            times, node_times = (self.get_times(name, adjacency) for name in timed_axes)
            if node_times is not None:  # An edge is visible once both it and its sender exist.
                sender_times = node_times[senders]
                times = sender_times if times is None else np.maximum(times, sender_times)
            weights = None if weight_field is None else _read_weights(weight_field, adjacency)
            adjacency.attributed_indices[cache_key] = build_attributed_index(
                senders, receivers, adjacency.get_node_counts(axis), times, weights
            )
        return adjacency.attributed_indices[cache_key]


def read_edge_attributes(
    columns: Columns,
    seeds: Seeds,
    *,
    time_field: str | Sequence[str] | None,
    seed_times: Any,
    temporal_strategy: str,
    weight_field: str | Sequence[str] | None,
) -> EdgeAttributes:
    """Validates the options of `NeighborLoader` with these names against a graph and its seeds."""
    axes = get_node_and_edge_axes(columns.schema)
    edge_axes = [axis for axis in axes if axis.endpoint_axes]
    selects_last = check_choice("temporal_strategy", temporal_strategy, "uniform", "last") == "last"
    weight_fields = _find_fields(weight_field, columns, edge_axes, "weight_field")
    time_fields = _find_fields(time_field, columns, axes, "time_field")
    if not time_fields:
        if seed_times is not None or selects_last:
            option = 'temporal_strategy="last"' if selects_last else "seed_times="
            raise ValueError(f"{option} needs time_field=, the name of the graph's times.")
        return EdgeAttributes(weight_fields=weight_fields)
    if selects_last and weight_fields:
        raise ValueError(
            'temporal_strategy="last" selects the latest edges, so weight_field= cannot apply. '
            "Remove one of them."
        )
    adjacency = Adjacency.from_columns(columns)
    times = {name: adjacency.field_values[name] for name in time_fields.values()}
    if seed_times is not None:
        seed_time_values = _read_seed_times(seed_times, seeds)
    elif seeds.axis.name in time_fields and (seeds.edge_ids is not None or len(seeds.targets) == 1):
        row_ids = seeds.nodes[:, 0] if seeds.edge_ids is None else seeds.edge_ids
        seed_time_values = times[time_fields[seeds.axis.name]][row_ids]
    else:
        raise ValueError(
            f"The seeds have no times: time_field= matches only {list(times)}. Pass seed_times= "
            "with one time per seed, or give links as seed_edges= of a type that has times."
        )
    time_dtype = _find_time_dtype(times | {"seed_times": seed_time_values})
    for name, values in times.items():
        _convert_times(values, time_dtype, name)
    max_times = _convert_times(seed_time_values, time_dtype, "seed_times")
    # A link is itself an event at its time, so it sees only strictly earlier ones.
    max_times = max_times - bool(seeds.axis.endpoint_axes)
    return EdgeAttributes(time_fields, time_dtype, max_times, selects_last, weight_fields)


def check_reverse_times(
    attributes: EdgeAttributes,
    axes: Sequence[Axis],
    fanouts: Mapping[str, list[int]],
    adjacency: Adjacency,
) -> None:
    """Raises `ValueError` if a sampled edge type has no times, but reverses a type that does."""
    untimed_axes = [
        axis
        for axis in axes
        if any(fanouts.get(axis.name, ())) and axis.name not in attributes.time_fields
    ]
    for axis in axes:
        if not (untimed_axes and axis.endpoint_axes and axis.name in attributes.time_fields):
            continue
        for reverse_axis, reversed_axes in find_reversed_axes(axis, axes, adjacency).items():
            if reverse_axis in untimed_axes and axis in reversed_axes:
                raise ValueError(
                    f"{reverse_axis.type} is the reverse of {axis.type}, but time_field= matches "
                    "no field of it, so its edges would reveal later events. Give it the same "
                    "times, or a fanout of []."
                )


def _find_fields(
    names: str | Sequence[str] | None, columns: Columns, axes: Sequence[Axis], option: str
) -> dict[str, str]:
    """Returns, by axis, the name of the scalar field that one of `names` matches.

    A name is the end of a dotted path, with or without the node type or edge type.
    """
    schema = columns.schema
    type_by_axis = {axis.name: axis.type for axis in axes}
    features = [feature for feature in schema.fields if not feature.is_endpoint]
    name_by_axis: dict[str, str] = {}
    for name in () if names is None else to_name_tuple(names):
        matches = [
            feature
            for feature in features
            if _ends_path(name, feature, type_by_axis.get(feature.axis))
        ]
        if not matches:
            _check_not_text(name, columns, option)
            raise ValueError(
                f"{option}= names an unknown field {name!r}. The fields are "
                f"{[feature.name for feature in features]}."
            )
        for match in [match for match in matches if match.axis in type_by_axis] or matches:
            if match.axis not in type_by_axis or match.second_axis or match.shape not in ((), (1,)):
                raise ValueError(
                    f"{option}= needs one number for each row of one of {list(type_by_axis)}, but "
                    f"{match.name} has rows of shape {match.shape} on {match.axes}."
                )
            if not columns.get_presence(match)[0]:
                raise ValueError(f"{option}= names {match.name}, which the graph is missing.")
            if name_by_axis.setdefault(match.axis, match.name) != match.name:
                raise ValueError(
                    f"{option}= matches both {name_by_axis[match.axis]} and {match.name}. Pass the "
                    "dotted path of one of them."
                )
    return name_by_axis


def _check_not_text(name: str, columns: Columns, option: str) -> None:
    """Raises `TypeError` if `name`, a value of the option `option`, matches a string field."""
    for string_name in columns.decode_strings()[0]:
        if f".{string_name}".endswith(f".{name}"):
            parser = "pd.to_datetime" if option == "time_field" else "pd.to_numeric"
            raise TypeError(
                f"{option}= names {string_name}, which is text. Parse the column before building "
                f"the graph, as with {parser}(column)."
            )


def _ends_path(name: str, feature: Field, type_name: str | None) -> bool:
    untyped_path = tuple(component for component in feature.path if component != type_name)
    return any(
        f".{format_path(path)}".endswith(f".{name}") for path in (feature.path, untyped_path)
    )


def _read_weights(name: str, adjacency: Adjacency) -> np.ndarray:
    """Returns `float64[E]`, the validated values of the weight field `name`."""
    values = adjacency.field_values[name]
    if values.dtype.kind == "c" or not (values.dtype.kind in "biu" or is_inexact(values.dtype)):
        raise TypeError(f"weight_field= needs real numbers, but {name} has {values.dtype}.")
    weights = values.astype(np.float64).ravel()
    is_valid = np.isfinite(weights) & (weights >= 0)
    if not is_valid.all():
        index = is_valid.argmin()
        raise ValueError(
            f"Edge {index} has the weight {weights[index]} in {name}, but weights must be finite "
            "and non-negative. An edge of weight 0 is never sampled."
        )
    return weights


def _read_seed_times(seed_times: Any, seeds: Seeds) -> np.ndarray:
    try:
        array = to_time_array(seed_times)
    except ValueError as error:
        raise ValueError(f"Cannot read seed_times: {error}.") from None
    if not array.ndim or array.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"seed_times has shape {array.shape}, but needs one time per seed, in shape "
            f"({len(seeds.nodes)},). To repeat one time, use np.full."
        )
    return seeds.select_rows(array, "seed_times")


def _find_time_dtype(times_by_name: Mapping[str, np.ndarray]) -> np.dtype:
    """Returns the dtype that holds all times without rounding."""
    dtypes = {name: times.dtype for name, times in times_by_name.items() if times.size}
    for name, dtype in dtypes.items():
        if dtype.kind not in "iuM":
            remedy = "Convert it to whole units, as in np.round(seconds * 1000).astype(np.int64)"
            if dtype.kind in "OSUT":
                remedy = "If it is text, parse it, as with pd.to_datetime(times)"
            raise TypeError(
                f"Times must be integers or datetime64, but {name} has {dtype}. {remedy}."
            )
    is_datetime = [dtype.kind == "M" for dtype in dtypes.values()]
    if not any(is_datetime):
        return np.dtype(np.int64)
    if not all(is_datetime):
        dtype_names = {name: str(dtype) for name, dtype in dtypes.items()}
        raise TypeError(
            f"Integer times have no unit, so they cannot be compared with datetime64: "
            f"{dtype_names}. Give the integers the unit that they count, as in "
            "times.astype('datetime64[s]') for seconds, or 'datetime64[ms]' for milliseconds."
        )
    # Weeks are finer than months and years, but do not divide them.
    return np.result_type(*dtypes.values(), np.dtype("datetime64[D]"))


def _convert_times(times: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Returns `times` as an `int64` vector in the unit of `dtype`. Errors call them `name`."""
    times = times.ravel()
    if not times.size:
        return np.zeros(0, np.int64)
    is_missing = np.isnat(times) if times.dtype.kind == "M" else times == _INT64.min
    if is_missing.any():
        raise ValueError(
            f"{name} has a missing time (NaT) at index {is_missing.argmax()}. Give that row a "
            "time, or remove it."
        )
    extremes = np.array([times.min(), times.max()])
    try:
        is_exact = np.array_equal(extremes.astype(dtype).astype(times.dtype), extremes)
    except OverflowError:
        is_exact = False
    if not is_exact or (times.dtype.kind == "u" and extremes[1] > _INT64.max):
        raise ValueError(
            f"{name} has times from {extremes[0]} to {extremes[1]}, beyond the range of {dtype}. "
            "Convert all times to one coarser unit."
        )
    return times.astype(dtype, copy=False).view(np.int64)
