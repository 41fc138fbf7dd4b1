"""A loader and a sampler whose plans sort equal keys, for `formats/unstable-sort-2.json`.

Run as a script, it prints their states.
"""

import json
from itertools import islice

import numpy as np
import saved_loaders

import jbatch

NODE_COUNTS = [1 + index * 7 % 12 for index in range(40)]
WEIGHTS = [1 + index % 5 * 6 for index in range(40)]
STEP_COUNT = 41


def make_loader():
    graphs = [{"num_nodes": count} for count in NODE_COUNTS]
    return jbatch.GraphLoader(graphs, batch_size=3, n_buckets=3, weights=WEIGHTS, epoch_size=500)


def make_sampler():
    sizes = {"n_node": NODE_COUNTS, "n_edge": np.zeros(40, int)}
    return jbatch.BudgetSampler(sizes, make_loader().budgets, weights=WEIGHTS, epoch_size=500)


def make_sample():
    """Returns the states of the loader and the sampler in mid-epoch, and the ids that remain."""
    loader = make_loader()
    sampler = make_sampler()
    batches = iter(loader)
    bins = iter(sampler)
    list(islice(zip(batches, bins, strict=True), STEP_COUNT))
    return {
        "loader_state": loader.get_state(),
        "sampler_state": sampler.state_dict(),
        "loader_remaining": saved_loaders.list_examples(batches),
        "sampler_remaining": list(bins),
    }


if __name__ == "__main__":
    print(json.dumps(make_sample()))
