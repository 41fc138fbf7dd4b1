"""The original APIs of PyG, DGL GraphBolt and torchnlp, and a bridge between torch and JAX."""

from jbatch._src.core.extras import require_extra

with require_extra("torch", "jbatch.torch"):
    import torch  # noqa: F401  # Imported only to check that it is installed.
    import torch_geometric  # noqa: F401  # Imported only to check that it is installed.

from jbatch.torch.bptt import BPTTBatchSampler, BPTTSampler
from jbatch.torch.bridge import from_pyg, to_pyg
from jbatch.torch.dynamic_sampler import DynamicBatchSampler
from jbatch.torch.loader import Collater, DataLoader
from jbatch.torch.minibatch import ItemSet, ItemSetDict, MinibatchSampler

__all__ = [
    "BPTTBatchSampler",
    "BPTTSampler",
    "Collater",
    "DataLoader",
    "DynamicBatchSampler",
    "ItemSet",
    "ItemSetDict",
    "MinibatchSampler",
    "from_pyg",
    "to_pyg",
]
