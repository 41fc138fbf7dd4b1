"""The streams whose states are in `formats/stream-states-1.json`. They must never change."""

import numpy as np

import jbatch

TEXTS = [np.arange(index * 7 % 23 + 1) + 100 * index for index in range(60)]
GRAPHS = [{"x": np.full((index * 5 % 9 + 1, 1), index, np.int32)} for index in range(60)]


class CountingIterator:
    """An iterator with a state, which counts the examples that it yields."""

    def __init__(self, examples):
        self.examples = examples
        self.index = 0
        self.read_count = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.index >= len(self.examples):
            raise StopIteration
        self.index += 1
        self.read_count += 1
        return self.examples[self.index - 1]

    def get_state(self):
        return {"index": self.index}

    def set_state(self, state):
        self.index = state["index"]


STREAMS = {
    "graphs": lambda: jbatch.GraphStream(
        iter(GRAPHS), jbatch.Budget(n_node=16, n_edge=1, n_graph=5), lookahead=11
    ),
    "split": lambda: jbatch.SequenceStream(
        CountingIterator(TEXTS), 12, batch_size=3, layout="packed", overlong="split", lookahead=9
    ),
    "concatenated": lambda: jbatch.SequenceStream(
        TEXTS, 16, batch_size=2, layout="concatenated", lookahead=9
    ),
}
