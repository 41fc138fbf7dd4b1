"""Builds address tables for lists and streams of examples, without concatenating them first.

An example that the slow path, a `Reader`, has accepted becomes a template. The fast path, the
compiled `inspect_examples`, then accepts examples that match a template. Everything else takes
the slow path, which alone converts values and raises errors, so both paths give the same result.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from jbatch._src.columns.columns import Columns, ExampleIds
from jbatch._src.columns.combining import conform_to_schema
from jbatch._src.columns.strings import decode_record
from jbatch._src.core.dtypes import is_extension, is_wide_integer
from jbatch._src.core.schema import Field, Schema
from jbatch._src.formats.flattening import Flattener, make_flattener
from jbatch._src.formats.snapshots import copy_example, is_materialized
from jbatch._src.gather.address_table import AddressTable, get_source_encoding
from jbatch._src.gather.memory_pool import allocate_block
from jbatch._src.ingest.null_fields import add_null_fields
from jbatch._src.ingest.options import ReadOptions
from jbatch._src.ingest.reader import Reader, read_single_examples
from jbatch._src.kernel.inspection import (
    ARENA_FULL,
    LEAF,
    LeafCheck,
    can_read_structs,
    inspect_examples,
)
from jbatch._src.kernel.program import SOURCE

# The exceptions that a flattener raises for an example with a different structure.
_MISMATCH_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RuntimeError)
_ARENA_BYTES = 2**21
_MAX_TEMPLATES = 4


def _select_leaf_check(array: np.ndarray, field: Field | None) -> LeafCheck | None:
    """Returns the check for leaves like `array`, or `None` if the fast path cannot validate them.

    Args:
        array: A leaf of an example that the slow path has accepted.
        field: The leaf's field, or `None` if the leaf is the size of an axis.
    """
    if not array.ndim or array.shape[1:] != (field.shape if field else ()):
        return None
    is_index_dtype = array.dtype in (np.int32, np.int64)
    if field is None:
        return LeafCheck.SIZE if is_index_dtype else None
    if field.second_axis:
        return None
    if field.targets:
        return LeafCheck.INDEX if is_index_dtype and len(field.targets) == 1 else None
    # Other dtypes have parameters or bounds that `inspect_examples` does not compare.
    is_simple_dtype = array.dtype.kind in "biufc" or is_extension(array.dtype)
    if not is_simple_dtype or array.dtype != field.dtype or field.dtype == np.uint64:
        return None
    if field.optional and array.dtype.kind not in "biu":
        return LeafCheck.NOT_NAN if array.dtype in (np.float32, np.float64) else None
    return LeafCheck.FITS_INT32 if is_wide_integer(field.dtype) else LeafCheck.NONE


class _Template:
    """The structure, dtypes and row shapes of one example, against which others are validated.

    Args:
        schema: The schema under which `example` was read.
        flattener: Returns the leaves of examples with the structure of `example`.
        example: An example that the slow path has accepted.
        options: The options under which `example` was read.

    Attributes:
        leaf_count: The number of leaves in an example.
        flatten: Returns the converted leaves of one example.
        string_positions: The index of each string field among the leaves, by name.
        leaves: `LEAF[L]`, the checks for `inspect_examples`.

    Raises:
        ValueError: If `example` needs more conversion than `flattener` does.
    """

    def __init__(
        self, schema: Schema, flattener: Flattener, example: Any, options: ReadOptions
    ) -> None:
        self.schema = schema
        self.leaf_count = len(flattener.names)
        self._flatten_raw = flattener.flatten
        self._converters = flattener.converters
        self.flatten = self._flatten_and_convert if self._converters else self._flatten_raw
        self.string_positions: dict[str, int] = {}
        self._prototypes: list[object] = []  # Keeps the objects that `leaves` points to alive.

        field_names = list(schema.field_by_name)
        axis_indices = schema.axis_index_by_name
        example_axis = schema.axes[-1].name
        sized_axes = {example_axis}
        leaves = []
        named_values = zip(flattener.names, self.flatten(example), strict=True)
        for position, (name, value) in enumerate(named_values):
            field = schema.field_by_name.get(name)
            if field is None and name not in axis_indices:
                if options.is_excluded((name,)) or not options.is_included((name,)):
                    continue
                if type(value) is not str:
                    raise ValueError(f"{name} is neither a field nor a string.")
                self.string_positions[name] = position
                leaves.append((position, self._add_prototype(""), LeafCheck.STRING, 0, 0, -1, 0, 0))
                continue
            if not isinstance(value, np.ndarray) or np.ma.isMaskedArray(value):
                raise ValueError(f"{name} is not a plain numpy array.")
            check = _select_leaf_check(value, field)
            if check is None:
                raise ValueError(f"{name} has a shape or dtype that needs the slow path.")
            if field is None:
                axes = (axis_indices[example_axis], axis_indices[name])
                source = (-1, 0)
                sized_axes.add(name)
            else:
                target = field.targets[0] if field.targets else field.axis
                axes = (axis_indices[field.axis], axis_indices[target])
                source = (field_names.index(name), get_source_encoding(value.dtype, field))
                sized_axes.add(field.axis)
            prototype_address = self._add_prototype(value[:0].copy())
            leaves.append((position, prototype_address, check, *axes, *source, value.itemsize))

        if sized_axes != axis_indices.keys():
            raise ValueError("The leaves do not determine the size of every axis.")
        for field in schema.fields:
            if field.name not in flattener.names and (field.targets or not field.optional):
                raise ValueError(f"{field.name} is missing.")
        # Sorted by check, so that an axis's size is known before indices into it are validated.
        self.leaves = np.array(sorted(leaves, key=lambda leaf: leaf[2]), LEAF)

    def _add_prototype(self, prototype: object) -> int:
        """Keeps `prototype` alive, and returns its address."""
        self._prototypes.append(prototype)
        return id(prototype)

    def _flatten_and_convert(self, example: Any) -> list[Any]:
        values = self._flatten_raw(example)
        for position, convert in self._converters:
            values[position] = convert(values[position])
        return values

    def match_examples(self, examples: Sequence[Any]) -> AddressTable | None:
        """Returns a table that refers to `examples` in place, or `None` unless all match."""
        leaf_count = self.leaf_count
        try:
            values = list(chain.from_iterable(map(self._flatten_raw, examples)))
            for position, convert in self._converters:
                values[position::leaf_count] = map(convert, values[position::leaf_count])
        except _MISMATCH_ERRORS:
            return None
        counts, sources = _allocate_tables(self.schema, len(examples))
        tables = id(self.leaves), id(counts), id(sources)
        if inspect_examples.call(id(values), leaf_count, 0, len(examples), *tables, 0, 0):
            return None
        return AddressTable.from_separate_arrays(self.schema, values, sources, counts)


def _allocate_tables(schema: Schema, example_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `counts` and `sources` tables of `inspect_examples`."""
    counts = np.empty((example_count, len(schema.axes)), np.int32)
    return counts, np.zeros((example_count, len(schema.fields)), SOURCE)


class CachedReader:
    """Reads examples into address tables, caching templates between calls.

    Args:
        reader: The reader for the slow path.
        schema: The schema that all inputs must have, each input being a single example. With
            `None`, each call infers its own schema, and a template is cached only for a format
            whose interpretation does not depend on the sizes in the list.
        for_jax: Whether to raise for integers that would overflow in JAX.
        rounds_floats: Whether floats may be rounded to the narrower float dtype of `schema`.
    """

    def __init__(
        self,
        reader: Reader,
        schema: Schema | None = None,
        for_jax: bool = True,
        rounds_floats: bool = False,
    ) -> None:
        self.reader = reader
        self.schema = schema
        self._for_jax = for_jax
        self._rounds_floats = rounds_floats
        self._templates: list[_Template] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedReader, (self.reader, self.schema, self._for_jax, self._rounds_floats)

    def read(self, examples: Sequence[Any], example_ids: ExampleIds | None = None) -> AddressTable:
        """Returns the table for a list of examples. Errors identify them by `example_ids`."""
        return self._read_with_origin(examples, example_ids)[0]

    def read_with_strings(
        self, examples: Sequence[Any]
    ) -> tuple[AddressTable, dict[str, list[Any]]]:
        """Returns the table for a list of examples, and the values of each string field."""
        table, origin = self._read_with_origin(examples, None)
        if isinstance(origin, _Template):
            values: Any = table.owner
            return table, {
                name: values[position :: origin.leaf_count]
                for name, position in origin.string_positions.items()
            }
        if not origin.has_strings:
            return table, {}
        records = [decode_record(origin.get_string_record(index)) for index in range(len(origin))]
        return table, {name: [record[name] for record in records] for name in records[0]}

    def _read_with_origin(
        self, examples: Sequence[Any], example_ids: ExampleIds | None
    ) -> tuple[AddressTable, _Template | Columns]:
        """Returns the table, and the template that matched or the columns from the slow path."""
        for template in self._templates if examples else ():
            table = template.match_examples(examples)
            if table is not None:
                return table, template
        if example_ids is None:
            example_ids = range(len(examples))
        columns = self._read_slow_path(examples, example_ids)
        return AddressTable.from_columns(columns), columns

    def _read_slow_path(self, examples: Sequence[Any], example_ids: ExampleIds) -> Columns:
        if self.schema is None:
            field_log = self.reader.options.field_log
            field_log.start_dataset()
            columns = add_null_fields(self.reader.read(examples, example_ids), field_log)
        elif examples:
            columns = read_single_examples(self.reader, examples, example_ids)
        else:
            return Columns.create_empty(self.schema)
        if self._for_jax:
            columns.check_device_values(example_ids if len(example_ids) == len(columns) else None)
        if self.schema is not None:
            columns = conform_to_schema(columns, self.schema, example_ids, self._rounds_floats)
        if examples and (self.schema is not None or isinstance(examples[0], tuple)):
            self.add_template(examples[0], columns.schema)
        return columns

    def add_template(self, example: Any, schema: Schema) -> None:
        """Caches a template for an example read under `schema`, if the fast path supports it."""
        for template in self._templates:
            if template.schema == schema and template.match_examples([example]):
                return
        if not can_read_structs():
            return
        try:
            flattener = make_flattener(example, schema)
            if flattener:
                template = _Template(schema, flattener, example, self.reader.options)
                self._templates = [template, *self._templates[: _MAX_TEMPLATES - 1]]
        except _MISMATCH_ERRORS:
            pass

    def read_iterable(self, examples: Iterable[Any], example_ids: ExampleIds) -> AddressTable:
        """Returns the table for up to `len(example_ids)` of `examples`.

        Each example is copied before the next is requested, since the producer may reuse buffers.
        """
        assert self.schema is not None
        if is_materialized(examples):
            example_list = list(examples)
            return self.read(example_list, example_ids[: len(example_list)])
        table, unmatched = self.copy_matching(examples, len(example_ids))
        if not unmatched:
            return table
        rows = list(unmatched)
        columns = self._read_slow_path([*unmatched.values()], [example_ids[row] for row in rows])
        unmatched_table = AddressTable.from_columns(columns)
        table.counts[rows] = unmatched_table.counts
        table.sources[rows] = unmatched_table.get_example_sources()
        return table._replace(owner=(table.owner, unmatched_table.owner))

    def copy_matching(
        self, examples: Iterable[Any], max_count: int
    ) -> tuple[AddressTable, dict[int, Any]]:
        """Copies up to `max_count` examples, and those that match a template into arenas.

        Returns:
            A table with a row for every example, and a copy of each unmatched example by row.
            The table's rows for the unmatched examples are uninitialised.
        """
        assert self.schema is not None
        counts, sources = _allocate_tables(self.schema, max_count)
        arenas: list[np.ndarray] = []
        unmatched: dict[int, Any] = {}
        # An empty arena at a non-zero address, so that the first copy allocates a real one.
        arena_cursor = 1
        arena_end = 1
        counts_id = id(counts)
        sources_id = id(sources)
        matchers = [
            (template.flatten, template.leaf_count, id(template.leaves))
            for template in self._templates
        ]
        row = -1
        for row, example in zip(range(max_count), examples, strict=False):
            for flatten, leaf_count, leaves_id in matchers:
                try:
                    values = flatten(example)
                except _MISMATCH_ERRORS:
                    continue
                result = inspect_examples.call(
                    id(values), leaf_count, row, row + 1,
                    leaves_id, counts_id, sources_id, arena_cursor, arena_end,
                )  # fmt: skip
                if result == ARENA_FULL:
                    example_bytes = sum([getattr(value, "nbytes", 0) + 8 for value in values])
                    arena = allocate_block(max(example_bytes, _ARENA_BYTES))
                    arenas.append(arena)
                    arena_cursor = arena.ctypes.data
                    arena_end = arena_cursor + len(arena)
                    result = inspect_examples.call(
                        id(values), leaf_count, row, row + 1,
                        leaves_id, counts_id, sources_id, arena_cursor, arena_end,
                    )  # fmt: skip
                if result > 0:
                    arena_cursor = result
                    break
                sources[row] = 0
            else:
                unmatched[row] = copy_example(example)
        table = AddressTable.from_separate_arrays(
            self.schema, arenas, sources[: row + 1], counts[: row + 1]
        )
        return table, unmatched
