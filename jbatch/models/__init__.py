"""Small Flax NNX reference models. Each gives an example the same output in any batch."""

from jbatch.models.graph_sage import GraphSAGE
from jbatch.models.graphs import GGNN, ForceField, GraphNet
from jbatch.models.recurrent import GraphLSTM, LanguageModel, NodeLSTM
from jbatch.models.training import TrainStep
from jbatch.models.transformer import GraphTransformer
from jbatch.models.zero_r import ZeroR

__all__ = [
    "GGNN",
    "ForceField",
    "GraphLSTM",
    "GraphNet",
    "GraphSAGE",
    "GraphTransformer",
    "LanguageModel",
    "NodeLSTM",
    "TrainStep",
    "ZeroR",
]
