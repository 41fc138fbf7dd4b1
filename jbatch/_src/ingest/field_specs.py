"""Resolves the axis and index targets of each leaf from its path, its store and the options."""

import difflib

from jbatch._src.columns.examples import AnnotatedArray
from jbatch._src.core.axes import SIZE_PARTS, Axis, AxisKind, get_default_axis
from jbatch._src.core.paths import Path, matches_path, resolve_path
from jbatch._src.ingest.axis_collector import AxisCollector
from jbatch._src.ingest.leaves import Leaf

# The `difflib` ratio from which a new axis name may be a misspelling of a standard one.
_MIN_MISSPELLING_SIMILARITY = 0.82


def resolve_field_specs(collector: AxisCollector) -> None:
    """Sets `axis`, `second_axis`, `targets` and `optional` of each leaf, and adds extra axes.

    The user's options override the field specs inherited from a store, which override the default
    axis of a leaf's path.
    """
    options = collector.options
    axes = collector.axes
    inherited = {spec.path: spec for spec in options.inherited}
    features = {leaf.path: leaf for leaf in collector.get_numeric_leaves() if not leaf.is_endpoint}
    for leaf in collector.leaf_by_name.values():
        if not leaf.axis:
            default_axis = get_default_axis(leaf.path, axes.values()) or collector.example_axis
            leaf.axis = default_axis.name
    for path, leaf in features.items():
        spec = inherited.get(path)
        if spec is None and isinstance(leaf.values[0], AnnotatedArray):
            # If the array's original path no longer exists, the field was renamed.
            array_spec = leaf.values[0].field_spec
            if array_spec and array_spec.path not in features:
                spec = array_spec
        if spec:
            leaf.axis = spec.axis
            leaf.second_axis = spec.second_axis
            leaf.targets = spec.targets
            leaf.optional = spec.optional
        leaf.optional = leaf.optional or options.is_optional(path)
    for name, field_axes in options.axes.items():
        feature = _find_feature(collector, name, features, "axes=")
        if feature is None:
            continue
        if isinstance(field_axes, str):
            feature.axis = field_axes
            feature.second_axis = None
        else:
            feature.axis, feature.second_axis = field_axes
    for leaf in features.values():
        axes.setdefault(leaf.axis, Axis(leaf.axis, AxisKind.EXTRA))
    for name, targets in options.index_fields.items():
        feature = _find_feature(collector, name, features, "index_fields=")
        if feature is not None:
            feature.targets = targets
    ragged_axes = [name for name in axes if name != collector.example_axis.name]
    for leaf in features.values():
        if leaf.second_axis:
            _check_pair_field(collector, leaf)
        for target in leaf.targets:
            if target not in ragged_axes:
                raise ValueError(
                    f"{leaf.name} cannot point into {target!r}. The axes are {ragged_axes}."
                )


def _check_pair_field(collector: AxisCollector, leaf: Leaf) -> None:
    """Raises unless both axes of `leaf` are node axes and it is not an index field."""
    node_axes = [name for name, axis in collector.axes.items() if axis.kind is AxisKind.NODE]
    if leaf.axis not in node_axes or leaf.second_axis not in node_axes:
        raise ValueError(
            f"axes= assigns {leaf.name} to {(leaf.axis, leaf.second_axis)}, but only nodes form "
            f"pairs. The node axes are {node_axes}."
        )
    if leaf.targets:
        raise ValueError(
            f"{leaf.name} has a value per pair of nodes, so it gets no offsets. Remove it from "
            "index_fields=: an index that is local to its graph is already valid for dense arrays."
        )


def _find_feature(
    collector: AxisCollector, name: str, features: dict[Path, Leaf], option_name: str
) -> Leaf | None:
    """Returns the leaf that an option refers to, or `None` if it is absent and allowed to be.

    Args:
        collector: Holds the options.
        name: A key of the option: a dotted path or a suffix of one.
        features: The candidate leaves, by path.
        option_name: The option's name, for error messages.
    """
    may_be_absent = (
        collector.is_continuation
        or collector.options.is_excluded((name,))
        or collector.options.is_optional((name,))
    )
    if may_be_absent and not any(matches_path(name, path) for path in features):
        return None
    return features[resolve_path(name, features, option_name)]


def check_axis_spelling(collector: AxisCollector, leaf: Leaf, row_counts: list[int]) -> None:
    """Raises if a new axis in `axes=` is probably a misspelling of a standard axis.

    Args:
        collector: Holds the axes and the options.
        leaf: The first field on the new axis.
        row_counts: The row count of `leaf` in each element.
    """
    is_user_defined = leaf.axis in collector.options.axes.values()
    if collector.axes[leaf.axis].kind is not AxisKind.EXTRA or not is_user_defined:
        return
    standard_axes = [
        name for name, axis in collector.axes.items() if axis.kind is not AxisKind.EXTRA
    ]
    new_name = leaf.axis.lower()
    matches = difflib.get_close_matches(new_name, standard_axes, cutoff=_MIN_MISSPELLING_SIMILARITY)
    similar_axes = [
        name
        for name in matches
        if collector.rows_per_element.get(name) == row_counts or new_name in (name, f"{name}s")
    ]
    if similar_axes or leaf.axis.partition(".")[0] in SIZE_PARTS.values():
        raise ValueError(
            f"axes= assigns {leaf.name} to {leaf.axis!r}, which is too similar to the existing "
            f"axes {similar_axes or standard_axes}. Use one of those, or a different name for a "
            "new axis."
        )
