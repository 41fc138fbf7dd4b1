"""Applies a user's transform, with randomness that every host, worker and restart reproduces."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence

TransformFunction = Callable[[Any, np.random.Generator], Any]
# Separates these random streams from those that plan the epochs.
_STREAM_KEY = 0x7472616E


class _UnspawnableSeed(ISeedSequence):
    """A seed for a generator whose state is set later. Spawned children would repeat values."""

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.zeros(n_words, dtype)


@dataclass(frozen=True)
class Transform:
    """`function(example, rng)`, where `rng` depends on the seed, the epoch and the plan position.

    Attributes:
        function: The loader's `transform=`.
        seed: The loader's `seed=`.
        source_index: The index of the source among those that the loader zips.
    """

    function: TransformFunction
    seed: int
    source_index: int = 0

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(
                f"transform must be a function of (example, rng), not {self.function!r}."
            )

    def apply(
        self, examples: Iterable[Any], epoch: int, plan_positions: Iterable[int]
    ) -> Iterator[Any]:
        """Yields the transformed `examples`, which are at `plan_positions` in `epoch`."""
        # Philox is counter-based, so each position owns a range of one stream. Setting the counter
        # takes a tenth of the time of seeding a generator.
        bit_generator = np.random.Philox(_UnspawnableSeed())  # type: ignore[arg-type]  # The stub omits this documented type.
        rng = np.random.Generator(bit_generator)
        function = self.function
        seeds = np.random.SeedSequence(self.seed, spawn_key=(epoch, _STREAM_KEY, self.source_index))
        counter = [0, 0, 0, 0]
        key = seeds.generate_state(2, np.uint64).tolist()
        state: Any = bit_generator.state
        state |= {"state": {"counter": counter, "key": key}, "buffer": [0] * 4}  # Lists are faster.
        for example, position in zip(examples, plan_positions, strict=True):
            counter[2] = position
            bit_generator.state = state
            try:
                result = function(example, rng)
            except Exception as error:
                note = f"In transform(example, rng), at position {position} of epoch {epoch}."
                if "read-only" in str(error):
                    note += " A store's arrays are read-only, so copy one to change it."
                error.add_note(note)
                raise
            if result is None:
                raise TypeError("transform returned None. It must return the example.")
            yield result
