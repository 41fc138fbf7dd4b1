"""A dataset of sequences."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.core.axes import SEQUENCES
from jbatch._src.formats.arrow.sources import is_table, to_table_source
from jbatch._src.formats.sequence_sides import (
    SideOptions,
    get_side_axis_name,
    infer_sides,
    make_side_axes,
)
from jbatch._src.formats.sequences import (
    SequenceExample,
    SequenceReader,
    SequenceWithGlobals,
    read_token_arrays,
    to_sequence_collection,
)
from jbatch._src.formats.snapshots import is_materialized, iterate_examples
from jbatch._src.ingest.leaves import is_rows
from jbatch._src.ingest.options import Axes, ReadOptions, Target, to_name_tuple
from jbatch._src.store.store import PathLike, Store


class SequenceStore(Store):
    """A dataset of sequences, validated once and stored as one array per field.

    `store[i]` has `.tokens` and `.globals`. `store[ids]` is a subset that shares the data.
    If the examples have sides, such as source and target, `.tokens` is a dict by side.

    Examples:
        >>> store = jbatch.SequenceStore.from_sequences([[5, 6], [7]], globals=[0, 1])
        >>> store[0].tokens, store[1].globals, store.sizes["n_token"]
        (array([5, 6]), array([1]), array([2, 1], dtype=int32))
        >>> pairs = [{"source": [5, 6], "target": [7], "label": 1}]
        >>> jbatch.SequenceStore.from_sequences(pairs, sides=["source", "target"]).sizes
        {'n_token.source': array([2], dtype=int32), 'n_token.target': array([1], dtype=int32)}
    """

    _example_class = SequenceExample
    _reader_class = SequenceReader

    @property
    def sides(self) -> tuple[str, ...]:
        """The sorted names of the sides. Empty if all fields of an example share one length."""
        return tuple(infer_sides(self.columns.schema.fields))

    @property
    def sizes(self) -> dict[str, np.ndarray]:
        """A read-only `int32[G]` of lengths: `"n_token"`, or `"n_token.<side>"` for each side."""
        sizes = self.columns.sizes
        sides = infer_sides(self.columns.schema.fields)
        return {get_side_axis_name(side): sizes[axis] for side, axis in sides.items()} or sizes

    @classmethod
    def from_sequences(
        cls,
        sequences: Iterable[Any],
        *,
        globals: Any = None,
        sides: Sequence[str] | None = None,
        axes: Mapping[str, str] | None = None,
        exclude_keys: Sequence[str] | None = None,
        optional: Sequence[str] | None = None,
    ) -> Self:
        """Copies sequences into a store.

        Args:
            sequences: Each an array or list of `[T, ...]`, or a dict of such fields, in which a
                scalar is a value per sequence. Or a dict of such columns, as from a tokenizer.
            globals: A pytree of `[G, ...]`, with a row for each sequence; or an iterable with
                a value or a dict for each.
            sides: The keys that each hold a sequence with a length of its own. Any other key
                holds a value per example. In a dict of columns, a side may be a store.
            axes: `"n_sequence"` for each key that holds one vector for the whole sequence, as in
                `{"labels": "n_sequence"}`. Like a scalar, it goes to `globals`.
            exclude_keys: The names of the fields to omit.
            optional: The fields that a sequence may be missing. See `GraphStore.from_graphs`.
        """
        options = make_read_options(sequences, sides, axes, exclude_keys, optional)
        return cls._read_examples(
            _zip_with_globals(to_sequence_collection(sequences), globals), options
        )

    @classmethod
    def write(
        cls,
        path: PathLike,
        sequences: Iterable[Any],
        *,
        globals: Any = None,
        sides: Sequence[str] | None = None,
        axes: Mapping[str, str] | None = None,
        exclude_keys: Sequence[str] | None = None,
        optional: Sequence[str] | None = None,
    ) -> Self:
        """Writes sequences to the directory `path` in bounded memory, and opens the store.

        The other arguments are those of `from_sequences`.
        """
        options = make_read_options(sequences, sides, axes, exclude_keys, optional)
        return cls._write_examples(
            path, _zip_with_globals(to_sequence_collection(sequences), globals), options
        )

    @classmethod
    def from_arrow(
        cls,
        source: Any,
        *,
        path: PathLike | None = None,
        sides: Sequence[str] | None = None,
        axes: Mapping[str, str] | None = None,
        exclude_keys: Sequence[str] | None = None,
        optional: Sequence[str] | None = None,
    ) -> Self:
        """Reads a table with a row per sequence. Lists are tokens, and scalars are globals.

        `GraphStore.from_arrow` describes `source` and `path`, and `from_sequences` the others.

        Examples:
            >>> import pyarrow as pa
            >>> table = pa.table({"ids": [[5, 6], [7]], "label": [0, 1]})
            >>> jbatch.SequenceStore.from_arrow(table)[0]
            SequenceExample(tokens={'ids': array([5, 6])}, globals={'label': array([0])})
            >>> table = pa.table({"source": [[5, 6]], "target": [[7]]})
            >>> jbatch.SequenceStore.from_arrow(table, sides=["source", "target"]).sides
            ('source', 'target')
        """
        options = make_read_options(source, sides, axes, exclude_keys, optional)
        source = to_table_source(source)
        return (
            cls._read_examples(source, options)
            if path is None
            else cls._write_examples(path, source, options)
        )

    @classmethod
    def from_arrays(
        cls,
        *,
        lengths: ArrayLike | Mapping[str, ArrayLike],
        tokens: Any,
        globals: Any = None,
        optional: Sequence[str] | None = None,
    ) -> Self:
        """Copies sequences that are already concatenated into a store.

        Args:
            lengths: `int[G]`, the number of tokens in each sequence, or a dict of them by side.
            tokens: A pytree of `[sum(lengths), ...]`, or a dict of them by side.
            globals: A pytree of `[G, ...]`.
            optional: Fields that are absent from the sequences in which they are all NaN.
        """
        options = ReadOptions.from_keywords(optional=optional)
        return cls(read_token_arrays(lengths, tokens, globals, options))

    def with_fields(
        self,
        fields: Mapping[str, ArrayLike | None],
        *,
        axes: Mapping[str, Axes] | None = None,
        index_fields: Mapping[str, Target] | None = None,
        optional: Sequence[str] | None = None,
    ) -> Self:
        """Returns a store with fields added, replaced or removed. See `GraphStore.with_fields`.

        A field under `"tokens.<side>"` has a row for each token of that side.
        """
        side_axes = {
            name: axis
            for side, axis in infer_sides(self.columns.schema.fields).items()
            for name in fields
            if name.startswith(f"tokens.{side}.") and fields[name] is not None
        }
        axes = {**side_axes, **(axes or {})}
        return super().with_fields(fields, axes=axes, index_fields=index_fields, optional=optional)


def make_read_options(
    sequences: object,
    sides: Sequence[str] | None,
    axes: Mapping[str, str] | None,
    exclude_keys: Sequence[str] | None,
    optional: Sequence[str] | None,
) -> ReadOptions:
    """Validates the options. Sides that a store already has are omitted, to avoid copying it."""
    side_names = to_name_tuple(sides)
    if isinstance(sequences, Store):
        stored_sides = infer_sides(sequences.columns.schema.fields)
        if stored_sides == make_side_axes(side_names):
            side_names = ()
    axes = {} if axes is None else axes
    if not isinstance(axes, Mapping) or any(axis != SEQUENCES.name for axis in axes.values()):
        raise ValueError(
            f"axes= must be a dict such as {{'labels': {SEQUENCES.name!r}}}, got {axes!r}."
        )
    return SideOptions(
        dict(axes),
        excluded=to_name_tuple(exclude_keys),
        optional=to_name_tuple(optional),
        sides=side_names,
    )


def _zip_with_globals(sequences: Any, globals: Any) -> Any:
    """Pairs each sequence with its row of `globals`. With `None`, returns `sequences`."""
    if globals is None:
        return sequences
    if is_table(sequences):
        raise TypeError("globals= cannot be used with a table. Add the values as a column.")
    structure: Any
    columns, structure = jax.tree.flatten(_convert_to_dicts(globals), is_leaf=is_rows)
    columns = [[column] if np.isscalar(column) else column for column in columns]
    lengths = [len(column) for column in columns if isinstance(column, Sized)]
    if isinstance(sequences, Sized) and set(lengths) - {len(sequences)}:
        raise ValueError(f"globals has {lengths} rows, but there are {len(sequences)} sequences.")

    def iterate_pairs() -> Iterator[SequenceWithGlobals]:
        sentinel = object()
        iterators = [iterate_examples(column) for column in columns]
        count = 0
        for count, sequence in enumerate(iterate_examples(sequences), 1):
            row = [next(iterator, sentinel) for iterator in iterators]
            if any(value is sentinel for value in row):
                raise ValueError(f"globals has {count - 1} rows, but there are more sequences.")
            yield SequenceWithGlobals(sequence, structure.unflatten(row))
        if any(next(iterator, sentinel) is not sentinel for iterator in iterators):
            raise ValueError(f"globals has more rows, but there are {count} sequences.")

    if is_materialized(sequences) and all(map(is_materialized, columns)):
        return list(iterate_pairs())
    return iterate_pairs()


def _convert_to_dicts(tree: Any) -> Any:
    """Replaces nested mappings by plain dicts, which JAX treats as pytree nodes."""
    if not isinstance(tree, Mapping):
        return tree
    return {key: _convert_to_dicts(subtree) for key, subtree in tree.items()}
