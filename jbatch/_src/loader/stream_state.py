"""A stream's position as a small JSON value. `docs/formats.md` specifies the format."""

from __future__ import annotations

import base64
import hashlib
import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jbatch._src.gather.address_table import AddressTable
from jbatch._src.gather.gatherer import copy_to_columns
from jbatch._src.loader.protocols import Json

FORMAT = "jbatch-stream"
VERSION = 1


class Checkpoint(NamedTuple):
    """The source's own `state` before the example at `position`."""

    position: int
    state: Json


class WindowStart(NamedTuple):
    """All that is needed, besides the source, to read and plan a window again.

    Attributes:
        position: The position in the stream of the first example that the window reads.
        size: The maximum number of examples in the window, including those carried into it.
        carried: `int64[C]`, ascending, the positions of the examples carried into it.
        progress: `int64[K]`, which parts of those examples have been yielded.
        rng: The state of the packer's PCG64 generator: `state`, `has_uint32` and `uinteger`.
        checkpoint: The latest state of the source that precedes all of the window's examples,
            other than those of the first window. `None` if there is none.
    """

    position: int
    size: int
    carried: np.ndarray
    progress: np.ndarray
    rng: tuple[int, int, int]
    checkpoint: Checkpoint | None = None

    def to_json(self) -> dict[str, Any]:
        """Returns the entries of a saved state's `window`."""
        return {
            "position": self.position,
            "size": self.size,
            "carried": _encode_integers(self.carried),
            "progress": _encode_integers(self.progress),
            "rng": [f"{number:x}" for number in self.rng],
            "checkpoint": self.checkpoint and self.checkpoint._asdict(),
        }

    @classmethod
    def from_json(cls, window: Mapping[str, Any]) -> WindowStart:
        """The inverse of `to_json`."""
        state, has_uint32, uinteger = (int(text, 16) for text in window["rng"])
        return cls(
            window["position"],
            window["size"],
            _decode_integers(window["carried"]),
            _decode_integers(window["progress"]),
            (state, has_uint32, uinteger),
            window["checkpoint"] and Checkpoint(**window["checkpoint"]),
        )


def get_rng_state(rng: np.random.Generator) -> tuple[int, int, int]:
    """Returns the part of the state of `rng` that does not follow from its seed."""
    state = rng.bit_generator.state
    return state["state"]["state"], state["has_uint32"], state["uinteger"]


def set_rng_state(rng: np.random.Generator, numbers: tuple[int, int, int]) -> None:
    """Restores a result of `get_rng_state` in a generator with the same seed."""
    state = dict(rng.bit_generator.state)
    state["state"]["state"] = numbers[0]
    rng.bit_generator.state = state | {"has_uint32": numbers[1], "uinteger": numbers[2]}


def _encode_integers(values: np.ndarray) -> str:
    differences = np.diff(values, prepend=0).astype("<i8")
    return base64.b64encode(zlib.compress(differences.tobytes())).decode()


def _decode_integers(text: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8").cumsum()


def digest_examples(table: AddressTable) -> str:
    """Returns a short hash of the sizes, dtypes and all values of the examples in `table`."""
    digest = hashlib.sha256(table.counts.astype("<i4").tobytes())
    (part,) = copy_to_columns(table).parts
    for name, values in [*sorted(part.data.items()), *sorted(part.present.items())]:
        digest.update(f"{name} {values.dtype.name} {values.shape}".encode())
        digest.update(values.tobytes())
    return digest.hexdigest()[:16]


def _compute_checksum(state: Json) -> str:
    entries = {key: value for key, value in state.items() if key != "check"}
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()[:8]


def write_stream_state(
    options: Json, step: int, window: Json | None, window_step: int
) -> dict[str, Any]:
    """Returns a saved state.

    Args:
        options: The options that determine the steps.
        step: The number of steps that the stream has yielded.
        window: The description of the window of the last step, or `None` if there was none.
        window_step: The number of that window's steps that were yielded.
    """
    entries = {"options": options, "step": step, "window": window, "window_step": window_step}
    state = json.loads(json.dumps({"format": FORMAT, "version": VERSION, **entries}))
    return state | {"check": _compute_checksum(state)}


def read_stream_state(state: object, options: Json) -> dict[str, Any]:
    """Returns a copy of `state`, after checking that a stream with `options` saved it."""
    if isinstance(state, Mapping) and "consumed" in state:
        raise ValueError(
            "This state was saved by a loader, and a stream cannot resume it. Pass it to that "
            "loader's set_state, or start the stream without set_state."
        )
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise ValueError(
            f"This is not a state from a stream's get_state(), a dict of plain Python values: "
            f"{state!r}. Save it as JSON, and parse that before passing it."
        )
    version = state.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"The state has version {version}, but this jbatch reads up to {VERSION}. "
            "Upgrade jbatch."
        )
    if state.get("check") != _compute_checksum(state):
        raise ValueError("The state is corrupt: it fails its checksum. Use an earlier state.")
    for name, value in json.loads(json.dumps(options)).items():
        saved_value = state["options"].get(name)
        if saved_value != value:
            raise ValueError(
                "Cannot resume the stream: the state was saved with "
                f"{_describe_mismatch(name, saved_value, value)}, or start without set_state."
            )
    return json.loads(json.dumps(dict(state)))


def _describe_mismatch(name: str, saved_value: Any, value: Any) -> str:
    """Returns both values of the saved option `name`, and the arguments that determine it."""
    if name == "batch_sizes" and saved_value:
        saved_rows = ", ".join(map(str, saved_value))
        rows = ", ".join(map(str, value))
        return (
            f"{saved_rows} rows in a batch, not {rows}. Use the same batch_size or tokens_per_batch"
        )
    arguments = "length or buckets" if name == "lengths" else name
    return f"{name}={saved_value!r}, not {value!r}. Use the same {arguments}"
