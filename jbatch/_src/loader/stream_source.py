"""Iterates over the source of a stream, and saves and restores the source's own state."""

import base64
import json
import sys
from collections.abc import Iterable, Iterator, Sized
from itertools import chain, cycle, islice
from typing import Any

from jbatch._src.formats.arrow.hugging_face import discard_loaded_state
from jbatch._src.formats.arrow.sources import is_hugging_face_dataset, is_table
from jbatch._src.formats.snapshots import iterate_examples
from jbatch._src.loader.protocols import Json

# The packages whose datasets are recognised by class name, so that none has to be imported.
_STREAMING_CLASSES = {
    ("datasets", "IterableDataset"),
    ("datasets", "IterableColumn"),
    ("grain", "IterDataset"),
    ("grain", "DatasetIterator"),
    ("grain", "DataLoader"),
    ("grain", "DataLoaderIterator"),
    ("torch", "IterableDataset"),
}


def _list_base_classes(source: object) -> set[tuple[str, str]]:
    """Returns the top-level package and the name of each class of `source`."""
    return {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(source).__mro__}


def is_streaming(source: object) -> bool:
    """Returns, without reading `source`, whether it is a dataset that may be endless."""
    classes = _list_base_classes(source)
    if isinstance(source, Sized):
        # That is the length after `repeat()`.
        return ("grain", "MapDataset") in classes and len(source) == sys.maxsize
    return type(source) is cycle or not classes.isdisjoint(_STREAMING_CLASSES)


def check_not_streaming(source: object, loader_name: str, stream_name: str, remedy: str) -> None:
    """Raises `TypeError`, without reading `source`, if it is a dataset that may be endless.

    Args:
        source: The first argument of a loader.
        loader_name: The class of that loader.
        stream_name: The class of the stream that takes its place.
        remedy: The function that stores a finite dataset.
    """
    if is_streaming(source):
        raise TypeError(
            f"{loader_name} reads all examples in advance, but this {type(source).__name__} is a "
            f"stream that may be endless. Use jbatch.{stream_name}. If it is finite, {remedy} "
            "stores it."
        )


def check_not_table(source: object, loader_name: str, store_name: str) -> None:
    """Raises `TypeError` if `source`, the first argument of a stream, is read by column."""
    if is_table(source) and not is_hugging_face_dataset(source):
        raise TypeError(
            f"A table has a length. Pass it to {loader_name} or {store_name}.from_arrow."
        )


class SourceCursor:
    """One iteration over the source of a stream.

    Args:
        source: An iterable, or a dataset with random access.
        origin: If `source` is an iterator with a state, the state at which the stream starts.

    Attributes:
        examples: The iterator. `seek` and `rewind` may replace it.
        origin: The state of `source` before its first example if it is an iterator, or `None`.
        is_hugging_face: Whether `source` is an `IterableDataset`, whose state may be inexact.
    """

    def __init__(self, source: Iterable[Any], origin: Json | None = None) -> None:
        self._source: Any = source
        self.is_hugging_face = ("datasets", "IterableDataset") in _list_base_classes(source)
        self.examples: Any = iterate_examples(source)
        is_iterator = isinstance(source, Iterator)
        if is_iterator and origin is not None:
            self.seek(origin)
        self.origin = self.get_state() if is_iterator else None

    def get_state(self) -> Json | None:
        """Returns the source's own state, or `None` if it has none that JSON can represent."""
        if self.is_hugging_face:
            return _encode_state(self._source.state_dict())
        return _encode_state(self.examples.get_state()) if has_state(self.examples) else None

    def seek(self, state: Json) -> bool:
        """Moves to `state`, a result of `get_state`. Returns whether the source accepted it."""
        if self.is_hugging_face:
            state_dict = _decode_state(state)
            if state_dict["epoch"] != self._source.epoch:
                return False  # Loading it would undo the caller's `set_epoch`.
            self._source.load_state_dict(state_dict)
            examples = iter(self._source)
            self.examples = chain(list(islice(examples, 1)), examples)
            discard_loaded_state(self._source)
            return True
        if has_state(self.examples):
            self.examples.set_state(_decode_state(state))
            return True
        return False

    def rewind(self) -> None:
        """Moves to the first example of a source that is not an iterator."""
        self.examples = iterate_examples(self._source)


def has_state(examples: object) -> bool:
    """Returns whether `examples` has `get_state` and `set_state`, as Grain's iterators do."""
    return hasattr(examples, "get_state") and hasattr(examples, "set_state")


def _encode_state(state: object) -> Json | None:
    if isinstance(state, bytes):
        return {"bytes": base64.b64encode(state).decode()}
    try:
        parsed = json.loads(json.dumps(state))
    except (TypeError, ValueError):
        return None
    return {"json": parsed} if parsed == state else None


def _decode_state(state: Json) -> Any:
    if "bytes" in state:
        return base64.b64decode(str(state["bytes"]))
    return json.loads(json.dumps(state["json"]))  # A source may modify the state that it is given.
