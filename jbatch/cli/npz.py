"""Reads a `.npz` file of concatenated graphs."""

from typing import Any
from zipfile import is_zipfile

import numpy as np

from jbatch._src.core.locations import PathLike, parse_location
from jbatch._src.graphs.store import GraphStore

_STRUCTURE_KEYS = ("n_node", "n_edge", "senders", "receivers")


def read_npz(path: PathLike) -> GraphStore:
    """Returns the graphs in a `.npz` file.

    Args:
        path: The file. Its keys are the dotted arguments of `GraphStore.from_arrays`, such as
            `n_node` and `nodes.feat`, or `n_node.bus` and `nodes.bus.feat` for heterogeneous
            graphs. Other keys are ignored.
    """
    location = parse_location(path)
    with location.open("rb") as file:
        if not is_zipfile(file):
            raise ValueError(f"{path} is not a .npz file or a store directory.")
    arguments: dict[str, Any] = {}
    with location.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        for key in archive.files:
            *parent_names, leaf_name = key.split(".")
            if key.partition(".")[0] in (*_STRUCTURE_KEYS, "nodes", "edges", "globals"):
                subtree = arguments
                for parent_name in parent_names:
                    subtree = subtree.setdefault(parent_name, {})
                subtree[leaf_name] = archive[key]
    missing_keys = [key for key in _STRUCTURE_KEYS if key not in arguments]
    if missing_keys:
        raise ValueError(f"{path} is missing the keys {', '.join(missing_keys)}.")
    return GraphStore.from_arrays(**arguments)
