"""Settings for the tests and the doctests. They must be made before JAX starts."""

import doctest
import os
import re
import sys

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")  # A GPU's is below float32.
os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("MPLBACKEND", "agg")

import jax.experimental
import numpy as np
import pytest

import jbatch

# Too large to install twice, so `--colab` skips the files and tests that import them.
OPTIONAL_MODULES = (
    "keras",
    "torch",
    "torch_geometric",
    "ase",
    "datasets",
    "equinox",
    "zensical",
)
OPTIONAL_IMPORT_PATTERN = re.compile(
    rf"^(import|from) (jbatch\.)?({'|'.join(OPTIONAL_MODULES)})\b", re.MULTILINE
)

if not hasattr(jax, "enable_x64"):  # Colab's JAX has it under its earlier name.
    jax.enable_x64 = jax.experimental.enable_x64


def pytest_addoption(parser):
    parser.addoption("--colab", action="store_true", help="skip tests that need torch or Keras")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("colab") and collection_path.suffix == ".py":
        # The tests are not in tests/torch, which would be importable where torch is not installed.
        in_shim = collection_path.parent.name in ("torch", "torch_shim")
        if in_shim or OPTIONAL_IMPORT_PATTERN.search(collection_path.read_text("utf-8")):
            return True
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except (ImportError, doctest.UnexpectedException) as raised:
        error = raised if isinstance(raised, ImportError) else raised.exc_info[1]
        # An extra's error may be raised from the one that names the module.
        missing = getattr(error, "name", None) or getattr(error.__cause__, "name", None)
        if item.config.getoption("colab") and missing in OPTIONAL_MODULES:
            pytest.skip(f"needs {missing}")
        raise


@pytest.fixture(autouse=True)
def _populate_doctest_namespace(doctest_namespace):
    doctest_namespace.update(jbatch=jbatch, np=np)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.manual_seed(0)
