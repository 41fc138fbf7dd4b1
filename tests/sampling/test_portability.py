"""Plans and splits do not depend on the CPU or on the streams of numpy's `Generator`."""

import json
import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import repeated_ids
import saved_loaders

import jbatch

TESTS_DIRECTORY = Path(__file__).parents[1]
SAMPLES = json.loads((TESTS_DIRECTORY / "formats" / "unstable-sort-2.json").read_text())
SIMD_FEATURES = np.show_config("dicts")["SIMD Extensions"].get("found", [])
HAS_AVX2 = bool({"AVX2", "X86_V3"} & set(SIMD_FEATURES))
HAS_AVX512 = bool({"AVX512_SKX", "X86_V4"} & set(SIMD_FEATURES))


def test_plans_are_equal_without_simd():
    environment = os.environ | {"NPY_DISABLE_CPU_FEATURES": " ".join(SIMD_FEATURES)}
    command = [sys.executable, TESTS_DIRECTORY / "repeated_ids.py"]
    output = subprocess.check_output(command, env=environment, timeout=120)
    assert json.loads(output) == repeated_ids.make_sample()


@pytest.mark.parametrize("sort_name", SAMPLES)
def test_state_saved_with_unstable_sort_resumes(sort_name):
    if sort_name == "avx2" and (HAS_AVX512 or not HAS_AVX2):
        pytest.skip("numpy does not sort with AVX2 on this CPU.")
    sample = SAMPLES[sort_name]
    loader = repeated_ids.make_loader()
    loader.set_state(sample["loader_state"])
    assert saved_loaders.list_examples(loader) == sample["loader_remaining"]

    sampler = repeated_ids.make_sampler()
    sampler.load_state_dict(sample["sampler_state"])
    bins = list(islice(sampler, 2))
    resumed_sampler = repeated_ids.make_sampler()
    resumed_sampler.load_state_dict(sampler.state_dict())
    assert bins + list(resumed_sampler) == sample["sampler_remaining"]
    assert list(resumed_sampler) == list(repeated_ids.make_sampler())


@pytest.mark.parametrize("direction", [-np.inf, np.inf])
def test_buckets_do_not_depend_on_last_bit_of_geomspace(direction, monkeypatch):
    # Every power of two from 8 to 1,024 is a threshold.
    node_counts = [*range(8, 1025), *[512] * 2000]
    graphs = jbatch.GraphStore.from_graphs({"num_nodes": count} for count in node_counts)
    geomspace = np.geomspace
    monkeypatch.setattr(
        np, "geomspace", lambda *args: np.nextafter(geomspace(*args).round(9), direction)
    )
    assert jbatch.GraphLoader(graphs, batch_size=8, n_buckets=2).budgets[0].max_nodes == 512


def test_store_split_equals_recorded_partition():
    store = jbatch.GraphStore.from_graphs({"num_nodes": count} for count in range(12))
    subsets = store.split([0.5, 0.25, 0.25], seed=7)
    assert [subset.sizes["n_node"].tolist() for subset in subsets] == [
        [0, 1, 3, 4, 6, 10],
        [2, 7, 8],
        [5, 9, 11],
    ]
