"""Standard padded lengths for when no budget is given, and the error that suggests them."""

from collections.abc import Mapping

from jbatch._src.core.validation import INT32_MAX
from jbatch._src.sampling.budget import Budget
from jbatch._src.sampling.sizes import MAX_NODES

_MIN_NODE_LENGTH = 32
_MIN_OTHER_LENGTH = 256


class BudgetError(ValueError):
    """The graphs given to `collate` or `StaticCollater` do not fit its budget.

    Attributes:
        budget: A budget that holds the graphs. The axes that overflowed have their next standard
            length, and the others are unchanged. It is `None` if a torch `DataLoader` re-raised a
            worker's error, since torch rebuilds the error from its message alone.

    Examples:
        >>> try:
        ...     jbatch.collate([{"num_nodes": 40}], jbatch.Budget(n_node=8, n_edge=4, n_graph=2))
        ... except jbatch.BudgetError as error:
        ...     error.budget
        Budget(n_node=64, n_edge=4, n_graph=2)
    """

    def __init__(self, message: str, budget: Budget | None = None) -> None:
        super().__init__(message)
        self.budget = budget


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def _compute_standard_length(axis: str, min_length: int) -> int:
    """Returns the smallest standard length of `axis` that is at least `min_length`.

    Each additional length on any axis multiplies the number of shapes, so only the long axes, where
    padding costs most, have lengths between powers of two. See `benchmarks/atoms.py`.
    """
    if axis == "n_graph":  # Batch sizes tend to be powers of two, and one slot is for padding.
        return _round_up_to_power_of_two(min_length - 1) + 1
    if axis.partition(".")[0] in ("n_node", MAX_NODES):
        length = _round_up_to_power_of_two(max(min_length, _MIN_NODE_LENGTH))
    else:
        min_length = max(min_length, _MIN_OTHER_LENGTH)
        length = _round_up_to_power_of_two(min_length)
        if min_length <= length * 3 // 4:
            length = length * 3 // 4
    return min(length, max(min_length, INT32_MAX))


def round_up_budget(lengths: Mapping[str, int], min_lengths: Mapping[str, int]) -> Budget:
    """Returns `lengths`, with a standard length for each axis missing or below `min_lengths`."""
    new_lengths = {
        axis: _compute_standard_length(axis, min_length)
        for axis, min_length in min_lengths.items()
        if min_length > lengths.get(axis, -1)
    }
    return Budget({**lengths, **new_lengths})
