"""A loader's position as a small JSON value. `docs/formats.md` specifies the format."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jbatch._src.core.validation import INT32_MAX
from jbatch._src.loader.protocols import Json
from jbatch._src.loader.stream_state import FORMAT as STREAM_FORMAT
from jbatch._src.packing.plan import Plan

VERSION = 2
_MISMATCH_REASONS = {
    "data": "it was saved with other data",
    "order": "it was saved with another seed or other sampling options",
    # A fitted budget follows from the entries above, so they are the more likely cause.
    "budget": "it was saved with another budget",
    "plan": "this sampler, or this version of jbatch or numpy, plans that epoch differently",
}


class Position(NamedTuple):
    """A position within an epoch.

    Attributes:
        epoch: The epoch number.
        consumed: For each shape, the number of examples that were yielded.
        start: The value of `consumed` from which the epoch's remaining steps were scheduled.
        pipeline: The pipeline of an earlier release that planned this epoch, or `None`.
    """

    epoch: int
    consumed: tuple[int, ...]
    start: tuple[int, ...]
    pipeline: Any = None


class StateMismatchError(ValueError):
    """A state was saved by a loader that plans its epoch differently."""


def digest_arrays(*arrays: np.ndarray) -> str:
    """Returns a short hash of integer arrays that does not depend on their dtype."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.shape}".encode())
        digest.update(np.ascontiguousarray(array, "<i8").data)
    return digest.hexdigest()[:16]


def digest_plan(plan: Plan) -> str:
    """Returns a short hash of an epoch's bins."""
    shapes = () if plan.shapes is None else (plan.shapes,)
    return digest_arrays(plan.ids, plan.offsets, *shapes)


def _compute_checksum(position: Position) -> str:
    return hashlib.sha256(json.dumps(position[:3]).encode()).hexdigest()[:8]


def write_state(position: Position, description: Json, plan_digest: str) -> dict[str, Any]:
    """Returns the state at `position`, with the `data`, `budget` and `order` of `description`."""
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "consumed": list(position.consumed),
        "start": list(position.start),
        "check": _compute_checksum(position),
        **json.loads(json.dumps(description)),
        "plan": plan_digest,
    }


def read_position(state: object) -> Position:
    """Returns the position in `state`. In format 1 it counts bins, not examples."""
    if not isinstance(state, Mapping) or type(state.get("version")) is not int:
        raise ValueError(
            f"This is not a state from get_state(), a dict of plain Python values: {state!r}. "
            "Save it as JSON, and parse that before passing it."
        )
    if state.get("format") == STREAM_FORMAT:
        raise ValueError(
            "This state was saved by a stream, and a loader cannot resume it. Pass it to that "
            "stream's set_state, or start the loader without set_state."
        )
    if state["version"] > VERSION:
        raise ValueError(
            f"The state has version {state['version']}, but this jbatch reads up to {VERSION}. "
            "Upgrade jbatch."
        )
    epoch = state.get("epoch")
    consumed = state.get("consumed")
    start = state.get("start") if "check" in state else consumed
    if (
        isinstance(consumed, list | tuple)
        and isinstance(start, list | tuple)
        and all(type(number) is int and number >= 0 for number in (epoch, *consumed, *start))
        and state["epoch"] <= INT32_MAX
        and state["version"] == (2 if "check" in state else 1)
    ):
        return Position(state["epoch"], tuple(consumed), tuple(start))
    entries = {key: state.get(key) for key in ("version", "epoch", "consumed", "start", "check")}
    raise ValueError(f"The state is corrupt: its position is {entries}.")


def check_checksum(state: Json, position: Position) -> None:
    """Raises if `position` is not the one that was saved. Format 1 has no checksum."""
    if "check" in state and state["check"] != _compute_checksum(position):
        raise ValueError(f"The state is corrupt: its position {position[:3]} fails its checksum.")


def check_entries(state: Json, expected: Json) -> None:
    """Raises a `StateMismatchError` unless `state` has all entries of `expected`."""
    for key, reason in _MISMATCH_REASONS.items():
        if key in expected and state.get(key) != expected[key]:
            if key in ("budget", "order"):
                reason += f" ({state.get(key)}, not {expected[key]})"
            raise StateMismatchError(
                f"Cannot resume epoch {state['epoch']}: {reason}. "
                "Use set_state(state, restart=True) to restart that epoch."
            )
