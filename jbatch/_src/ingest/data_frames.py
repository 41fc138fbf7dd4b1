"""Checks and converts the pandas, Polars and masked columns that loaders take as arrays."""

from typing import Any

import numpy as np


def check_no_missing_rows(name: str, column: Any, remedy: str) -> None:
    """Raises `ValueError` if `column` has a null or a masked entry. NaN in floats is a value.

    Args:
        name: The name of `column` in the error message.
        column: Any array-like value.
        remedy: The second sentence's ending, which says how to mark the rows after filling them.
    """
    if np.ma.isMaskedArray(column):
        is_missing = np.ma.getmask(column)
        kind = "masked entries"
        method = "filled"
    elif hasattr(column, "null_count") and hasattr(column, "is_null"):  # Polars or Arrow.
        is_missing = column.is_null()
        kind = "nulls"
        method = "fill_null"
    elif hasattr(getattr(column, "dtype", None), "na_value"):  # A nullable dtype of pandas.
        is_missing = column.isna()
        kind = "nulls"
        method = "fillna"
    else:
        return
    rows = np.atleast_1d(np.asarray(is_missing)).nonzero()[0]
    if len(rows):
        raise ValueError(
            f"{name} has {kind}, first in row {rows[0]}. Remove those rows, or fill them with "
            f"{name}.{method}(value){remedy}."
        )


def convert_item_column(name: str, column: Any) -> Any:
    """Returns a column of `ItemLoader` in a form that is indexed by position.

    A data frame is one column of `[G, C]`, for its `C` columns.

    Args:
        name: The name of `column` in error messages.
        column: Any value. One that is not a pandas object is returned as it is.

    Raises:
        ValueError: If a row is missing, or a data frame mixes kinds of dtype.
    """
    remedy = " and pass a mask of the filled rows as another column"
    is_pandas = hasattr(column, "iloc")
    if hasattr(column, "columns") and hasattr(column, "dtypes"):
        for key in column.columns:
            check_no_missing_rows(f"{name}[{key!r}]", column[key], remedy)
        arrays = [np.asarray(column[key]) for key in column.columns]
        if len({array.dtype.kind for array in arrays}) > 1:
            dtypes = dict(zip(column.columns, map(str, column.dtypes), strict=True))
            raise ValueError(
                f"{name} is a data frame with the dtypes {dtypes}, which one array cannot keep. "
                "Pass its columns separately, as in tuple(frame[name] for name in frame.columns)."
            )
        return np.stack(arrays, axis=1) if is_pandas else column
    check_no_missing_rows(name, column, remedy)
    if not is_pandas:
        return column
    array = np.asarray(column)
    return array.tolist() if array.dtype == object else array
