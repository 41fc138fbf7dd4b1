"""Records how a store derives from saved stores, so that it pickles by path.

A lineage has the form of a `__reduce__` value. It refers to no intermediate store, so it keeps
alive only the edited fields that the final store still has.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jbatch._src.columns.edges import EdgeEdit
from jbatch._src.store.editing import FieldEdit

# The value of `__reduce__`: a function and its arguments.
ReduceTuple = tuple[Callable[..., Any], tuple[Any, ...]]
# An edit of fields or of edges, or the ids of a subset.
Step = FieldEdit | EdgeEdit | slice | np.ndarray


def append_step(lineage: ReduceTuple, step: Step) -> ReduceTuple:
    """Returns the lineage of the store that results from applying `step` to that of `lineage`."""
    if isinstance(step, FieldEdit):
        lineage = _drop_values(lineage, step.names)
    if lineage[0] is not _rebuild_store:
        return _rebuild_store, (None, (lineage,), (step,))
    concatenate, sources, steps = lineage[1]
    return _rebuild_store, (concatenate, sources, (*steps, step))


def concatenate_lineages(
    concatenate: Callable[[list[Any]], Any], sources: Sequence[ReduceTuple]
) -> ReduceTuple:
    """Returns the lineage of `concatenate(stores)`, where `sources` recreate the `stores`."""
    return _rebuild_store, (concatenate, tuple(sources), ())


def _drop_values(lineage: ReduceTuple, names: frozenset[str]) -> ReduceTuple:
    """Returns `lineage` without the values that its edits gave to the fields in `names`."""
    if lineage[0] is not _rebuild_store:
        return lineage
    concatenate, sources, steps = lineage[1]
    sources = tuple(_drop_values(source, names) for source in sources)
    steps = tuple(
        step.drop_values(names) if isinstance(step, FieldEdit) else step for step in steps
    )
    return _rebuild_store, (concatenate, sources, steps)


def _rebuild_store(
    concatenate: Callable[[list[Any]], Any] | None,
    sources: tuple[ReduceTuple, ...],
    steps: tuple[Step, ...],
    store_cache: dict[int, Any] | None = None,
) -> Any:
    """Recreates a derived store.

    Args:
        concatenate: Combines the stores of `sources`, or `None` if there is one source.
        sources: The lineage of each input store.
        steps: The edits and subsets to apply to the combined store, in order.
        store_cache: The stores recreated so far, by the `id` of their lineage. Subsets of one
            saved store thus share its memory maps.
    """
    store_cache = {} if store_cache is None else store_cache
    for source in sources:
        if id(source) not in store_cache:
            function, arguments = source
            if function is _rebuild_store:
                arguments = (*arguments, store_cache)
            store_cache[id(source)] = function(*arguments)
    stores = [store_cache[id(source)] for source in sources]
    store = stores[0] if concatenate is None else concatenate(stores)
    for step in steps:
        is_edit = isinstance(step, FieldEdit | EdgeEdit)
        store = store._apply_edit(step) if is_edit else store[step]
    return store
