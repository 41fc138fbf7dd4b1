"""Converts pandas' and Python's dates and times to `datetime64` in UTC."""

import datetime
from typing import Any

import numpy as np

from jbatch._src.ingest.values import to_numpy


def to_time_array(times: Any) -> np.ndarray:
    """Returns `to_numpy(times)`, with dates and timestamps as `datetime64` in UTC.

    A timestamp without a time zone keeps its value, and `None` among timestamps becomes NaT.
    """
    if getattr(getattr(times, "dtype", None), "tz", None) is not None:  # A pandas column.
        return np.asarray(times, times.dtype.base)
    array = to_numpy(times)
    if array.dtype != object:
        return array
    if not all(isinstance(item, datetime.date | np.datetime64 | None) for item in array.flat):
        return array
    return np.array(list(map(_to_datetime64, array.flat))).reshape(array.shape)


def _to_datetime64(time: Any) -> np.datetime64:
    if time is None:
        return np.datetime64("NaT", "s")
    if hasattr(time, "to_datetime64"):  # A pandas Timestamp, which may have nanoseconds.
        return time.to_datetime64()
    if isinstance(time, datetime.datetime) and time.utcoffset() is not None:
        time = time.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(time)
