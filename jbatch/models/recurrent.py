"""LSTMs whose state is unchanged by padding tokens."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jbatch._src.sequences.node_sequence_batches import NodeSequenceBatch
from jbatch.nn import zero_padding

State = tuple[jax.Array, jax.Array]


class _MaskedLSTM(nnx.Module):
    def __init__(self, in_features: int, width: int, rngs: nnx.Rngs) -> None:
        self.width = width
        self.cell = nnx.OptimizedLSTMCell(in_features, width, rngs=rngs)

    def make_zero_state(self, batch_size: int) -> State:
        return jnp.zeros((batch_size, self.width)), jnp.zeros((batch_size, self.width))

    def __call__(
        self, inputs: jax.Array, mask: ArrayLike, state: State | None = None
    ) -> tuple[jax.Array, State]:
        def run_step(state: State, step: tuple[jax.Array, jax.Array]) -> tuple[State, jax.Array]:
            step_inputs, step_mask = step
            new_state, outputs = self.cell(state, step_inputs)
            return jax.tree.map(partial(jnp.where, step_mask[:, None]), new_state, state), outputs

        if state is None:
            state = self.make_zero_state(len(inputs))
        time_major = (inputs.swapaxes(0, 1), jnp.transpose(mask))
        state, outputs = jax.lax.scan(run_step, state, time_major)
        return zero_padding(outputs.swapaxes(0, 1), mask), state


class GraphLSTM(nnx.Module):
    """Classifies a program from its tokens.

    Args:
        vocabulary_size: The number of token ids. The id `vocabulary_size` is valid for padding.
        n_classes: The number of output classes.
        width: The size of the embeddings and of the hidden state.
        rngs: The RNG streams for parameter initialisation.

    Examples:
        >>> from flax import nnx
        >>> model = jbatch.models.GraphLSTM(10, 2, rngs=nnx.Rngs(0))
        >>> model(*jbatch.pad_sequences([[1, 2], [3]], 4)).shape
        (2, 2)
    """

    def __init__(
        self, vocabulary_size: int, n_classes: int, *, width: int = 32, rngs: nnx.Rngs
    ) -> None:
        self.embed = nnx.Embed(vocabulary_size + 1, width, rngs=rngs)
        self.lstm = _MaskedLSTM(width, width, rngs)
        self.decode = nnx.Linear(width, n_classes, rngs=rngs)

    def __call__(self, tokens: ArrayLike, mask: ArrayLike) -> jax.Array:
        """Maps `int[B, T]` and `bool[B, T]` to logits `[B, n_classes]`."""
        outputs, _ = self.lstm(self.embed(jnp.asarray(tokens)), mask)
        return self.decode(outputs.max(axis=1, where=jnp.expand_dims(mask, -1), initial=-1))


class NodeLSTM(nnx.Module):
    """Classifies nodes, each encoded as the sum of its token embeddings and its selector vector.

    Args:
        vocabulary_size: The number of token ids. The id `vocabulary_size` is valid for padding.
        n_classes: The number of output classes.
        width: The size of the embeddings and of the hidden state.
        rngs: The RNG streams for parameter initialisation.

    Examples:
        >>> from flax import nnx
        >>> graph = {"tokens": [7, 8, 9], "token_counts": [1, 2], "labels": [0, 1]}
        >>> (batch,) = jbatch.NodeSequenceLoader([graph], 5, 3, batch_size=1)
        >>> jbatch.models.NodeLSTM(10, 2, rngs=nnx.Rngs(0))(batch).shape
        (1, 3, 2)
    """

    def __init__(
        self, vocabulary_size: int, n_classes: int, *, width: int = 32, rngs: nnx.Rngs
    ) -> None:
        self.embed = nnx.Embed(vocabulary_size + 1, width, rngs=rngs)
        self.lstm = _MaskedLSTM(width + 2, width, rngs)
        self.decode = nnx.Linear(width, n_classes, rngs=rngs)

    def __call__(self, batch: NodeSequenceBatch) -> jax.Array:
        """Returns logits `[B, N, n_classes]`."""
        sum_by_node = jax.vmap(partial(jax.ops.segment_sum, num_segments=batch.nodes.shape[-1]))
        token_embeddings = self.embed(jnp.asarray(batch.tokens))
        node_embeddings = sum_by_node(token_embeddings, batch.segment_ids)
        inputs = jnp.concatenate([node_embeddings, batch.selector_vectors], axis=-1)
        outputs, _ = self.lstm(inputs, batch.node_mask)
        return self.decode(outputs)


class LanguageModel(nnx.Module):
    """Predicts the next token, carrying the LSTM state across consecutive BPTT windows.

    Args:
        vocabulary_size: The number of token ids. The id `vocabulary_size` is valid for padding.
        width: The size of the embeddings and of the hidden state.
        rngs: The RNG streams for parameter initialisation.

    Examples:
        >>> from flax import nnx
        >>> model = jbatch.models.LanguageModel(7, rngs=nnx.Rngs(0))
        >>> state = model.initial_state(2)
        >>> for batch in jbatch.BPTTLoader(range(7), 2, batch_size=2):
        ...     logits, state = model(batch.inputs, batch.mask, state)
        >>> logits.shape
        (2, 2, 7)
    """

    def __init__(self, vocabulary_size: int, *, width: int = 64, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(vocabulary_size + 1, width, rngs=rngs)
        self.lstm = _MaskedLSTM(width, width, rngs)
        self.decode = nnx.Linear(width, vocabulary_size, rngs=rngs)

    def initial_state(self, lanes: int) -> State:
        """Returns the zero state that starts an epoch, for a batch size of `lanes`."""
        return self.lstm.make_zero_state(lanes)

    def __call__(
        self, inputs: ArrayLike, mask: ArrayLike, state: State | None = None
    ) -> tuple[jax.Array, State]:
        """Maps `int[B, T]` and `bool[B, T]` to logits `[B, T, vocabulary_size]` and the state."""
        outputs, state = self.lstm(self.embed(jnp.asarray(inputs)), mask, state)
        return self.decode(outputs), state
