"""Every loader and layout yields the batches whose digests are recorded."""

import json
from pathlib import Path

import pytest
import saved_loaders
from epoch_digests import BATCH_FACTORIES, compute_digest

FORMATS = Path(__file__).parents[1] / "formats"
EXPECTED_DIGESTS = json.loads((FORMATS / "digests.json").read_text())
SAVED_STATES = json.loads((FORMATS / "states-2-more-loaders.json").read_text())


@pytest.mark.parametrize("name", BATCH_FACTORIES)
def test_epoch_matches_recorded_digest(name):
    assert compute_digest(BATCH_FACTORIES[name]()) == EXPECTED_DIGESTS[name]


@pytest.mark.parametrize("stack", [None, 4])
@pytest.mark.parametrize("name", saved_loaders.LOADERS_SINCE_FORMAT_2)
def test_format_2_state_resumes_remaining_examples(name, stack):
    samples = [sample for sample in SAVED_STATES if sample["loader"] == name]
    assert samples
    for sample in samples:
        loader = saved_loaders.LOADERS_SINCE_FORMAT_2[name](stack=stack)
        loader.set_state(sample["state"])
        assert saved_loaders.list_examples(loader) == sample["remaining"]
