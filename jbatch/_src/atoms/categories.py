"""Rejoins a label of category names, some of which were read as integers."""

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.columns.strings import Strings, decode_record
from jbatch._src.core.axes import GRAPHS
from jbatch._src.core.schema import Field
from jbatch._src.store.editing import replace_strings
from jbatch._src.store.store import Store

# The lowercase spellings of a missing number.
_PLACEHOLDERS = frozenset(["", "-", "?", "n/a", "na", "nan", "none", "null", "unknown"])


def convert_categories_to_text[S: Store](store: S) -> S:
    """Returns `store` with each label such as `a`, `b`, `1` as text, or itself if there is none.

    Extended XYZ has no types, so each value is parsed by itself. One distinct text among integers
    may stand for a missing number, as `failed` would. Two or more are the names of categories.
    """
    columns = store.columns
    fields = [field for field in columns.schema.fields if _is_category(columns, field)]
    if not fields:
        return store
    records = columns.decode_strings()
    for field in fields:
        values = columns.get_values(field)
        for index in np.flatnonzero(columns.get_presence(field)):
            records[index][field.name] = str(values[index])
    remaining = store.with_fields(dict.fromkeys(field.name for field in fields))
    return type(store)(replace_strings(remaining.columns, Strings.encode(records)))


def _is_category(columns: Columns, field: Field) -> bool:
    """Returns whether `field` is an integer per graph, or else one of several texts."""
    is_integer = field.axis == GRAPHS.name and field.dtype.kind == "i" and not field.shape
    if not (is_integer and field.optional and columns.has_strings):
        return False
    texts = set()
    for index in np.flatnonzero(~columns.get_presence(field)).tolist():
        text = decode_record(columns.get_string_record(index)).get(field.name)
        if isinstance(text, str) and text.lower() not in _PLACEHOLDERS:
            texts.add(text)
            if len(texts) > 1:
                return True
    return False
