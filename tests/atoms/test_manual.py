"""The manual's code for mlip and nequix is the code that the benchmarks run."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_manual_shows_conversion_code_of_benchmarks():
    page = (ROOT / "docs" / "potentials.md").read_text("utf-8")
    blocks = re.findall(r"^```py\n(.*?)^```", page, re.M | re.S)
    for block, library in zip(blocks, ("mlip", "nequix"), strict=True):
        assert block in (ROOT / "benchmarks" / f"{library}_training.py").read_text("utf-8")
        assert len(list(filter(None, block.splitlines()))) <= 12
