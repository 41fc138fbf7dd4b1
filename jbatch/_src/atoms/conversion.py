"""Converts structures, files and databases to a store, in chunks of bounded size."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jraph import GraphsTuple

from jbatch._src.atoms.categories import convert_categories_to_text
from jbatch._src.atoms.constraints import fill_move_mask
from jbatch._src.atoms.databases import RowRange, RowReader, convert_row, get_database_path
from jbatch._src.atoms.files import read_file
from jbatch._src.atoms.frames import FrameChunk, FrameReader
from jbatch._src.atoms.labels import LabelledChunk, LabelTracker, list_label_paths
from jbatch._src.atoms.xyz import XyzFrame
from jbatch._src.columns.columns import Columns
from jbatch._src.core.validation import check_integer
from jbatch._src.formats.snapshots import iterate_examples
from jbatch._src.store.mapping import run_jobs
from jbatch._src.store.store import PathLike, Store
from jbatch._src.store.writing import split_into_chunks

if TYPE_CHECKING:
    from ase import Atoms
    from ase.db.core import Database
    from ase.db.row import AtomsRow

    Source = Atoms | AtomsRow | Database | PathLike

# A frame that has been copied, or frames that are still to be parsed.
type _Item = GraphsTuple | XyzFrame | RowRange
# The index of the first frame in a chunk, and the chunk's contents.
type _Task = tuple[int, list[_Item]]
# At 50 edges per atom, the edges of a chunk take 32 MB.
_CHUNK_ATOMS = 2**15
_CHUNK_FRAMES = 512


def convert_frames[S: Store](
    store_class: type[S],
    frames: Source | Iterable[Source],
    reader: FrameReader,
    job: Callable[[FrameChunk], Iterable[Columns]],
    workers: int,
    path: PathLike | None,
) -> S:
    """Returns a store of `frames`.

    Args:
        store_class: The class of the result.
        frames: The argument of `GraphStore.from_atoms`.
        reader: Copies each frame to a graph without edges.
        job: Converts a chunk of those graphs to columns.
        workers: The number of processes that parse frames and run `job`, or 0 for this process.
        path: The output directory, or `None` for a store in memory.
    """
    from ase import Atoms

    workers = check_integer("workers", workers, 0)
    is_atoms_list = isinstance(frames, list | tuple) and frames and isinstance(frames[0], Atoms)
    frame_count = len(frames) if is_atoms_list else None  # type: ignore[arg-type]  # A list or a tuple.
    splitter = _TaskSplitter(reader)
    tracker = LabelTracker(reader.options)
    parse_job = _ParseJob(reader, job)
    with closing(parse_job.row_reader), splitter.annotate_errors():
        # LMDB allows one connection per process, and the next path may name the same file.
        tasks = splitter.iterate_tasks(frames, on_open=parse_job.row_reader.close)
        chunks = tracker.track_chunks(run_jobs(parse_job, tasks, workers, frame_count))
        store = store_class._from_chunks(chunks, path)
    masked_labels = tracker.mask_booleans(store)
    edited = convert_categories_to_text(
        store.with_fields(masked_labels) if masked_labels else store
    )
    edited = fill_move_mask(edited)
    if edited is store or not path:
        return edited
    return store_class._from_chunks(split_into_chunks(edited.columns), path)


@dataclass(frozen=True)
class _ParseJob:
    """A job for `run_jobs` that parses the frames of a task, and passes them to `job`."""

    reader: FrameReader
    job: Callable[[FrameChunk], Iterable[Columns]]
    row_reader: RowReader = field(default_factory=RowReader)

    def __call__(self, task: _Task) -> Iterator[LabelledChunk]:
        first_index, items = task
        graphs = [graph for item in items for graph in self._parse_item(item)]
        paths = list_label_paths(graphs)
        for columns in self.job((first_index, graphs)):
            yield LabelledChunk(columns, paths)

    def _parse_item(self, item: _Item) -> Iterator[GraphsTuple]:
        if isinstance(item, XyzFrame):
            yield self.reader.read_frame(item.parse_atoms(), item.name)
        elif isinstance(item, RowRange):
            for index, row in enumerate(self.row_reader.read_rows(item), item.first_index):
                frame_name = f"frame {index} (id={row.id}) of {item.path}"
                yield self.reader.read_frame(convert_row(row), frame_name)
        else:
            yield item


class _TaskSplitter:
    """Groups the frames of the user's sources into tasks, and records the file of each frame.

    Args:
        reader: Copies the frames that are not left to a worker to parse.
    """

    def __init__(self, reader: FrameReader) -> None:
        self._reader = reader
        self._frame_count = 0
        # `(frame_index, path)` at the start of each file, and `(frame_index, None)` at its end.
        self._file_boundaries: list[tuple[int, str | None]] = []

    def iterate_tasks(self, frames: Any, on_open: Callable[[], None]) -> Iterator[_Task]:
        """Yields at least one task. Each structure is copied before the next is requested.

        Args:
            frames: One source or an iterable of them.
            on_open: Called before each file is opened.
        """
        first_index = 0
        atom_count = 0
        items: list[_Item] = []
        for item in self._iterate_items(frames, on_open):
            items.append(item)
            if isinstance(item, RowRange):  # It has the size of a whole chunk.
                self._frame_count += len(item.ids)
                atom_count = _CHUNK_ATOMS
            elif isinstance(item, XyzFrame):
                self._frame_count += 1
                atom_count += len(item.atom_lines)
            else:
                self._frame_count += 1
                atom_count += item.n_node.item()
            if atom_count >= _CHUNK_ATOMS or len(items) == _CHUNK_FRAMES:
                yield first_index, items
                first_index = self._frame_count
                atom_count = 0
                items = []
        if items or not first_index:
            yield first_index, items

    def _iterate_items(self, frames: Any, on_open: Callable[[], None]) -> Iterator[_Item]:
        from ase import Atoms
        from ase.db.core import Database
        from ase.db.row import AtomsRow

        def copy_frame(frame: object, frame_name: str) -> GraphsTuple:
            atoms = convert_row(frame) if isinstance(frame, AtomsRow) else frame
            return self._reader.read_frame(atoms, frame_name)

        is_single_source = isinstance(frames, Atoms | AtomsRow | Database | str | os.PathLike)
        for index, source in enumerate([frames] if is_single_source else iterate_examples(frames)):
            if isinstance(source, Database):
                source = get_database_path(source) or source
            if isinstance(source, Database):
                path = str(source.filename)
                contents = source.select()
            elif isinstance(source, str | os.PathLike):
                on_open()
                path = os.path.expanduser(source)
                contents = read_file(path)
            else:
                yield copy_frame(source, f"frame {index}")
                continue
            self._file_boundaries.append((self._frame_count, path))
            for index_in_file, item in enumerate(contents):
                is_unparsed = isinstance(item, XyzFrame | RowRange)
                yield item if is_unparsed else copy_frame(item, f"frame {index_in_file} of {path}")
            self._file_boundaries.append((self._frame_count, None))

    @contextmanager
    def annotate_errors(self) -> Iterator[None]:
        """Adds a note with the file and frame index of each graph that an error mentions."""
        try:
            yield
        except (ValueError, TypeError) as error:
            matches = re.findall(r"[Gg]raph (\d+)", str(error))
            if matches:
                error.add_note(
                    "Use exclude_keys= to omit a label, or axes= to declare one with a row per "
                    "atom, as in axes={'name': 'n_node'}, or per pair of atoms, with "
                    "('n_node', 'n_node')."
                )
            for index in map(int, dict.fromkeys(matches)):
                preceding = [entry for entry in self._file_boundaries if entry[0] <= index]
                first_index, path = preceding[-1] if preceding else (0, None)
                if path is not None:
                    error.add_note(f"Graph {index} is frame {index - first_index} of {path}.")
            raise
