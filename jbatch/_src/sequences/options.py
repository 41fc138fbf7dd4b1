"""Validates the options that depend on the layout or on the sides."""

from collections.abc import Mapping, Sequence
from typing import Literal, cast

from jbatch._src.core.validation import Side, check_choice

LayoutName = Literal["padded", "bucketed", "packed", "concatenated"]
SideOption = Side | Mapping[str, Side]

_LAYOUTS_BY_OPTION = {
    "n_buckets": ("bucketed",),
    "max_segments": ("packed", "concatenated"),
    "packing": ("packed",),
    # These apply to sequences that stay whole, or are cut in the same way in every epoch.
    "overlong": ("packed", "padded", "bucketed"),
    "truncating": ("packed", "padded", "bucketed"),
    "headroom": ("packed", "padded", "bucketed"),
}
_DEFAULT_BY_OPTION = {"overlong": "error", "truncating": "post"}


def check_layout_options(layout: str, **options: object) -> None:
    """Raises `ValueError` if one of `options` is set, but has no effect in `layout`.

    An option is unset if it is `None` or has its value in `_DEFAULT_BY_OPTION`.
    """
    for name, value in options.items():
        if name in _DEFAULT_BY_OPTION and value == _DEFAULT_BY_OPTION[name]:
            continue
        layouts = _LAYOUTS_BY_OPTION[name]
        if value is not None and layout not in layouts:
            raise ValueError(
                f"{name}={value!r} needs layout={' or '.join(map(repr, layouts))}, not "
                f"{layout!r}. Change layout=, or remove {name}=."
            )


def check_concatenated_options(sides: Sequence[str], transform: object) -> None:
    """Raises `ValueError` for sides or a transform, which the concatenated layout cannot have."""
    if len(sides):
        raise ValueError(
            f"layout='concatenated' cannot determine which parts of {list(sides)} belong "
            "together. Use layout='packed'."
        )
    if transform is not None:
        raise ValueError(
            "layout='concatenated' cuts rows by the stored lengths, so transform= cannot apply. "
            "Apply it with store.map, or use layout='packed' with overlong='split'."
        )


def resolve_ends(
    name: str, value: SideOption | None, sides: Sequence[str], default: Side
) -> tuple[Side, ...]:
    """Returns `"pre"` or `"post"` for each side, or one of them for plain sequences.

    Args:
        name: The name of the option, for error messages.
        value: One choice for all sides, or a dict of choices by side.
        sides: The sorted names of the sides. Empty for plain sequences.
        default: The choice for `None`, and for a side that the dict omits.
    """
    if not isinstance(value, Mapping):
        ends = [default if value is None else value] * max(len(sides), 1)
    elif sides and value.keys() <= set(sides):
        ends = [value.get(side, default) for side in sides]
    else:
        raise ValueError(
            f"{name} is {dict(value)}, but the sides are {list(sides)}. Pass 'pre' or 'post', or "
            "a dict whose keys are sides."
        )
    return tuple(cast(Side, check_choice(name, end, "pre", "post")) for end in ends)


def resolve_padding(
    padding: SideOption | None, sides: Sequence[str], layout: str, default: Side
) -> tuple[Side, ...]:
    """Returns the padded end of each side. Rows of several sequences allow only `"post"`."""
    if layout in ("padded", "bucketed"):
        return resolve_ends("padding", padding, sides, default)
    ends = resolve_ends("padding", padding, sides, "post")
    if "pre" in ends:
        raise ValueError(
            f"padding='pre' needs layout='padded' or 'bucketed', since {layout} rows are padded "
            "on the right. Change layout=, or remove padding=."
        )
    return ends


def describe_ends(ends: Sequence[Side]) -> Side | list[Side]:
    """Returns the entry of a saved state for `ends`: one choice if all sides share it."""
    return ends[0] if len(set(ends)) == 1 else list(ends)
