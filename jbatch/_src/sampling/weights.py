"""Validates sampling weights, and computes weights that balance classes."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike


def check_weights(
    weights: ArrayLike, count: int, name: str = "weights", element_name: str = "example"
) -> np.ndarray:
    """Returns a read-only `float64[count]` copy: finite, non-negative, and not all zero.

    Args:
        weights: `[count]` or `[count, 1]`, the real numbers to validate.
        count: The expected number of weights.
        name: The parameter's name, for error messages.
        element_name: What each weight applies to, for error messages.
    """
    array = np.asarray(weights)
    if np.ma.is_masked(weights):
        raise ValueError(f"{name} has masked entries. Use {name}.filled(0) to exclude them.")
    if array.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"{name} must hold one number per {element_name}, in shape ({count},), "
            f"not {array.shape}."
        )
    if array.dtype.kind in "USc":
        raise TypeError(f"{name} must be real numbers, not {array.dtype}.")
    values = array.astype(np.float64).ravel()
    is_valid = np.isfinite(values) & (values >= 0)
    if not is_valid.all():
        index = is_valid.argmin()
        raise ValueError(
            f"{name}[{index}] is {values[index]}, but {name} must be finite and non-negative."
        )
    if not values.any():
        raise ValueError(f"{name} are all zero, so there is nothing to sample. Make one positive.")
    values.setflags(write=False)
    return values


def balanced_weights(
    labels: ArrayLike,
    shares: ArrayLike | Mapping[object, float] | None = None,
    *,
    sizes: ArrayLike | None = None,
) -> np.ndarray:
    """Returns sampling weights under which each label is a given share of the samples.

    Args:
        labels: `[G]` or `[G, 1]`: a class for each example, as a number, bool or string.
        shares: One number per label, in sorted order or as a dict by label. Only their
            ratios matter. The default is equal shares.
        sizes: `[G]`, the tokens or atoms of each example, such as `store.sizes["n_token"]`. The
            shares are then those of all sampled tokens or atoms. Examples of one label still
            have equal weights.

    Returns:
        `float64[G]`, with a mean of 1.

    Examples:
        >>> jbatch.balanced_weights([0, 0, 0, 0, 1])
        array([0.625, 0.625, 0.625, 0.625, 2.5  ])
        >>> jbatch.balanced_weights(["b", "a", "b", "b"], shares={"a": 1, "b": 3})
        array([1., 1., 1., 1.])
        >>> jbatch.balanced_weights([0, 1], sizes=[30, 10])
        array([0.5, 1.5])
    """
    column = np.asarray(labels)
    if not column.ndim or not column.size or column.size != len(column):
        raise ValueError(
            f"labels must hold one label per example, in shape (G,) or (G, 1), not "
            f"{column.shape}. For one-hot rows, pass labels.argmax(1)."
        )
    column = column.ravel()
    is_missing = (column != column) | np.ravel(np.ma.getmask(labels))
    if column.dtype == object:
        is_missing |= [label is None for label in column]
    if is_missing.any():
        raise ValueError(
            f"labels[{is_missing.argmax()}] is NaN or masked, or None. Give every example a label."
        )
    classes, class_indices, counts = np.unique(column, return_inverse=True, return_counts=True)
    if isinstance(shares, Mapping):
        class_labels = classes.tolist()
        missing_labels = [label for label in class_labels if label not in shares]
        if missing_labels:
            raise ValueError(
                f"shares is missing the label {missing_labels[0]!r}. Use 0 to exclude it."
            )
        unknown_labels = [label for label in shares.keys() - class_labels if shares[label]]
        if unknown_labels:
            raise ValueError(
                f"shares has the label {unknown_labels[0]!r}, but no example does. Remove it."
            )
        shares = [shares[label] for label in class_labels]
    if shares is None:
        shares = np.ones(len(classes))
    class_shares = check_weights(shares, len(classes), "shares", "label")
    if sizes is None:
        class_weights = class_shares / class_shares.sum() * len(column) / counts
        return class_weights[class_indices]
    class_sizes = np.bincount(class_indices, check_weights(sizes, len(column), "sizes"))
    is_unreachable = (class_sizes == 0) & (class_shares > 0)
    if is_unreachable.any():
        raise ValueError(
            f"The sizes of the label {classes.tolist()[is_unreachable.argmax()]!r} are all zero, "
            "so it cannot have a share of them. Give it a share of 0."
        )
    weights = (class_shares / np.where(class_sizes > 0, class_sizes, 1))[class_indices]
    return weights / weights.mean()
