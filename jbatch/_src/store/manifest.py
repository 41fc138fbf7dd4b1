"""The manifest of a saved store: its schema as JSON. `docs/formats.md` specifies the format."""

import hashlib
import json
from collections import OrderedDict, namedtuple
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jbatch._src.columns.edges import make_edge_fields
from jbatch._src.core.locations import Location, RemotePath
from jbatch._src.core.radius import parse_radii
from jbatch._src.core.schema import Field, Schema

MANIFEST = "manifest.json"
FORMAT_NAME = "jbatch-store"
LATEST_VERSION = 3
_FIRST_VERSION_WITH_CHECKSUMS = 3
_MAX_FILENAME_LENGTH = 200


def read_manifest(directory: Location) -> dict[str, Any]:
    """Returns the manifest in `directory`, without checking its version or contents."""
    if isinstance(directory, RemotePath):
        directory.clear_listing_cache()
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        if not directory.exists():
            raise FileNotFoundError(
                f"There is no store at {directory}: it does not exist."
            ) from None
        message = f"{directory} is not a jbatch store: it has no {MANIFEST}."
        if has_parts(directory):
            message += (
                " To concatenate the stores in its subdirectories, list their paths, or open "
                f"'{directory / '*'}'."
            )
        raise ValueError(message) from None
    except (ValueError, RecursionError, IsADirectoryError) as error:
        raise ValueError(f"The store at {directory} is corrupt: {MANIFEST}: {error}.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT_NAME:
        raise ValueError(
            f"{directory} is not a jbatch store: its {MANIFEST} does not have the format "
            f"{FORMAT_NAME!r}."
        )
    return manifest


def list_parts(directory: Location) -> list[Location]:
    """Returns the subdirectories of `directory` that are not hidden, sorted by name."""
    entries: list[Location] = list(directory.iterdir()) if directory.is_dir() else []
    parts = [entry for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
    return sorted(parts, key=str)


def has_parts(directory: Location) -> bool:
    """Returns whether `directory` is not a store, but has a subdirectory that is."""
    if (directory / MANIFEST).exists():
        return False
    return any((part / MANIFEST).exists() for part in list_parts(directory))


def list_filenames(manifest: dict[str, Any]) -> list[str]:
    """Returns the names of the array files of `manifest`, after checking that none is a path."""
    filenames = [*manifest["sizes"], *(manifest["strings"] or [])]
    if "parts" in manifest:
        filenames.append(manifest["parts"])
    for entry in manifest["fields"]:
        filenames.append(entry["file"])
        if entry.get("present") is not None:
            filenames.append(entry["present"])
    for filename in filenames:
        is_local_array = filename.endswith(".npy") and Path(filename).name == filename
        if not is_local_array or len(filename) > _MAX_FILENAME_LENGTH:
            raise ValueError(f"{filename!r} is not a valid array filename")
    return filenames


def get_checksums(manifest: dict[str, Any]) -> dict[str, str]:
    """Returns the checksum of each array file by name, or `{}` for a format without them."""
    if manifest["version"] < _FIRST_VERSION_WITH_CHECKSUMS:
        return {}
    return {filename: manifest["checksums"][filename] for filename in list_filenames(manifest)}


def check_integrity(manifest: dict[str, Any]) -> None:
    """Raises unless `manifest` matches its own checksum, which early versions may omit."""
    if manifest["version"] < _FIRST_VERSION_WITH_CHECKSUMS and "checksum" not in manifest:
        return
    if manifest["checksum"] != compute_checksum(manifest):
        raise ValueError("its manifest does not match its checksum")


def compute_checksum(manifest: dict[str, Any]) -> str:
    """Returns a hash of every entry of `manifest` except `"checksum"`."""
    entries = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()[:16]


def encode_computed_edges(schema: Schema) -> dict[str, Any]:
    """Returns the `computed_edges` entry of a manifest, for the fields that have a `radius`."""
    return {
        axis: {
            "cutoff": radius.cutoff,
            "edge_order": radius.edge_order,
            "fields": [
                field.name
                for field in make_edge_fields(axis, radius)
                if field.name in schema.computed_names
            ],
        }
        for axis, radius in schema.radii.items()
    }


def decode_computed_edges(entries: dict[str, Any]) -> list[Field]:
    """Returns the fields that the `computed_edges` entry of a manifest describes."""
    cutoffs = {axis: entry["cutoff"] for axis, entry in entries.items()}
    fields = []
    for axis, entry in entries.items():
        radius = parse_radii(cutoffs, entry["edge_order"])[axis]
        fields += [
            field for field in make_edge_fields(axis, radius) if field.name in entry["fields"]
        ]
    return fields


def encode_tree(tree: Any) -> Any:
    """Returns a pytree of names as a JSON value that can be decoded without importing a class."""
    if tree is None or isinstance(tree, str):
        return tree
    type_name = type(tree).__name__
    if type(tree) in (dict, OrderedDict) and all(isinstance(key, str | int) for key in tree):
        return {type_name: [[key, encode_tree(value)] for key, value in tree.items()]}
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return {"namedtuple": [type_name, tree._fields, list(map(encode_tree, tree))]}
    if type(tree) in (list, tuple):
        return {type_name: list(map(encode_tree, tree))}
    raise TypeError(
        f"A {type_name} among the features cannot be saved without pickle. "
        "Use dicts with string keys, lists, tuples or named tuples."
    )


@cache
def _make_named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    """Returns a named tuple class whose instances pickle although the class is not importable."""
    class_factory: Any = namedtuple  # mypy accepts only literal arguments to `namedtuple`.
    cls = class_factory(name, fields)
    cls.__reduce__ = lambda self: (_make_named_tuple, (name, fields, tuple(self)))
    return cls


def _make_named_tuple(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _make_named_tuple_class(name, fields)(*values)


def decode_tree(encoded: Any) -> Any:
    """Inverts `encode_tree`. A named tuple gets a new class with the same name and fields."""
    if encoded is None or isinstance(encoded, str):
        return encoded
    ((type_name, content),) = encoded.items()
    if type_name == "namedtuple":
        name, fields, values = content
        return _make_named_tuple(name, tuple(fields), tuple(map(decode_tree, values)))
    if type_name in ("dict", "OrderedDict"):
        items = [(key, decode_tree(value)) for key, value in content]
        return dict(items) if type_name == "dict" else OrderedDict(items)
    return {"list": list, "tuple": tuple}[type_name](map(decode_tree, content))


def restore_dtype(array: np.ndarray, dtype_name: str) -> np.ndarray:
    """Returns `array` viewed as `dtype_name`. A `.npy` header cannot name bfloat16, for example."""
    if array.dtype.kind == "V":
        extension_type = getattr(ml_dtypes, dtype_name, None)
        if isinstance(extension_type, type):
            array = array.view(extension_type)
    if str(array.dtype) != dtype_name:
        raise ValueError(f"a file has dtype {array.dtype}, but the manifest specifies {dtype_name}")
    return array
