"""The padded length of every axis of a batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from jbatch._src.core.validation import Oversize, Packing, check_integer
from jbatch._src.sampling.fitting import fit_lengths
from jbatch._src.sampling.sizes import MAX_NODES


class Budget(Mapping[str, int]):
    """Padded lengths, as in jraph: an immutable mapping from axis to length.

    One graph slot is reserved for padding, as is one row of every axis that indices point
    into. So a plain budget holds `n_node - 1` nodes, `n_edge` edges and `n_graph - 1`
    graphs. Axes such as `"n_node.bus"` go in a mapping, passed as the first argument.

    For dense models, `max_nodes` bounds the nodes of one graph, summed over its node types.
    Batches carry it as the width of `nn.to_dense` and of fields on pairs of nodes.

    Examples:
        >>> budget = jbatch.Budget(n_node=1024, n_edge=2048, n_graph=64)
        >>> budget.n_node, budget["n_edge"]
        (1024, 2048)
        >>> jbatch.Budget(budget, n_triplet=4096)
        Budget(n_node=1024, n_edge=2048, n_triplet=4096, n_graph=64)
    """

    __slots__ = ("_lengths",)

    def __init__(
        self, lengths: Mapping[str, int] | None = None, /, *args: None, **named_lengths: int
    ) -> None:
        if args or not isinstance(lengths, Mapping | None):
            raise TypeError(
                "Pass the lengths by keyword: Budget(n_node=..., n_edge=..., n_graph=...)."
            )
        merged = {**(lengths or {}), **named_lengths}
        if "n_graph" not in merged:
            raise TypeError("A Budget needs n_graph, the number of graph slots in a batch.")
        merged["n_graph"] = merged.pop("n_graph")  # Makes it the last key.
        minimums = {"n_node": 1, "n_graph": 2, MAX_NODES: 1}
        self._lengths = {
            axis: check_integer(axis, length, minimums.get(axis, 0))
            for axis, length in merged.items()
        }

    @classmethod
    def fit(
        cls,
        sizes: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        batch_size: int | None = None,
        multiple_of: int = 1,
        oversize: Oversize = "error",
        packing: Packing | None = None,
        exact: bool = False,
        weights: ArrayLike | None = None,
        epoch_size: int | None = None,
        **limit: int,
    ) -> Budget:
        """Fits all lengths jointly, so that every axis has little padding.

        Warns, with the actual mean, if that differs from `batch_size`, as when the largest graph
        forces a larger batch. The fit assumes shuffled epochs, so sorted data in order may take
        one more batch. Above 32 axes, each gets extra capacity in proportion to the standard
        deviation of its sizes. Otherwise, an axis on which most graphs have no rows, such as a
        rare node type, gets the length that gives an epoch the fewest slots, and with
        `packing="in_order"` also in the order of `sizes`.

        Args:
            sizes: `store.sizes`, or a list of them for splits that share the budget.
            batch_size: The mean number of real graphs in a batch.
            multiple_of: Rounds the lengths to a multiple, such as 128 for TPU.
            oversize: Under `"skip"` or `"separate"`, up to 5% of the graphs may be
                excluded from the fit if they would force a larger batch.
            packing: The packing that the budget is for. The default is `"tight"`, or,
                with `exact`, a budget that holds any `batch_size` graphs.
            exact: Whether every batch will hold exactly `batch_size` graphs.
            weights: The sampler's weights, for the first split. The budget suits the
                graphs as they are sampled, and still holds each of the others.
            epoch_size: The number of graphs that the sampler samples per epoch.
            **limit: Instead of `batch_size`, one fixed length, such as `n_edge=8192`.

        Examples:
            >>> sizes = {"n_node": [10, 20, 30, 40], "n_edge": [20, 40, 60, 80]}
            >>> jbatch.Budget.fit(sizes, batch_size=2)
            Budget(n_node=52, n_edge=101, n_graph=5)
        """
        splits = list(sizes) if isinstance(sizes, list | tuple) and sizes else [sizes]
        lengths = fit_lengths(
            splits,
            batch_size=batch_size,
            fixed_lengths=limit,
            multiple_of=multiple_of,
            oversize=oversize,
            packing=packing,
            exact=exact,
            weights=weights,
            epoch_size=epoch_size,
        )
        return cls(lengths)

    def __getitem__(self, axis: str) -> int:
        return self._lengths[axis]

    def __getattr__(self, axis: str) -> int:
        if axis.startswith("_") or axis not in self._lengths:
            raise AttributeError(f"This budget has no axis {axis!r}.")
        return self._lengths[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._lengths)

    def __len__(self) -> int:
        return len(self._lengths)

    def __eq__(self, other: object) -> bool:
        return self._lengths == (other._lengths if isinstance(other, Budget) else other)

    def __hash__(self) -> int:
        return hash(frozenset(self._lengths.items()))

    def __repr__(self) -> str:
        if all(axis.isidentifier() for axis in self):
            arguments = ", ".join(f"{axis}={length}" for axis, length in self.items())
            return f"Budget({arguments})"
        return f"Budget({self._lengths})"


def check_budget(budget: Any) -> Budget:
    """Returns `budget`, which may be a plain mapping, as a `Budget`."""
    if not isinstance(budget, Mapping):
        raise TypeError(
            f"budget must be a jbatch.Budget(n_node=..., n_edge=..., n_graph=...), not {budget!r}. "
            "For a number of graphs per batch, pass a loader batch_size=, or use "
            "Budget.fit(store.sizes, batch_size=...)."
        )
    return budget if isinstance(budget, Budget) else Budget(budget)
