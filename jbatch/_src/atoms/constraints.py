"""Completes the label `move_mask` for structures that have no constraint."""

import numpy as np

from jbatch._src.store.store import Store


def fill_move_mask[S: Store](store: S) -> S:
    """Returns `store` with `nodes.move_mask` true where it is missing, or itself if it is nowhere.

    A missing label reads as zeros, which in `move_mask` would fix every atom of the structure.
    """
    columns = store.columns
    field = columns.schema.field_by_name.get("nodes.move_mask")
    if field is None or columns.get_presence(field).all():
        return store
    rows = np.ma.filled(store.field(field.name), True)
    # Only a masked array makes a field present in the examples that were missing it.
    return store.with_fields({field.name: np.ma.array(rows, mask=False)})
