"""Reads XYZ and extended XYZ files, one frame at a time.

`ase.io` reads each word of a free-text comment as a boolean label, lets an empty value absorb the
next key, omits undeclared columns, and indexes a whole file before its first frame. So this module
splits the text, and ASE converts only single values.
"""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from jbatch._src.atoms.frames import attach_results

if TYPE_CHECKING:
    from ase import Atoms

_QUOTED = r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'|\{[^}]*\}|\[(?:[^][]|\[[^][]*\])*\]"""
# A quote opens only at the start of a word, so an apostrophe in free text is an ordinary character.
_KEY = rf"(?>(?:{_QUOTED})*[^\s=]*)"
_VALUE = rf"(?>(?:{_QUOTED})*\S*)"
# After `=` and a space, the next word is the value unless it is itself followed by `=`.
_ENTRY_PATTERN = re.compile(rf"(?=\S)({_KEY})(?:\s*=((?=\S){_VALUE}|\s+{_KEY}(?!\s*=)|))?")
_COLUMNS_PATTERN = re.compile(r"([^:]+:[RISL]:\d+(:|$))+")
_FORTRAN_EXPONENT_PATTERN = re.compile(r"(?<![\w.])(\d*\.\d+|\d+\.)[dD](?=[+-]?\d+\b)")
_DEFAULT_COLUMNS = "species:S:1:pos:R:3"
# Extended XYZ lists these matrices in column-major order.
_MATRIX_KEYS = ("stress", "virial")
_BOOLEANS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}


@dataclass(frozen=True)
class XyzFrame:
    """The unparsed text of one frame, which a worker process can parse.

    Attributes:
        name: The frame's name in error messages.
        comment: The frame's second line.
        atom_lines: One line per atom.
        vector_lines: The `VEC` lines that follow the atoms, one per periodic direction.
    """

    name: str
    comment: str
    atom_lines: list[str]
    vector_lines: list[str]

    def parse_atoms(self) -> Atoms:
        """Returns the structure, with its labels in `info`, `arrays` and `calc.results`."""
        from ase import Atoms
        from ase.io.extxyz import per_atom_properties, per_config_properties

        try:
            info = _parse_comment(self.comment.strip())
            arrays = _parse_columns(self.atom_lines, info.pop("Properties", None))
            cell, pbc = _pop_cell(info, self.vector_lines)
            numbers = _pop_numbers(arrays)
            atoms = Atoms(numbers=numbers, positions=arrays.pop("positions"), cell=cell, pbc=pbc)
        except ValueError as error:
            raise ValueError(f"Cannot read {self.name}: {error}.") from None
        results = {key: info.pop(key) for key in per_config_properties if key in info}
        results |= {key: arrays.pop(key) for key in per_atom_properties if key in arrays}
        atoms.info = info
        atoms.arrays.update(arrays)
        return attach_results(atoms, results)


def split_frames(path: str) -> Iterator[XyzFrame]:
    """Yields the text of each frame of the file at `path`, which may be compressed."""
    from ase.io.formats import open_with_compression

    with io.TextIOWrapper(open_with_compression(path, "rb"), encoding="utf-8-sig") as file:
        line_number = 1
        frame_index = 0
        line = file.readline()
        while line.strip():
            if not line.strip().isdecimal():
                raise ValueError(
                    f"line {line_number} must be the atom count of frame {frame_index}, but it is "
                    f"{line.strip()[:80]!r}"
                )
            atom_count = int(line)
            comment = file.readline()
            atom_lines = list(islice(file, atom_count))
            if len(atom_lines) < atom_count:
                raise ValueError(
                    f"line {line_number} declares {atom_count} atoms, but the file ends after "
                    f"{len(atom_lines)}"
                )
            vector_lines = []
            line = file.readline()
            while line.lstrip().startswith("VEC"):
                vector_lines.append(line)
                line = file.readline()
            yield XyzFrame(f"frame {frame_index} of {path}", comment, atom_lines, vector_lines)
            line_number += 2 + atom_count + len(vector_lines)
            frame_index += 1
        if any(map(str.strip, file)):
            raise ValueError(
                f"line {line_number} is blank, but more text follows. Remove that line"
            )


def _parse_comment(line: str) -> dict[str, Any]:
    """Returns the `key=value` entries of `line`, and under `"comment"` a line with free text."""
    info: dict[str, Any] = {}
    texts: dict[str, str] = {}
    words = []
    for match in _ENTRY_PATTERN.finditer(line):
        key, text = match.groups()
        if text is None or not key:
            words.append(key or text)
            continue
        key = key.strip("\"'")
        value = _parse_value(key, text.strip())
        key = _normalize_key(key, value)
        if texts.setdefault(key, text) != text:
            raise ValueError(f"it has both {key}={texts[key]} and {key}={text}. Remove one")
        info[key] = value
    if "Properties" in info or "comment" in info:
        # ASE writes a value of `None` as a bare key. As empty text, it is an absent label.
        return dict.fromkeys(words, "") | info
    return info | {"comment": line} if words else info


def _parse_value(key: str, text: str) -> Any:
    """Returns the value that `text` spells: numbers, booleans, JSON or a string."""
    from ase.io.extxyz import key_val_str_to_dict

    if key.lower() == "uid":
        return text.strip("\"'")
    if text.startswith("[["):
        try:
            return json.loads(text)
        except ValueError:
            return text
    # Under a neutral key, ASE accepts a stress of any size.
    value = key_val_str_to_dict(f"value={text}", sep="\n")["value"]
    if isinstance(value, str):
        respelled = _respell_numbers(value)
        if respelled != value:
            numbers = key_val_str_to_dict(f"value={respelled}", sep="\n")["value"]
            return value if isinstance(numbers, str) else numbers
    if key in _MATRIX_KEYS and isinstance(value, np.ndarray) and value.shape == (9,):
        return value.reshape(3, 3).T
    return value


def _respell_numbers(text: str) -> str:
    """Returns `text` with Fortran's exponent letter and Unicode's minus sign as Python's."""
    return _FORTRAN_EXPONENT_PATTERN.sub(r"\1e", text).replace("\N{MINUS SIGN}", "-")


def _normalize_key(key: str, value: Any) -> str:
    """Returns the standard spelling of a key that defines the structure, and otherwise `key`.

    A label such as `lattice=fcc` keeps its key.
    """
    match key.lower():
        case "lattice" if isinstance(value, np.ndarray | list) and np.size(value) == 9:
            return "Lattice"
        case "properties" if isinstance(value, str) and _COLUMNS_PATTERN.fullmatch(value):
            return "Properties"
        case "pbc":
            return "pbc"
    return key


def _pop_cell(info: dict[str, Any], vector_lines: list[str]) -> tuple[np.ndarray, Sequence[bool]]:
    """Removes the cell's entries from `info`, and returns the `float[3, 3]` cell and its `pbc`."""
    cell = np.zeros((3, 3))
    pbc = [False] * 3
    if "Lattice" in info:
        lattice = np.asarray(info.pop("Lattice"))
        if lattice.size != 9 or lattice.dtype.kind not in "if":
            raise ValueError(f"Lattice must be nine numbers in quotes, not {lattice.tolist()!r}")
        cell = lattice.reshape(3, 3)
        pbc = [True] * 3
    elif not vector_lines:
        for key, value in info.items():
            if key.lower() in ("cell", "lattice") and isinstance(value, np.ndarray | list):
                raise ValueError(
                    f"it has {key}={np.ravel(value).tolist()}, which extended XYZ does not define. "
                    'Give the cell as Lattice="..." with nine numbers, or rename the key'
                )
    for index, line in enumerate(vector_lines):
        label, *vector = line.split()
        if label != f"VEC{index + 1}" or len(vector) != 3 or index >= 3:
            raise ValueError(f"expected VEC1, VEC2 and VEC3 with three numbers each, got {line!r}")
        cell[index] = np.array(vector, float)
        pbc[index] = True
    if "pbc" in info:
        flags = " ".join(map(str, np.ravel(info.pop("pbc")))).split()
        if len(flags) not in (1, 3):
            raise ValueError(f"pbc must have three values, not {flags}")
        pbc = _parse_booleans("pbc", flags) * (3 // len(flags))
    return cell, pbc


def _parse_booleans(name: str, texts: Iterable[str]) -> list[bool]:
    try:
        return [_BOOLEANS[text.lower()] for text in texts]
    except KeyError as error:
        raise ValueError(f"{name} must be T or F, not {error}") from None


def _parse_columns(lines: list[str], declaration: Any) -> dict[str, np.ndarray]:
    """Returns an array of `[N]` or `[N, K]` for each property, under ASE's name for it.

    Args:
        lines: One line per atom.
        declaration: The value of `Properties`, or `None` for plain XYZ. In plain XYZ, any columns
            after the positions are returned as `"extra_columns"`.
    """
    from ase.io.extxyz import REV_PROPERTY_NAME_MAP

    properties = _DEFAULT_COLUMNS if declaration is None else str(declaration)
    if not _COLUMNS_PATTERN.fullmatch(properties):
        raise ValueError(f"Properties must have the form {_DEFAULT_COLUMNS}, not {properties}")
    parts = properties.rstrip(":").split(":")
    widths = list(map(int, parts[2::3]))
    column_count = sum(widths)
    rows = list(map(str.split, lines))
    row_widths = set(map(len, rows)) or {column_count}
    arrays = {}
    if declaration is None and min(row_widths) >= column_count < max(row_widths):
        arrays["extra_columns"] = _parse_extra_columns([row[column_count:] for row in rows])
    elif row_widths != {column_count}:
        row = next(row for row in rows if len(row) != column_count)
        raise ValueError(
            f"the line {' '.join(row)!r} has {len(row)} columns, but {properties} has "
            f"{column_count}"
        )
    columns = zip(*rows, strict=False) if rows else iter([()] * column_count)
    for name, type_code, width in zip(parts[::3], parts[1::3], widths, strict=True):
        texts = list(islice(columns, width))
        if type_code == "L":
            values = np.array([_parse_booleans(name, column) for column in texts], bool)
        else:
            values = _convert_texts(texts, {"R": np.float64, "I": np.int32, "S": object}[type_code])
        key = REV_PROPERTY_NAME_MAP.get(name, name)
        if key in arrays:
            raise ValueError(f"{properties} has two columns for {key}. Rename one")
        arrays[key] = values[0] if width == 1 else values.T
    if "positions" not in arrays or not arrays.keys() & {"symbols", "numbers"}:
        raise ValueError(f"Properties must include pos, and species or Z, but it is {properties}")
    return arrays


def _convert_texts(texts: Sequence[Sequence[str]], dtype: Any) -> np.ndarray:
    try:
        return np.array(texts, dtype)
    except OverflowError:
        return np.array(texts, np.int64)
    except ValueError:
        return np.array([list(map(_respell_numbers, row)) for row in texts], dtype)


def _parse_extra_columns(rows: list[list[str]]) -> np.ndarray:
    """Returns `float64[N, K]` if `rows` is a table of numbers, and otherwise a string per atom."""
    try:
        return _convert_texts(rows, np.float64)
    except ValueError:
        return np.array(list(map(" ".join, rows)), object)


def _pop_numbers(arrays: dict[str, np.ndarray]) -> np.ndarray:
    """Removes the elements' columns from `arrays`, and returns the `int[N]` atomic numbers."""
    from ase.data import atomic_numbers

    symbols = arrays.pop("symbols", ())
    if "numbers" in arrays:
        return arrays.pop("numbers")
    try:
        return np.array([atomic_numbers[str(symbol).capitalize()] for symbol in symbols], int)
    except KeyError as error:
        raise ValueError(
            f"{error} is not a chemical symbol. For atomic numbers, put "
            "Properties=Z:I:1:pos:R:3 in the comment line"
        ) from None
