"""Fixed-shape batches of graphs and sequences, so that a jitted JAX step compiles once.

Each name is imported on first access, so `import jbatch` imports neither numpy nor JAX. If JAX
is already imported, so are the batch types, which `jax.export.deserialize` must know.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jbatch import datasets, extend, models, nn, programl
    from jbatch._src.atoms.reader import radius_graph
    from jbatch._src.atoms.statistics import AtomStatistics, compute_atom_statistics
    from jbatch._src.graphs.batch import Batch
    from jbatch._src.graphs.collate import collate
    from jbatch._src.graphs.dynamically_batch import dynamically_batch
    from jbatch._src.graphs.loader import GraphLoader
    from jbatch._src.graphs.store import GraphStore
    from jbatch._src.graphs.stream import GraphStream
    from jbatch._src.inflight.batcher import InFlightBatcher
    from jbatch._src.items.loader import ItemBatch, ItemLoader
    from jbatch._src.items.static_collater import Collated, StaticCollater
    from jbatch._src.loader.epochs import Epoch
    from jbatch._src.loader.report import Report
    from jbatch._src.neighbors.loader import NeighborLoader
    from jbatch._src.packing.plan import Plan
    from jbatch._src.sampling.budget import Budget
    from jbatch._src.sampling.budget_sampler import BudgetSampler
    from jbatch._src.sampling.pack import pack
    from jbatch._src.sampling.standard_lengths import BudgetError
    from jbatch._src.sampling.weights import balanced_weights
    from jbatch._src.sequences.batches import PackedBatch, SequenceBatch, WindowBatch
    from jbatch._src.sequences.bptt_loader import BPTTLoader
    from jbatch._src.sequences.bptt_windows import bptt_slices
    from jbatch._src.sequences.loader import SequenceLoader
    from jbatch._src.sequences.node_sequence_batches import NodeSequenceBatch
    from jbatch._src.sequences.node_sequence_loader import NodeSequenceLoader
    from jbatch._src.sequences.pad_sequences import pad_sequences
    from jbatch._src.sequences.store import SequenceStore
    from jbatch._src.sequences.stream import SequenceStream
    from jbatch.nn.check import PaddingCheck, check_padding

__version__ = "0.1.0"

_MODULE_BY_NAME = {
    "AtomStatistics": "jbatch._src.atoms.statistics",
    "BPTTLoader": "jbatch._src.sequences.bptt_loader",
    "Batch": "jbatch._src.graphs.batch",
    "Budget": "jbatch._src.sampling.budget",
    "BudgetError": "jbatch._src.sampling.standard_lengths",
    "BudgetSampler": "jbatch._src.sampling.budget_sampler",
    "Collated": "jbatch._src.items.static_collater",
    "Epoch": "jbatch._src.loader.epochs",
    "GraphLoader": "jbatch._src.graphs.loader",
    "GraphStore": "jbatch._src.graphs.store",
    "GraphStream": "jbatch._src.graphs.stream",
    "InFlightBatcher": "jbatch._src.inflight.batcher",
    "ItemBatch": "jbatch._src.items.loader",
    "ItemLoader": "jbatch._src.items.loader",
    "NeighborLoader": "jbatch._src.neighbors.loader",
    "NodeSequenceBatch": "jbatch._src.sequences.node_sequence_batches",
    "NodeSequenceLoader": "jbatch._src.sequences.node_sequence_loader",
    "PackedBatch": "jbatch._src.sequences.batches",
    "PaddingCheck": "jbatch.nn.check",
    "Plan": "jbatch._src.packing.plan",
    "Report": "jbatch._src.loader.report",
    "SequenceBatch": "jbatch._src.sequences.batches",
    "SequenceLoader": "jbatch._src.sequences.loader",
    "SequenceStore": "jbatch._src.sequences.store",
    "SequenceStream": "jbatch._src.sequences.stream",
    "StaticCollater": "jbatch._src.items.static_collater",
    "WindowBatch": "jbatch._src.sequences.batches",
    "balanced_weights": "jbatch._src.sampling.weights",
    "bptt_slices": "jbatch._src.sequences.bptt_windows",
    "check_padding": "jbatch.nn.check",
    "collate": "jbatch._src.graphs.collate",
    "compute_atom_statistics": "jbatch._src.atoms.statistics",
    "dynamically_batch": "jbatch._src.graphs.dynamically_batch",
    "pack": "jbatch._src.sampling.pack",
    "pad_sequences": "jbatch._src.sequences.pad_sequences",
    "radius_graph": "jbatch._src.atoms.reader",
}


__all__ = [
    "AtomStatistics",
    "BPTTLoader",
    "Batch",
    "Budget",
    "BudgetError",
    "BudgetSampler",
    "Collated",
    "Epoch",
    "GraphLoader",
    "GraphStore",
    "GraphStream",
    "InFlightBatcher",
    "ItemBatch",
    "ItemLoader",
    "NeighborLoader",
    "NodeSequenceBatch",
    "NodeSequenceLoader",
    "PackedBatch",
    "PaddingCheck",
    "Plan",
    "Report",
    "SequenceBatch",
    "SequenceLoader",
    "SequenceStore",
    "SequenceStream",
    "StaticCollater",
    "WindowBatch",
    "balanced_weights",
    "bptt_slices",
    "check_padding",
    "collate",
    "compute_atom_statistics",
    "datasets",
    "dynamically_batch",
    "extend",
    "models",
    "nn",
    "pack",
    "pad_sequences",
    "programl",
    "radius_graph",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'jbatch' has no attribute {name!r}")
    if name not in _MODULE_BY_NAME:
        return import_module(f"jbatch.{name}")
    value = getattr(import_module(_MODULE_BY_NAME[name]), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__


if "jax" in sys.modules:
    for _name in ("Batch", "Collated", "ItemBatch", "NodeSequenceBatch", "SequenceBatch"):
        import_module(_MODULE_BY_NAME[_name])
