"""Plans steps from a window of a stream. Examples that do not fill a step wait for the next."""

import numpy as np

from jbatch._src.core.validation import Packing
from jbatch._src.packing.local_search import SLACK
from jbatch._src.packing.packer import Packer
from jbatch._src.packing.plan import Plan
from jbatch._src.sampling.schedule import StepShape


def plan_window(
    sizes: np.ndarray,
    capacity: np.ndarray,
    max_examples: int,
    step_shape: StepShape,
    packing: Packing,
    is_last_window: bool,
    rng: np.random.Generator,
    packer: type[Packer] = Packer,
) -> Plan:
    """Packs a window of examples into complete steps.

    Args:
        sizes: `int[D, G]`, the sizes of the window's examples, none above `capacity`.
        capacity: `int[D]`, the capacity of a bin.
        max_examples: The maximum number of examples in a bin.
        step_shape: The layout of a step.
        packing: `"tight"` or `"in_order"`.
        is_last_window: Whether the stream has ended. If so, the plan holds every example.
            Otherwise it holds only full steps.
        rng: The source of randomness of tight packing.
        packer: The class that packs the examples.
    """
    if is_last_window:
        plan = packer(sizes, capacity, max_examples).make_plan(packing, False, rng)
        return step_shape.complete_steps(plan)
    if step_shape.batch_count > 1:
        # If the stream ends after this window, each batch of its last step needs an example.
        sizes = sizes[:, : max(sizes.shape[1] - step_shape.batch_count, 0)]
    if packing == "tight":
        # Pack the longest prefix whose estimated bin count fits a whole number of steps.
        size_bounds = (sizes.cumsum(axis=1) / np.maximum(capacity, 1)[:, None]).max(axis=0)
        count_bounds = np.arange(1, len(size_bounds) + 1) / max_examples
        bin_counts = np.maximum(size_bounds * (1 + 1.5 * SLACK), count_bounds)
        step_count = bin_counts.max(initial=0) // step_shape.bin_count
        sizes = sizes[:, : bin_counts.searchsorted(step_count * step_shape.bin_count, side="right")]
    plan = packer(sizes, capacity, max_examples).make_plan(packing, False, rng)
    # The last bin of next-fit is still open to later examples.
    closed_count = max(len(plan) - 1, 0) if packing == "in_order" else len(plan)
    return plan._slice_bins(0, closed_count - closed_count % step_shape.bin_count)
