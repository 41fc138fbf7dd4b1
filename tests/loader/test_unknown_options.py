"""Misspelled options of the loaders that forward `**options` to a reader."""

import pytest

from jbatch import Budget, GraphLoader, GraphStream, NeighborLoader

GRAPH = {"num_nodes": 3, "edge_index": [[0, 1, 2], [1, 2, 0]]}
BUDGET = Budget(n_node=4, n_edge=3, n_graph=2)


@pytest.mark.parametrize(
    ("loader_class", "arguments", "misspelled", "expected"),
    [
        (GraphLoader, ([GRAPH], BUDGET), "shufle", "shuffle"),
        (GraphLoader, ([GRAPH], BUDGET), "optionl", "optional"),
        (GraphStream, ([GRAPH], BUDGET), "prefech", "prefetch"),
        (NeighborLoader, (GRAPH, [1]), "shufle", "shuffle"),
    ],
)
def test_misspelled_option_suggests_parameter(loader_class, arguments, misspelled, expected):
    options = {"batch_size": 1} if loader_class is NeighborLoader else {}
    with pytest.raises(TypeError, match=rf"'{misspelled}'\]\. Did you mean '{expected}'\?$"):
        loader_class(*arguments, **options, **{misspelled: True})
    value = ["y"] if expected == "optional" else 1
    assert len(list(loader_class(*arguments, **options, **{expected: value})))
