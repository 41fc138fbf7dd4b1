"""The sides of an example, such as source and target: sequences with independent lengths.

A side is a key of `tokens`. The first side in sorted order uses the token axis, and each other
side uses an extra axis. A store with sides is therefore saved, concatenated and edited like any
other, and the sides of its examples can be inferred from their field specs.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from jbatch._src.core.axes import TOKENS
from jbatch._src.core.schema import Field, FieldSpec
from jbatch._src.ingest.builder import Builder, get_field_names
from jbatch._src.ingest.options import ReadOptions


@dataclass(frozen=True)
class SideOptions(ReadOptions):
    """`ReadOptions` for sequences with sides.

    Attributes:
        sides: The keys of an example that hold sequences with independent lengths.
    """

    sides: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.sides) or super().__bool__()


def _format_extra_axis(side: str) -> str:
    return f"n_side.{side}"


def make_side_axes(sides: Iterable[str]) -> dict[str, str]:
    """Returns the schema's axis name for each of `sides`, in the order of the schema's axes."""
    return {
        side: _format_extra_axis(side) if index else TOKENS.name
        for index, side in enumerate(sorted(sides))
    }


def infer_sides(fields: Iterable[Field | FieldSpec]) -> dict[str, str]:
    """Returns the axis name of each side in `fields`, or `{}` if all tokens share one length."""
    axis_by_side = {
        field.path[1]: field.axis
        for field in fields
        if field.path[0] == "tokens" and len(field.path) > 1
    }
    has_sides = any(axis == _format_extra_axis(side) for side, axis in axis_by_side.items())
    return dict(sorted(axis_by_side.items())) if has_sides else {}


def get_side_axis_name(side: str) -> str:
    """Returns the public name of the token axis of `side`, such as `"n_token.source"`."""
    return f"{TOKENS.name}.{side}"


def assign_side_axes(builder: Builder, tokens: Any, sides: Iterable[str]) -> None:
    """Declares in `builder.options` that each token field is on the axis of its side.

    Args:
        builder: Holds the leaves of the sequences.
        tokens: A pytree of the names of the token fields.
        sides: The keys of `tokens` that are sides. Empty if all fields share one length.
    """
    builder.inherit_field_specs(leaf.values[0] for leaf in builder.get_numeric_leaves())
    axis_by_side = make_side_axes(sides)
    options = builder.options
    axis_by_field = {}
    if axis_by_side:
        keys = tokens if type(tokens) is dict else ()
        numeric_keys = [key for key in keys if get_field_names(tokens[key])]
        if set(numeric_keys) != axis_by_side.keys():
            raise ValueError(
                f"The sides are {list(axis_by_side)}, but the examples have sequences of numbers "
                f"under {numeric_keys or 'no key'}. Name each side, and turn text into ids first."
            )
        for side, axis in axis_by_side.items():
            axis_by_field.update(dict.fromkeys(get_field_names(tokens[side]), axis))
    elif infer_sides(options.inherited):
        # An array that was extracted from a side would otherwise inherit that side's axis.
        axis_by_field = dict.fromkeys(get_field_names(tokens), TOKENS.name)
    builder.options = replace(options, axes={**axis_by_field, **options.axes})
