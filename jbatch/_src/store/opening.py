"""Opens a saved store as memory-mapped columns, checking every invariant the kernel relies on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import Any

import jax
import numpy as np

from jbatch._src.columns.columns import NARROW_DTYPES, Columns, Part
from jbatch._src.columns.edges import check_geometry_fields
from jbatch._src.columns.origin import CORRUPTION_REMEDY, Origin
from jbatch._src.columns.strings import Strings
from jbatch._src.core.axes import (
    ENDPOINTS,
    GRAPHS,
    SEQUENCES,
    SIZE_PARTS,
    TOKENS,
    Axis,
    AxisKind,
    infer_graph_axes,
)
from jbatch._src.core.dtypes import INDEX_DTYPE, is_numeric, normalize_dtype
from jbatch._src.core.locations import Location
from jbatch._src.core.paths import convert_key_path, format_path
from jbatch._src.core.ragged import compute_offsets
from jbatch._src.core.schema import Field, Schema
from jbatch._src.core.validation import INT32_MAX
from jbatch._src.store.checksums import check_crc32
from jbatch._src.store.files import map_array
from jbatch._src.store.manifest import (
    LATEST_VERSION,
    check_integrity,
    decode_computed_edges,
    decode_tree,
    get_checksums,
    list_filenames,
    read_manifest,
    restore_dtype,
)

# The exceptions that reading a malformed manifest can raise.
_CORRUPTION_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


def open_store(directory: Path, example_class: type) -> tuple[Columns, str]:
    """Returns the columns of the store in `directory`, and the id of the write that created it.

    Args:
        directory: The directory of the store.
        example_class: The named tuple class that its examples must have.
    """
    return open_latest_manifest(
        directory, lambda manifest: open_manifest(directory, manifest, example_class)
    )


def open_latest_manifest(
    location: Location, open_columns: Callable[[dict[str, Any]], Columns]
) -> tuple[Columns, str]:
    """Returns the result of `open_columns` for the manifest at `location`, and its write id."""
    manifest = read_manifest(location)
    while True:
        try:
            return open_columns(manifest), manifest["id"]
        except ValueError:
            # A concurrent write may have replaced the store and deleted its files. If so, retry.
            latest_manifest = read_manifest(location)
            latest_id = latest_manifest.get("id")
            if latest_id == manifest.get("id") or not isinstance(latest_id, str):
                raise
            manifest = latest_manifest


@contextmanager
def report_corruption(
    location: Location, error_classes: tuple[type[Exception], ...] = _CORRUPTION_ERRORS
) -> Iterator[None]:
    """Converts `error_classes` in the block to a `ValueError` for the store at `location`."""
    try:
        yield
    except error_classes as error:
        reason = str(error)
        if isinstance(error, KeyError):
            reason = f"the manifest is missing {error}"
        elif isinstance(error, FileNotFoundError):
            reason = f"a file is missing ({error})"
        raise ValueError(
            f"The store at {location} is corrupt: {reason}. {CORRUPTION_REMEDY}"
        ) from None


def check_manifest(location: Location, manifest: dict[str, Any], example_class: Any) -> Any:
    """Returns the tree of `manifest` as an `example_class`, without reading any array file.

    Raises:
        ValueError: If the manifest of the store at `location` is corrupt, has a newer format
            version, or describes examples of another class.
    """
    version = manifest.get("version")
    if type(version) is int and version > LATEST_VERSION:
        raise ValueError(
            f"The store at {location} has format version {version}, but this jbatch reads up to "
            f"{LATEST_VERSION}. Upgrade jbatch."
        )
    with report_corruption(location):
        if type(version) is not int or version < 1 or type(manifest["id"]) is not str:
            raise ValueError(f"its version {version!r} or its id {manifest['id']!r} is invalid")
        check_integrity(manifest)
        list_filenames(manifest)  # Raises for a name that leaves the directory.
        tree = decode_tree(manifest["tree"])
        if tree._fields == example_class._fields:
            return example_class(*tree)
    raise ValueError(
        f"The store at {location} holds {type(tree).__name__}s, not {example_class.__name__}s."
    )


def open_manifest(
    directory: Path, manifest: dict[str, Any], example_class: type, location: Location | None = None
) -> Columns:
    """Returns the columns that `manifest` describes, after validating it and the sizes.

    Args:
        directory: The directory with the files to map.
        manifest: The manifest of the store.
        example_class: The named tuple class that its examples must have.
        location: The URL of the store, if `directory` is a local copy.
    """
    location = location or directory
    tree = check_manifest(location, manifest, example_class)
    with report_corruption(location):
        origin = Origin(location, directory, manifest["id"], get_checksums(manifest))
        if "parts" in manifest:
            source_indices = _load_sizes(origin, manifest["parts"], manifest["count"])
            origin = replace(origin, source_indices=source_indices)
        return _load_columns(origin, manifest, tree)


def _load_array(
    origin: Origin, filename: str, shape: tuple[int, ...], dtype_name: str
) -> np.ndarray:
    """Returns the array in `filename`, after checking that it has `shape` and `dtype_name`."""
    try:
        array = map_array(origin.directory / filename)
    except (ValueError, SyntaxError, TokenError, FileNotFoundError, IsADirectoryError) as error:
        raise ValueError(f"{filename} is truncated or unreadable ({error})") from None
    if array.shape != shape or not is_numeric(array.dtype):
        raise ValueError(
            f"{filename} holds {array.dtype} of shape {array.shape}, but the sizes require a "
            f"numeric array of shape {shape}"
        )
    contents: Any = array.base
    origin.contents[filename] = contents
    array = restore_dtype(array, dtype_name)
    # Format version 1 kept the byte order of a field without rows.
    return array if array.dtype.isnative else array.astype(normalize_dtype(array.dtype))


def _load_sizes(origin: Origin, filename: str, example_count: int) -> np.ndarray:
    sizes = _load_array(origin, filename, (example_count,), "int32")
    if origin.checksums:
        check_crc32(filename, [origin.contents[filename]], origin.checksums[filename])
    if sizes.min(initial=0) < 0:
        raise ValueError(f"{filename} holds a negative size")
    return sizes


def _parse_axes(axis_names: list[str], tree: Any) -> list[Axis]:
    """Returns an axis for each of `axis_names`. Those that `tree` does not imply are extra axes."""
    if hasattr(tree, "n_node"):
        implied_axes = [*infer_graph_axes(tree.n_node, tree.n_edge), GRAPHS]
    else:
        implied_axes = [TOKENS, SEQUENCES]
    axis_by_name = {axis.name: axis for axis in implied_axes}
    unique_names = {name for name in axis_names if isinstance(name, str)}
    is_complete = axis_by_name.keys() <= unique_names and len(axis_names) >= 2
    if not is_complete or len(unique_names) < len(axis_names):
        raise ValueError(f"its axes {axis_names} do not match its tree")
    return [axis_by_name.get(name) or Axis(name, AxisKind.EXTRA) for name in axis_names]


def _parse_field(
    entry: dict[str, Any], path: tuple[str, ...], array: np.ndarray, axis_names: list[str]
) -> Field:
    """Returns the field that a manifest `entry` describes, after checking it against `array`."""
    target = entry["target"]
    targets: tuple[str, ...] = ()
    if target is not None:
        targets = tuple(target) if type(target) is list else (target,)
    if targets:
        are_ragged_axes = all(name in axis_names[:-1] for name in targets)
        has_matching_shape = len(targets) == 1 or array.shape[1:][-1:] == (len(targets),)
        if not (are_ragged_axes and has_matching_shape and array.dtype.kind in "iu"):
            raise ValueError(f"{entry['name']} is not a valid index into {targets}")
    dtype = INDEX_DTYPE if targets or entry["as_int32"] else array.dtype
    if not targets and array.dtype not in (dtype, *NARROW_DTYPES) and len(array):
        raise ValueError(f"{entry['name']} has dtype {array.dtype}, which cannot be read as int32")
    return Field(
        path,
        entry["axis"],
        dtype,
        array.shape[1:],
        targets=targets,
        optional=entry.get("present") is not None,
        dtype_is_unknown=not len(array),
        second_axis=entry.get("across"),
    )


def _count_pairs(entry: dict[str, Any], axes: list[Axis], sizes: list[np.ndarray]) -> int:
    """Returns the total row count of the pair field that a manifest `entry` describes."""
    node_counts = {
        axis.name: axis_sizes
        for axis, axis_sizes in zip(axes, sizes, strict=False)
        if axis.kind is AxisKind.NODE
    }
    pair_counts = node_counts[entry["axis"]].astype(np.int64) * node_counts[entry["across"]]
    if pair_counts.max(initial=0) > INT32_MAX or entry["target"] is not None:
        raise ValueError(f"{entry['name']} is not a valid pair field")
    return int(pair_counts.sum())


def _check_structure(schema: Schema) -> None:
    """Raises unless `schema.tree` has each field once, and sizes and endpoints at their paths."""
    tree = schema.tree
    graph_axes = [axis for axis in schema.axes if axis.kind in SIZE_PARTS]
    expected_leaves = [*schema.field_by_name, *(axis.name for axis in graph_axes)]
    is_valid = sorted(jax.tree.leaves(tree)) == sorted(expected_leaves)
    for axis in graph_axes:
        is_valid &= axis.select_type(getattr(tree, SIZE_PARTS[axis.kind])) == axis.name
        if not axis.endpoint_axes:
            continue
        for endpoint in ENDPOINTS:
            field = schema.field_by_name[axis.select_type(getattr(tree, endpoint))]
            target_kinds = [
                schema.axes[schema.axis_index_by_name[name]].kind for name in field.targets
            ]
            is_valid &= (field.axis, target_kinds, field.shape) == (axis.name, [AxisKind.NODE], ())
    if not is_valid or len(schema.field_by_name) < len(schema.fields):
        raise ValueError("its tree does not match its fields")


def _check_computed_edges(schema: Schema) -> None:
    """Raises unless `schema` has the axes and the geometry that its computed edges require."""
    check_geometry_fields(schema, "The manifest does not list it")
    if not schema.radii.keys() <= schema.axis_index_by_name.keys():
        raise ValueError(f"it computes edges on {list(schema.radii)}, which are not all its axes")


def _load_strings(origin: Origin, filenames: list[str], example_count: int) -> Strings:
    lengths_filename, data_filename = filenames
    offsets = compute_offsets(_load_sizes(origin, lengths_filename, example_count))
    return Strings(_load_array(origin, data_filename, (offsets[-1],), "uint8"), offsets)


def _load_columns(origin: Origin, manifest: dict[str, Any], tree: Any) -> Columns:
    axis_names = manifest["axes"]
    example_count = manifest["count"]
    axes = _parse_axes(axis_names, tree)
    sizes = [_load_sizes(origin, filename, example_count) for filename in manifest["sizes"]]
    ragged_totals = [int(axis_sizes.sum()) for axis_sizes in sizes]
    row_totals = dict(zip(axis_names, [*ragged_totals, example_count], strict=True))
    paths = {
        name: convert_key_path(keys) for keys, name in jax.tree_util.tree_leaves_with_path(tree)
    }
    fields = []
    data = {}
    present = {}
    ranges = {}
    for entry in manifest["fields"]:
        name = entry["name"]
        row_count = (
            _count_pairs(entry, axes, sizes) if "across" in entry else row_totals[entry["axis"]]
        )
        if format_path(paths[name]) != name:
            raise ValueError(
                f"the field {name} has the path {format_path(paths[name])} in its tree"
            )
        shape = (row_count, *entry["shape"])
        data[name] = _load_array(origin, entry["file"], shape, entry["dtype"])
        field = _parse_field(entry, paths[name], data[name], axis_names)
        if field.optional:
            present[name] = _load_array(origin, entry["present"], (example_count,), "bool")
            if not present[name].any():
                field = replace(field, dtype_is_unknown=True)
        fields.append(field)
        if entry["range"] is not None:
            minimum, maximum = entry["range"]
            ranges[name] = (int(minimum), int(maximum))
    fields += decode_computed_edges(manifest.get("computed_edges", {}))
    strings = None
    if manifest["strings"] is not None:
        strings = _load_strings(origin, manifest["strings"], example_count)
    empty_axes = [name for name in axis_names if not row_totals[name]]
    schema = Schema.from_fields(axes, fields, tree, empty_axes, manifest.get("edge_layouts", ()))
    _check_structure(schema)
    if schema.radii:
        _check_computed_edges(schema)
    if axis_names[-1] != schema.axes[-1].name:
        raise ValueError(f"its last axis is {axis_names[-1]}, not {schema.axes[-1].name}")
    sizes_by_axis = dict(zip(axis_names, [*sizes, np.ones(example_count, np.int32)], strict=True))
    counts = np.stack([sizes_by_axis[axis.name] for axis in schema.axes], axis=1)
    return Columns.from_part(schema, Part(data, present, strings, ranges, origin), counts)
