"""Worker processes see the parent's current state, and are replaced when they cannot be used."""

import multiprocessing
import os
import signal
import sqlite3
from types import SimpleNamespace

import pytest
from helpers import run_python

from jbatch import GraphLoader, GraphStore

GRAPHS = [{"x": [1.0]}] * 3
SETTINGS = SimpleNamespace(scale=1.0)


def scale_nodes(graph, rng):
    return {"x": [graph["x"][0] * SETTINGS.scale], "pid": os.getpid()}


def read_epoch(loader):
    """Returns the distinct node values and process ids in the next epoch."""
    graphs = [batch.graph for batch in loader]
    values = {float(graph.nodes["x"][0]) for graph in graphs}
    return values, {int(graph.globals["pid"][0]) for graph in graphs}


def test_workers_are_reused_until_state_changes_or_they_die(monkeypatch):
    offsets = [0.0]
    loader = GraphLoader(
        GRAPHS,
        batch_size=1,
        transform=lambda graph, rng: scale_nodes({"x": [1.0 + offsets[0]]}, rng),
        workers=1,
    )
    values, (pid,) = read_epoch(loader)
    assert values == {1.0}
    assert pid != os.getpid()
    os.kill(pid, signal.SIGINT)
    assert read_epoch(loader) == ({1.0}, {pid})

    offsets[0] = 1.0
    monkeypatch.setattr(SETTINGS, "scale", 5.0)
    values, (pid,) = read_epoch(loader)
    assert values == {10.0}

    (worker,) = (child for child in multiprocessing.active_children() if child.pid == pid)
    worker.kill()
    assert read_epoch(loader)[0] == {10.0}


def test_forked_child_starts_new_workers():
    output = run_python("""
import multiprocessing, warnings, jbatch
warnings.simplefilter("ignore")
loader = jbatch.GraphLoader([{"x": [1.0]}] * 3, batch_size=1, transform=lambda g, _: g, workers=1)
count_graphs = lambda: print(sum(batch.graph_mask.sum() for batch in loader), flush=True)
count_graphs()
child = multiprocessing.get_context("fork").Process(target=count_graphs)
child.start()
child.join(120)
child.kill()
count_graphs()
print(child.exitcode)
""")
    assert output.split() == ["3", "3", "3", "0"]


class DatabaseGraphs:
    """Graphs in an SQLite database, which is opened on first use."""

    def __init__(self, check_same_thread=True):
        self.check_same_thread = check_same_thread
        self.connection = None

    def __len__(self):
        return 3

    def __getitem__(self, index):
        if self.connection is None:
            self.connection = sqlite3.connect(":memory:", check_same_thread=self.check_same_thread)
        return {"num_nodes": self.connection.execute("select ? + 1", [index]).fetchone()[0]}


class ReopeningGraphs(DatabaseGraphs):
    def __getstate__(self):
        return vars(self) | {"connection": None}


@pytest.mark.parametrize(
    ("options", "message", "working_source"),
    [
        ({"workers": 1}, "omit its handle in __getstate__", ReopeningGraphs()),
        ({"prefetch": 1}, "check_same_thread=False", DatabaseGraphs(check_same_thread=False)),
    ],
)
def test_open_connection_raises_with_working_remedies(options, message, working_source, tmp_path):
    def count_nodes(source, **options):
        loader = GraphLoader(source, batch_size=1, exact=True, **options)
        return sum(batch.node_mask.sum() for batch in loader)

    source = DatabaseGraphs()
    with pytest.raises((TypeError, RuntimeError), match=message):
        count_nodes(source, **options)
    assert count_nodes(source) == 6
    assert count_nodes(GraphStore.write(tmp_path, source), **options) == 6
    assert count_nodes(working_source, **options) == 6
    source.connection.close()
    working_source.connection.close()
