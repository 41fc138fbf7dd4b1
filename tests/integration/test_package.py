"""The public names, the import rules between packages, and the optional dependencies."""

import ast
import sys
from graphlib import TopologicalSorter
from importlib.metadata import version
from pathlib import Path

import pytest
from helpers import run_python

import jbatch

ROOT = Path(jbatch.__file__).parent
# Each package imports only the packages before it, and the libraries listed for it.
LIBRARIES_BY_PACKAGE = {
    "core": {"cloudpickle", "fsspec", "jax"},
    "packing": set(),
    "sampling": set(),
    "kernel": {"llvmlite", "numba"},
    "radius": {"jax", "jraph", "vesin"},
    "columns": {"jax"},
    "ingest": {"jax", "jraph", "ml_dtypes"},
    "formats": {"jax", "jraph", "pandas", "pyarrow", "torch", "torch_geometric"},
    "store": {"jax", "jraph", "ml_dtypes", "tqdm"},
    "gather": {"jax"},
    "loader": {"grain", "jax", "matplotlib", "tqdm"},
    "atoms": {"ase", "jax", "jraph", "scipy", "vesin"},
    "graphs": {"jax", "jraph"},
    "inflight": {"jax"},
    "neighbors": {"jax", "jraph"},
    "sequences": {"jax"},
    "items": {"jax", "jraph"},
    "nn": {"flax", "jax"},
    "models": {"flax", "jax", "optax"},
    "programl": {"jax", "jraph", "networkx"},
    "torch": {"jax", "jraph", "torch", "torch_geometric"},
}
PATH_BY_MODULE = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path
    for path in ROOT.rglob("*.py")
}


def get_package(module):
    return module.removeprefix("jbatch.").removeprefix("_src.").split(".")[0]


def iterate_imports(path):
    """Yields every name that a file imports, in functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_public_names_are_pinned():
    assert " ".join(jbatch.__all__) == (
        "AtomStatistics BPTTLoader Batch Budget BudgetError BudgetSampler Collated Epoch "
        "GraphLoader GraphStore GraphStream InFlightBatcher ItemBatch ItemLoader NeighborLoader "
        "NodeSequenceBatch NodeSequenceLoader PackedBatch PaddingCheck Plan Report SequenceBatch "
        "SequenceLoader SequenceStore SequenceStream StaticCollater WindowBatch balanced_weights "
        "bptt_slices check_padding collate compute_atom_statistics datasets dynamically_batch "
        "extend models nn pack pad_sequences programl radius_graph"
    )
    assert all(getattr(jbatch, name).__doc__ for name in jbatch.__all__)


def test_version_matches_distribution():
    assert jbatch.__version__ == version("jbatch-jax")


def test_every_private_package_has_import_rule():
    packages = {path.parent.name for path in ROOT.glob("_src/*/__init__.py")}
    assert packages <= LIBRARIES_BY_PACKAGE.keys()


@pytest.mark.parametrize("package", LIBRARIES_BY_PACKAGE)
def test_package_imports_only_lower_packages(package):
    order = list(LIBRARIES_BY_PACKAGE)
    allowed_packages = order[: order.index(package) + 1]
    allowed_libraries = LIBRARIES_BY_PACKAGE[package] | sys.stdlib_module_names | {"numpy"}
    paths = [path for module, path in PATH_BY_MODULE.items() if get_package(module) == package]
    assert paths
    for path in paths:
        for name in iterate_imports(path):
            if name.startswith("jbatch."):
                assert get_package(name) in allowed_packages, (path, name)
            else:
                assert name.split(".")[0] in allowed_libraries, (path, name)
                assert "._src" not in name, (path, name)


def test_modules_have_no_import_cycle():
    dependencies = {
        module: {
            candidate
            for name in iterate_imports(path)
            for candidate in (name, name.rpartition(".")[0])
            if candidate in PATH_BY_MODULE
        }
        for module, path in PATH_BY_MODULE.items()
    }
    assert len(list(TopologicalSorter(dependencies).static_order())) == len(PATH_BY_MODULE)


def test_import_is_lazy_and_sampling_needs_only_numpy():
    run_python("""
import sys
import jbatch
assert "numpy" not in sys.modules
sys.modules.update(dict.fromkeys(["jax", "jraph", "numba", "torch"]))
from jbatch import Budget, BudgetSampler, Plan, balanced_weights, bptt_slices
assert len(jbatch.pack([2, 2, 2], 4)) == 2
""")


def test_only_shim_needs_torch_and_names_its_extra():
    output = run_python("""
import sys
sys.modules.update(dict.fromkeys(["torch", "torch_geometric", "grain"]))
from jbatch import *
try:
    import jbatch.torch
except ImportError as error:
    print(error)
""")
    assert "jbatch-jax[torch]" in output


def test_kernel_works_without_cache_directory():
    # Without locators, numba finds no directory for a file's cache.
    output = run_python(
        """
from numba.core import caching
caching.CacheImpl._locator_classes = []
import jbatch
from jbatch._src.kernel.gather import gather
batch = jbatch.collate([{"num_nodes": 2}], jbatch.Budget(n_node=3, n_edge=1, n_graph=2))
print(batch.graph.n_node, gather.call.stats.cache_path)
"""
    )
    assert output.strip() == "[2 1] None"
