"""Registers batch types with `jax.export`, and builds indices under its symbolic shapes."""

import json
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import jax
import jax.export
import numpy as np

from jbatch._src.core.dtypes import Array


def make_indices(length: int) -> Array:
    """Returns `int32[length]`, counting from 0. It is a numpy array unless `length` is symbolic."""
    xp = jax.numpy if jax.export.is_symbolic_dim(length) else np
    return xp.arange(length, dtype=np.int32)


def _get_serialized_name(cls: type) -> str:
    """Returns the name of `cls` in exported functions. Saved ones need it to stay the same."""
    return f"jbatch.{cls.__name__}"


def export_named_tuple[T](cls: type[T]) -> type[T]:
    """Lets `jax.export` serialise the named tuple `cls`."""
    return jax.export.register_namedtuple_serialization(
        cls, serialized_name=_get_serialized_name(cls)
    )


def export_pytree_node[T](cls: type[T], *value_types: type) -> type[T]:
    """Lets `jax.export` serialise the registered pytree node `cls`.

    Args:
        cls: A node whose auxiliary data is `None`, or a static dataclass, which is its own.
        *value_types: The dataclasses and named tuples within that dataclass. Its other values may
            be JSON scalars, bytes, dtypes and tuples.
    """
    decoder_by_tag: dict[str, Callable[[Any], Any]] = {
        "bytes": bytes.fromhex,
        "dtype": jax.numpy.dtype,
        "tuple": tuple,
    }
    type_by_tag = {value_type.__name__: value_type for value_type in (cls, *value_types)}

    def decode_value(tagged: Mapping[str, Any]) -> Any:
        ((tag, value),) = tagged.items()
        return type_by_tag[tag](**dict(value)) if tag in type_by_tag else decoder_by_tag[tag](value)

    return jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=_get_serialized_name(cls),
        serialize_auxdata=lambda value: json.dumps(_encode_value(value)).encode(),
        deserialize_auxdata=lambda data: json.loads(data, object_hook=decode_value),
    )


def _encode_value(value: Any) -> Any:
    """Returns `value` as JSON, with each non-scalar as a dict from its tag to its data."""
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if type(value) is tuple:
        return {"tuple": list(map(_encode_value, value))}
    if is_dataclass(value):
        names = [field.name for field in fields(value)]
    elif hasattr(value, "_fields"):
        names = value._fields
    else:
        return value.item() if isinstance(value, np.generic) else value
    return {type(value).__name__: [[name, _encode_value(getattr(value, name))] for name in names]}
