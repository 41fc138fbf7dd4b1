"""Checks that padding changes neither a loss nor its gradient."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbatch._src.core.axes import AxisKind
from jbatch._src.graphs.batch import Batch
from jbatch.nn.empty_segments import replace_infinite_identities
from jbatch.nn.reductions import check_single_batch
from jbatch.nn.repadding import (
    ensure_dense_padding,
    make_padding_only_batch,
    mask_graphs_from,
    trim_padding,
)

Loss = Callable[[Any, Batch], ArrayLike]


class _Stage(NamedTuple):
    """One step of the ablation that locates the padding on which a result depends.

    Attributes:
        retained_padding: The padding that remains at this stage, as `trim_padding` takes it.
        finite_cause: The diagnosis if this stage changes a finite result.
        non_finite_cause: The diagnosis if this stage makes a non-finite result finite.
    """

    retained_padding: dict[AxisKind, int | None]
    finite_cause: str
    non_finite_cause: str


# Each stage removes more padding than the previous one.
_STAGES = (
    _Stage(
        {AxisKind.NODE: None, AxisKind.EXAMPLE: None},
        "Padding edges, or padding rows of an extra axis, enter the result. Mask them with "
        "batch.edge_mask, or use jbatch.nn.sum_messages.",
        "Padding edges have length zero, or their messages overflow when summed, and masking "
        "afterwards does not remove NaN from a gradient. Use jbatch.nn.edge_lengths, edge_vectors "
        "and sum_messages. On an extra axis, give padding a safe value with jnp.where before a "
        "norm or division.",
    ),
    _Stage(
        {AxisKind.NODE: None, AxisKind.EXAMPLE: 1},
        "Empty graph slots enter the result. Use jbatch.nn.masked_mean with batch.graph_mask.",
        "The loss divides by an empty graph slot's node count or zero feature. Use "
        "jbatch.nn.pool, and fill= for features such as a cell.",
    ),
    _Stage(
        {AxisKind.EXAMPLE: 1},
        "Padding nodes enter a sum, a mean or a normalisation. Use jbatch.nn.pool, masked_mean "
        "or BatchNorm with batch.node_mask, and in attention the mask of to_dense.",
        "The zero features or degrees of padding nodes reach a division, logarithm or norm. "
        "Give them a safe value with fill= or jnp.where before that operation.",
    ),
    _Stage(
        {},
        "The padding graph enters the result. Use jbatch.nn.masked_mean with batch.graph_mask.",
        "The loss divides by a zero feature or count of the padding graph. Give a feature such as "
        "a cell a safe value with fill=, and use jbatch.nn.pool for means.",
    ),
)
_EMPTY_SEGMENT_CAUSE = (
    "segment_max and segment_min return an infinity for an empty segment, such as an empty graph "
    "slot or a node without edges, and masking the loss does not remove the resulting NaN from a "
    'gradient. Use jbatch.nn.pool with "max" or "min", or replace the infinity directly after the '
    "reduction: jnp.where(jnp.isinf(x), 0, x)."
)
_PADDING_ONLY_CAUSE = (
    "The loss divides by a count or sum that is zero without real graphs, as in sum / mask.sum(). "
    "A loader yields such a batch when an epoch has fewer examples than it has slots for devices "
    "and stacked steps. Use jbatch.nn.masked_mean, which returns 0 in that case."
)


@dataclass(frozen=True, repr=False)
class PaddingCheck:
    """The result of `check_padding`. It is truthy if the loss is independent of the padding.

    Attributes:
        padded: The loss on the padded batch.
        unpadded: The loss on the same graphs without padding.
        value_agrees: Whether the two losses are finite and equal within the tolerance.
        differing: The dotted paths of the parameters whose gradients differ or are not finite.
        filler_finite: Whether the loss and its gradient are finite on a padding-only batch of the
            same shapes.
        cause: The likely cause and its remedy, or `None` if the check passed.
        untested: The axes on which this batch had no padding to check.
    """

    padded: float
    unpadded: float
    value_agrees: bool
    differing: tuple[str, ...]
    filler_finite: bool
    cause: str | None
    untested: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.value_agrees and not self.differing and self.filler_finite

    def __repr__(self) -> str:
        if self:
            message = f"Padding changes neither the loss ({self.padded:.6g}) nor its gradient."
            if self.untested:
                message += f" Untested axes, which have no padding: {', '.join(self.untested)}."
            return message
        if self.value_agrees and not self.differing:
            return (
                "The loss or its gradient is not finite on a batch that is all padding.\n"
                f"Likely cause: {self.cause}"
            )
        return (
            f"The loss {'agrees' if self.value_agrees else 'differs'}: {self.padded:.6g} padded, "
            f"{self.unpadded:.6g} unpadded.\n"
            f"Gradients that differ: {', '.join(self.differing) or 'none'}.\n"
            f"Likely cause: {self.cause}"
        )


def _compute_max_magnitude(array: np.ndarray) -> float:
    return float(np.abs(array.astype(np.complex128)).max(initial=0))


def _is_close(actual: np.ndarray, expected: np.ndarray, rtol: float, min_scale: float) -> bool:
    """Returns whether the error is finite and within `rtol` of the scale of `expected`."""
    with np.errstate(invalid="ignore"):
        difference = actual.astype(np.complex128) - expected.astype(np.complex128)
        error = _compute_max_magnitude(difference)
        scale = max(_compute_max_magnitude(expected), min_scale)
    return bool(np.isfinite(error)) and error <= rtol * scale


class _Evaluation(NamedTuple):
    """A loss value, and its gradients by dotted parameter path."""

    value: np.ndarray
    gradients: dict[str, np.ndarray]

    def is_finite(self) -> bool:
        return all(np.isfinite(array).all() for array in (self.value, *self.gradients.values()))

    def _resolve_rtol(self, rtol: float | None) -> float:
        if rtol is not None:
            return rtol
        dtypes = {array.dtype for array in (self.value, *self.gradients.values())}
        return max(float(jnp.finfo(dtype).eps) for dtype in dtypes) ** 0.55

    def matches_value(self, reference: "_Evaluation", rtol: float | None) -> bool:
        return _is_close(self.value, reference.value, self._resolve_rtol(rtol), min_scale=0)

    def find_differing_gradients(
        self, reference: "_Evaluation", rtol: float | None
    ) -> tuple[str, ...]:
        rtol = self._resolve_rtol(rtol)
        # An analytically zero gradient, as of a bias before a normalisation, is only rounding
        # error, so its tolerance is relative to the largest gradient.
        min_scale = 0.01 * max(map(_compute_max_magnitude, reference.gradients.values()), default=0)
        return tuple(
            name
            for name, expected in reference.gradients.items()
            if not _is_close(self.gradients[name], expected, rtol, min_scale)
        )

    def matches_value_and_gradients(self, reference: "_Evaluation", rtol: float | None) -> bool:
        differing = self.find_differing_gradients(reference, rtol)
        return self.matches_value(reference, rtol) and not differing


def _make_evaluator(
    loss: Loss, params: Any, *, has_finite_identities: bool = False
) -> Callable[[Batch], _Evaluation]:
    pure_loss = loss
    # If `params` is an NNX module, Flax is already imported. Other callers must not import it.
    nnx = sys.modules.get("flax.nnx")
    if nnx is not None and isinstance(params, nnx.Module):
        graphdef, params, other_state = nnx.split(params, nnx.Param, ...)

        def pure_loss(params: Any, batch: Batch) -> ArrayLike:
            # Copying leaves the caller's running statistics and RNG streams unchanged.
            return loss(nnx.merge(graphdef, params, other_state, copy=True), batch)

    if has_finite_identities:
        pure_loss = replace_infinite_identities(pure_loss)
    compute_value_and_grad = jax.jit(jax.value_and_grad(pure_loss))

    def evaluate_loss(batch: Batch) -> _Evaluation:
        # An accelerator's default precision is below the dtype's, and its error varies by shape.
        with jax.default_matmul_precision("highest"):
            value, gradients = compute_value_and_grad(params, batch)
        gradient_by_name = {}
        for key_path, gradient in jax.tree_util.tree_leaves_with_path(gradients):
            name = jax.tree_util.keystr(key_path, simple=True, separator=".").removesuffix(".value")
            gradient_by_name[name or "params"] = np.asarray(gradient)
        return _Evaluation(np.asarray(value), gradient_by_name)

    return evaluate_loss


def check_padding(
    loss: Loss, params: Any, batch: Batch, *, rtol: float | None = None
) -> PaddingCheck:
    """Evaluates a loss with and without padding, and compares the values and the gradients.

    Both must also be finite on a padding-only batch of the same shapes.

    Args:
        loss: `loss(params, batch)` returns a scalar, and must work under `jit` at any shape.
            Disable dropout, since its random mask depends on the shape.
        params: A pytree of floats, or a Flax NNX module, which is left unchanged.
        batch: A batch without leading axes and with at least one real graph. Only the axes on
            which it has padding are checked.
        rtol: The tolerance, relative to each array's largest entry. The default depends on
            the dtype, and is about 1e-4 for float32.

    Examples:
        >>> budget = jbatch.Budget(n_node=4, n_edge=1, n_graph=2)
        >>> batch = jbatch.collate([{"x": [2.0, 4.0]}], budget)
        >>> def loss(w, batch):
        ...     return (w * batch.graph.nodes["x"]).mean()
        >>> jbatch.check_padding(loss, 1.0, batch)
        The loss differs: 1.5 padded, 3 unpadded.
        Gradients that differ: params.
        Likely cause: Padding nodes enter a sum, a mean or a normalisation. ...
    """
    check_single_batch(batch)
    if not batch.graph_mask.any():
        raise ValueError("check_padding requires a batch with at least one real graph.")
    evaluate_loss = _make_evaluator(loss, params)
    batch = ensure_dense_padding(batch)
    padded = evaluate_loss(batch)
    unpadded = evaluate_loss(trim_padding(batch, {}))
    untested = tuple(axis for axis in batch.axes if batch.mask(axis).all())
    padding_only_batch = make_padding_only_batch(batch)
    is_padding_only_finite = evaluate_loss(padding_only_batch).is_finite()
    if np.isfinite(padded.value) and not padded.matches_value(unpadded, rtol):
        # jraph's masks always treat the last graph as padding. A loss that uses them therefore
        # omits the last real graph of the unpadded batch, so mask it in the padded batch too.
        last_slot = int(batch.graph_mask.sum()) - 1
        masked_batch = mask_graphs_from(batch, last_slot)
        without_last_graph = evaluate_loss(masked_batch)
        if without_last_graph.matches_value(unpadded, rtol):
            batch = masked_batch
            padded = without_last_graph
    evaluate_finite_variant = _make_evaluator(loss, params, has_finite_identities=True)
    cause = None
    if not padded.is_finite() and evaluate_finite_variant(batch).is_finite():
        cause = _EMPTY_SEGMENT_CAUSE
    elif not padded.matches_value_and_gradients(unpadded, rtol):
        cause = _find_cause(evaluate_loss, batch, padded, unpadded, rtol)
    elif not is_padding_only_finite:
        is_empty_segment = evaluate_finite_variant(padding_only_batch).is_finite()
        cause = _EMPTY_SEGMENT_CAUSE if is_empty_segment else _PADDING_ONLY_CAUSE
    return PaddingCheck(
        padded=float(padded.value),
        unpadded=float(unpadded.value),
        value_agrees=padded.matches_value(unpadded, rtol),
        differing=padded.find_differing_gradients(unpadded, rtol),
        filler_finite=is_padding_only_finite,
        cause=cause,
        untested=untested,
    )


def _find_cause(
    evaluate_loss: Callable[[Batch], _Evaluation],
    batch: Batch,
    padded: _Evaluation,
    unpadded: _Evaluation,
    rtol: float | None,
) -> str:
    """Returns the diagnosis of the first stage that changes `padded`, or makes it finite."""
    if not unpadded.is_finite():
        return "The loss or its gradient is not finite even without padding. Check the data."
    is_finite = padded.is_finite()
    # The last stage is `unpadded`, which is known to differ.
    *earlier_stages, last_stage = _STAGES
    for stage in earlier_stages:
        trimmed = evaluate_loss(trim_padding(batch, stage.retained_padding))
        if is_finite and not trimmed.matches_value_and_gradients(padded, rtol):
            return stage.finite_cause
        if not is_finite and trimmed.is_finite():
            return stage.non_finite_cause
    return last_stage.finite_cause if is_finite else last_stage.non_finite_cause
