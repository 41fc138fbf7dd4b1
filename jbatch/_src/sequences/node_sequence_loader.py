"""The loader of node sequences."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.core.validation import check_integer, check_seed
from jbatch._src.formats.snapshots import copy_examples
from jbatch._src.gather.outputs import Fill
from jbatch._src.loader.layouts import GatherLayout
from jbatch._src.loader.loader import Loader
from jbatch._src.loader.placement import Sharding, make_placement
from jbatch._src.loader.protocols import OutputMask, Sampler
from jbatch._src.loader.report import Report, count_rows
from jbatch._src.loader.samplers import BinLimits, SamplerPart, describe_weights
from jbatch._src.loader.sources import OutputSpans, StoredSource
from jbatch._src.loader.state import digest_arrays
from jbatch._src.sampling.regular_epochs import RegularEpochs
from jbatch._src.sequences.node_sequence_batches import NodeSequenceBatch, NodeSequences


class NodeSequenceLoader(Loader[NodeSequenceBatch]):
    """Yields graphs as rows of tokens, with the node that each token belongs to.

    Tokens and nodes are left-padded, and truncated together at the end.

    Args:
        examples: A dict for each graph: `"tokens"`; `"token_counts"`, the number of tokens
            of each listed node; `"labels"`, a row for every node; and optionally `"nodes"`,
            the listed nodes if not all in order, and `"selectors"`, 0 or 1 for every node.
        length: `T`, the tokens in a row.
        max_nodes: `N`, the node slots in a row.
        batch_size: `B`, the rows on one device. The last batch is filled with masked rows.
        pad_token: The padding value of `tokens`.
        fill: The padding value of `node_y`, as in `{"labels": -100}`. The default is zero.
        shuffle: Whether each epoch has a new order, derived from `seed` and the epoch number.
        seed: The random seed, a non-negative integer.
        weights: `float[G]`, the relative sampling frequency of each graph. See `GraphLoader`.
        epoch_size: The number of graphs sampled in an epoch. The default is `G`.
        sampler: A `jbatch.extend.Sampler` that returns the graph ids of each epoch, one for each
            row, instead of `shuffle` and `weights`.
        sharding: The devices to transfer each batch to. See `GraphLoader`.
        merge_device_axis: Whether arrays are `[devices * B, ...]`, not `[devices, B, ...]`.
            `sharding` may then have any spec, which also applies to the axes after the first.
        stack: The number of steps to stack on a leading axis, for `lax.scan`.
        prefetch: The number of blocks of steps that a thread keeps ready, or 0 for no thread.

    Attributes:
        cut_tokens: The number of tokens that are truncated.
        cut_nodes: The number of listed nodes whose tokens are all truncated.

    Examples:
        >>> graph = {"tokens": [7, 8, 9], "token_counts": [1, 2], "labels": [0, 1]}
        >>> (batch,) = jbatch.NodeSequenceLoader([graph], 5, 3, batch_size=1, pad_token=99)
        >>> batch.tokens.tolist(), batch.segment_ids.tolist(), batch.nodes.tolist()
        ([[99, 99, 7, 8, 9]], [[3, 3, 1, 2, 2]], [[-1, 0, 1]])
    """

    def __init__(
        self,
        examples: Iterable[Mapping[str, Any]],
        length: int,
        max_nodes: int,
        *,
        batch_size: int,
        pad_token: int = 0,
        fill: Fill | None = None,
        shuffle: bool = False,
        seed: int = 0,
        weights: ArrayLike | None = None,
        epoch_size: int | None = None,
        sampler: Sampler | None = None,
        sharding: Sharding = None,
        merge_device_axis: bool = False,
        stack: int | None = None,
        prefetch: int = 0,
    ) -> None:
        placement = make_placement(sharding, stack, merge_device_axis)
        batch_size = check_integer("batch_size", batch_size)
        length = check_integer("length", length)
        max_nodes = check_integer("max_nodes", max_nodes)
        graphs = list(copy_examples(examples))
        sequences = NodeSequences(graphs, range(len(graphs)), length, max_nodes)
        self._sequences = sequences
        self.cut_tokens = sequences.cut_tokens
        self.cut_nodes = sequences.cut_nodes
        order: dict[str, Any] = {"shuffle": bool(shuffle), "seed": check_seed(seed)}
        budget = {"length": length, "max_nodes": max_nodes}
        epoch_sampler = RegularEpochs(
            len(graphs), 1, weights=weights, epoch_size=epoch_size, **order
        )
        order |= describe_weights(epoch_sampler.weights, epoch_sampler.epoch_size)
        planned_sampler = SamplerPart(epoch_sampler, budget, order, (batch_size,))
        get_limits = partial(BinLimits.from_count, len(graphs), 1)
        planned_sampler = planned_sampler.with_user_sampler(sampler, get_limits)
        get_description = partial(digest_arrays, sequences.columns.starts)
        source = StoredSource(sequences, partial(_get_output_spans, sequences), get_description)
        gatherer = sequences.make_gatherer((*placement.leading_shape, batch_size), pad_token, fill)
        layout = GatherLayout([gatherer], _get_output_mask)
        super().__init__(source, planned_sampler, layout, placement, prefetch, "node slot")

    def report(self) -> Report:
        """Returns the padding statistics of epoch 0, after truncation. Its budget is for one row.

        Examples:
            >>> graph = {"tokens": [7, 8, 9], "token_counts": [1, 2], "labels": [0, 1]}
            >>> jbatch.NodeSequenceLoader([graph], 4, 4, batch_size=1).report().fill
            {'n_token': 0.75, 'n_slot': 0.5, 'n_graph': 1.0}
        """
        budget = self._sequences.length_by_axis
        sizes = self._sequences.columns.counts[:, :-1].T
        return Report._from_counts(
            count_rows(self.epoch(0).schedule, sizes, [budget]),
            sizes=dict(zip(list(budget)[:-1], sizes, strict=True)),
            budgets=[budget],
            skipped=np.zeros(0, np.int64),
            noun="graph",
            notes=[
                f"Cut tokens: {self.cut_tokens:,}. Cut nodes: {self.cut_nodes:,}.",
                "Budgets are for one row.",
            ],
        )

    def predict(  # type: ignore[override]  # It also returns a mask, and takes no `per`.
        self, fn: Callable[[NodeSequenceBatch], Any], *, missing: Any = 0
    ) -> tuple[Any, np.ndarray]:
        """Calls `fn` on every batch, and maps its outputs back to all nodes of all graphs.

        Args:
            fn: Takes a batch, and returns a pytree of `[B, N, ...]`.
            missing: The value of the rows of nodes without a slot.

        Returns:
            The same pytree with a row for each node, and a mask of the nodes that had a slot.
        """
        ids = np.arange(len(self._sequences.columns))
        node_indices, node_count = _get_output_spans(self._sequences, None).get_output_indices(ids)
        has_prediction = np.zeros(node_count, bool)
        has_prediction[node_indices] = True
        return super().predict(fn, missing=missing), has_prediction


def _get_output_spans(sequences: NodeSequences, per: object) -> OutputSpans:
    columns = sequences.columns
    node_count = int(sequences.n_node.sum())
    return OutputSpans(
        columns.starts[:, 1], columns.counts[:, 1], node_count, sequences.node_indices
    )


def _get_output_mask(batch: NodeSequenceBatch, per: object) -> OutputMask:
    return OutputMask(batch.node_mask)
