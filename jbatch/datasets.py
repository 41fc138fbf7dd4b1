"""A dataset that needs no download: the running Python's standard library, as program graphs.

The data is generated at run time from files under the Python Software Foundation License,
so it differs slightly between Python versions.
"""

from __future__ import annotations

import ast
import sysconfig
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jbatch._src.core.ragged import compute_starts
from jbatch._src.graphs.store import GraphStore
from jbatch._src.sequences.store import SequenceStore

__all__ = [
    "EDGE_TYPES",
    "NODE_TYPES",
    "VOCABULARY_SIZE",
    "Splits",
    "program_graphs",
    "program_tokens",
]

_BASE_CLASSES = (ast.stmt, ast.expr, ast.excepthandler, ast.pattern)
_AUXILIARY_CLASSES = (
    ast.arg,
    ast.arguments,
    ast.keyword,
    ast.comprehension,
    ast.withitem,
    ast.match_case,
)
_DERIVED_CLASSES = [cls for base in _BASE_CLASSES for cls in base.__subclasses__()]

NODE_TYPES = tuple(sorted(cls.__name__ for cls in (*_AUXILIARY_CLASSES, *_DERIVED_CLASSES)))
"""The names of the values of `nodes["type"]`."""

EDGE_TYPES = ("child", "parent", "next", "last use")
"""The names of the values of `edges["type"]`."""

VOCABULARY_SIZE = 2048
"""The number of token ids. Id 0 represents all out-of-vocabulary tokens."""

_TYPE_IDS = {getattr(ast, name): index for index, name in enumerate(NODE_TYPES)}
_CHILD_EDGE, _PARENT_EDGE, _NEXT_EDGE, _LAST_USE_EDGE = range(len(EDGE_TYPES))
_SKIPPED_DIRECTORIES = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idle_test",
    "lib2to3",
    "idlelib",
}
_FUNCTION_CLASSES = (ast.FunctionDef, ast.AsyncFunctionDef)
_BRANCH_CLASSES = (ast.If, ast.For, ast.AsyncFor, ast.While, ast.Try, ast.With)
_IDENTIFIER_ATTRIBUTES = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg", ast.keyword: "arg"}


class Splits(NamedTuple):
    """A dataset split by source file. `train` and `test` share the data of `all`."""

    train: Any
    test: Any
    all: Any


def _iterate_functions(body: list[Any]) -> Iterator[Any]:
    """Yields the functions and methods in `body`, excluding those nested in a function."""
    for node in body:
        if isinstance(node, _FUNCTION_CLASSES):
            yield node
        elif isinstance(node, (ast.ClassDef, *_BRANCH_CLASSES)):
            yield from _iterate_functions(node.body + getattr(node, "orelse", []))


def _tokenize_node(node: Any) -> list[str]:
    """Returns the source tokens of `node` itself, excluding those of its children."""
    node_class = type(node)
    if node_class in _IDENTIFIER_ATTRIBUTES:
        identifier = getattr(node, _IDENTIFIER_ATTRIBUTES[node_class]) or "**"
        return [token for token in identifier.split("_") if token]
    if node_class is ast.Constant:
        return str(node.value).split()[:8] if isinstance(node.value, str) else [repr(node.value)]
    if node_class in _FUNCTION_CLASSES:
        return ["def", *filter(None, node.name.split("_"))]
    operators = getattr(node, "ops", None) or [getattr(node, "op", node)]
    return [type(operator).__name__.lower() for operator in operators]


class _Corpus:
    """Accumulates the syntax graphs of functions in flat, row-major lists."""

    def __init__(self) -> None:
        self.nodes: list[int] = []  # Per node: type, label, token count.
        self.edges: list[int] = []  # Per edge: sender, receiver, type.
        self.graphs: list[int] = []  # Per graph: node count, edge count, label, is held out.
        self.tokens: list[str] = []
        self.names: list[str] = []

    def add_function(self, function: Any, relative_path: str) -> None:
        """Appends the graph of `function`, from the file `relative_path`, in preorder."""
        nodes = self.nodes
        edges = self.edges
        edge_start = len(edges)
        node_count = 0
        last_use_by_name: dict[str, int] = {}
        has_nested_branch = False
        # Each entry: a node, its parent's index, whether it is inside a branch, and the indices
        # of its visited siblings, in a list that all siblings share.
        stack: list[tuple[Any, int, bool, list[int]]] = [(function, -1, False, [])]
        while stack:
            node, parent_index, in_branch, siblings = stack.pop()
            index = node_count
            node_count += 1
            tokens = _tokenize_node(node)
            nodes += (_TYPE_IDS[type(node)], in_branch, len(tokens))
            self.tokens += tokens
            if parent_index >= 0:
                edges += (parent_index, index, _CHILD_EDGE, index, parent_index, _PARENT_EDGE)
            if siblings:
                edges += (siblings[-1], index, _NEXT_EDGE)
            siblings.append(index)
            name = node.arg if type(node) is ast.arg else getattr(node, "id", None)
            if name:
                if name in last_use_by_name:
                    edges += (last_use_by_name[name], index, _LAST_USE_EDGE)
                last_use_by_name[name] = index
            is_branch = isinstance(node, _BRANCH_CLASSES)
            has_nested_branch |= is_branch and in_branch
            context: tuple[int, bool, list[int]] = (index, in_branch or is_branch, [])
            children = [child for child in ast.iter_child_nodes(node) if type(child) in _TYPE_IDS]
            stack += [(child, *context) for child in reversed(children)]
        edge_count = (len(edges) - edge_start) // 3
        is_held_out = zlib.crc32(relative_path.encode()) % 5 == 0
        self.graphs += (node_count, edge_count, has_nested_branch, is_held_out)
        self.names.append(f"{relative_path}:{function.name}")


def _parse_standard_library() -> _Corpus:
    root = Path(sysconfig.get_path("stdlib"))
    entries = [entry for entry in root.iterdir() if entry.name not in _SKIPPED_DIRECTORIES]
    paths = [path for entry in entries for path in (entry, *entry.rglob("*.py"))]
    corpus = _Corpus()
    for path in sorted(paths):
        relative_path = path.relative_to(root)
        if path.suffix == ".py" and not _SKIPPED_DIRECTORIES.intersection(relative_path.parts):
            with warnings.catch_warnings(action="ignore"):
                module = ast.parse(path.read_bytes())
            for function in _iterate_functions(module.body):
                corpus.add_function(function, relative_path.as_posix())
    return corpus


@cache
def _load_corpus() -> tuple[GraphStore, SequenceStore, np.ndarray]:
    """Returns the graphs, their token sequences, and a `bool[G]` mask of held-out functions."""
    corpus = _parse_standard_library()
    token_counts = Counter(corpus.tokens).most_common(VOCABULARY_SIZE - 1)
    vocabulary = {token: token_id for token_id, (token, _) in enumerate(token_counts, 1)}
    token_ids = np.array([vocabulary.get(token, 0) for token in corpus.tokens], np.int32)
    node_types, in_branch, n_token = np.array(corpus.nodes, np.int32).reshape(-1, 3).T
    senders, receivers, edge_types = np.array(corpus.edges, np.int32).reshape(-1, 3).T
    n_node, n_edge, labels, is_held_out = np.array(corpus.graphs, np.int32).reshape(-1, 4).T
    graphs = GraphStore.from_arrays(
        n_node=n_node,
        n_edge=n_edge,
        senders=senders,
        receivers=receivers,
        nodes={"type": node_types, "label": in_branch, "n_token": n_token},
        edges={"type": edge_types},
        globals={"label": labels, "name": corpus.names},
    )
    lengths = np.add.reduceat(n_token, compute_starts(n_node))
    sequences = SequenceStore.from_arrays(
        lengths=lengths, tokens=token_ids, globals={"label": labels}
    )
    return graphs, sequences, is_held_out.astype(bool)


def program_graphs() -> Splits:
    """Returns `GraphStore`s with one syntax graph per function, a fifth of the files held out.

    Parsing takes a few seconds, once per process. All fields are int32:

    - `nodes["type"]`: an index into `NODE_TYPES`.
    - `nodes["n_token"]`: the number of the function's `program_tokens` that belong to the node.
    - `nodes["label"]`: 1 if the node is inside an `if`, `for`, `while`, `try` or `with`.
    - `edges["type"]`: an index into `EDGE_TYPES`.
    - `globals["label"]`: 1 if one such statement is inside another (`elif` counts),
      which cannot be inferred from the type or tokens of a single node.

    `store.strings(i)` returns the file and name of a function.

    Examples:
        >>> data = jbatch.datasets.program_graphs()
        >>> len(data.train) + len(data.test) == len(data.all) > 10_000
        True
    """
    graphs, _, is_held_out = _load_corpus()
    return Splits(graphs[~is_held_out], graphs[is_held_out], graphs)


def program_tokens() -> Splits:
    """Returns `SequenceStore`s of the same functions: their nodes' tokens, and `globals["label"]`.

    Examples:
        >>> graphs = jbatch.datasets.program_graphs().all
        >>> sequences = jbatch.datasets.program_tokens().all
        >>> bool(graphs[0].nodes["n_token"].sum() == len(sequences[0].tokens))
        True
    """
    _, sequences, is_held_out = _load_corpus()
    return Splits(sequences[~is_held_out], sequences[is_held_out], sequences)
