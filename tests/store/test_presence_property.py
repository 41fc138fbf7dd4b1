"""Random sequences of store operations, compared with a plain list of dicts.

Set `JBATCH_PROPERTY_SEEDS` to run more seeds.
"""

import copy
import itertools
import os
import pickle

import ml_dtypes
import numpy as np
import pytest
from jraph import GraphsTuple

from jbatch import GraphLoader, GraphStore, SequenceLoader, SequenceStore
from jbatch._src.formats import snapshots
from jbatch._src.store import mapping, writing

SEED_COUNT = int(os.environ.get("JBATCH_PROPERTY_SEEDS", "20"))
pytestmark = pytest.mark.filterwarnings("ignore:The largest graph forces")

OPERATIONS = ["concat", "subset", "edit", "edit", "map", "save", "write", "copy"]
DTYPES = [np.float32, np.float64, np.int32, np.int64, np.uint8, ml_dtypes.bfloat16]
# The optional fields. `force` has a row per node or token, and `pair` one per pair of nodes.
SEQUENCE_FIELDS = ["force", "label", "extra"]
GRAPH_FIELDS = [*SEQUENCE_FIELDS, "pair"]


def count_rows(example, name):
    size = len(example["x"])
    return {"x": size, "force": size, "pair": size * size}.get(name, 1)


def get_arrays(stored_example):
    """Returns the arrays of a graph or sequence from a store, by key."""
    is_graph = isinstance(stored_example, GraphsTuple)
    ragged_arrays = stored_example.nodes if is_graph else stored_example.tokens
    return ragged_arrays | (stored_example.globals or {})


def increment_label(stored_example):
    """Adds 1 to a label that is present, and drops `force` from examples of size 2."""
    part_name = "nodes" if isinstance(stored_example, GraphsTuple) else "tokens"
    ragged_arrays = dict(getattr(stored_example, part_name))
    if len(ragged_arrays["x"]) == 2 and "force" in ragged_arrays:
        ragged_arrays["force"] = None
    global_arrays = dict(stored_example.globals or {})
    if global_arrays.get("label") is not None:
        label = global_arrays["label"]
        global_arrays["label"] = label + np.ones_like(label)
    return stored_example._replace(**{part_name: ragged_arrays}, globals=global_arrays)


class Scenario:
    """A store and its model, a list of dicts of rows that omit their absent fields."""

    def __init__(self, seed, has_graphs, directory):
        self.rng = np.random.default_rng([seed, has_graphs])
        self.has_graphs = has_graphs
        self.store_class = GraphStore if has_graphs else SequenceStore
        self.names = GRAPH_FIELDS if has_graphs else SEQUENCE_FIELDS
        self.paths = (directory / str(index) for index in itertools.count())
        self.row_shapes = {name: [(), (2,)][self.rng.integers(2)] for name in self.names}
        self.store, self.examples = self.make_dataset()

    def make_rows(self, name, row_count, dtype):
        return self.rng.integers(1, 50, (row_count, *self.row_shapes[name])).astype(dtype)

    def make_dataset(self):
        rng = self.rng
        sizes = rng.integers(0 if self.has_graphs else 1, 4, rng.integers(1, 9))
        examples = [{"x": rng.integers(1, 50, size, np.int32)} for size in sizes]
        for name in self.names:
            probability = rng.choice([0, 0.3, 0.7, 1])
            dtype = DTYPES[rng.integers(len(DTYPES))]
            for example in examples:
                if rng.random() < probability:
                    example[name] = self.make_rows(name, count_rows(example, name), dtype)
        inputs = [self.convert_example(example) for example in examples]
        options = {"optional": self.names}
        if self.has_graphs:
            options["axes"] = {"pair": ("n_node", "n_node")}
        else:
            options["globals"] = [global_values for _, global_values in inputs]
            inputs = [tokens for tokens, _ in inputs]
        if rng.random() < 0.5:
            return self.store_class.write(next(self.paths), inputs, **options), examples
        read_examples = GraphStore.from_graphs if self.has_graphs else SequenceStore.from_sequences
        return read_examples(inputs, **options), examples

    def convert_example(self, example):
        ragged_arrays = {name: example[name] for name in ("x", "force") if name in example}
        global_arrays = {name: example[name] for name in example.keys() - ragged_arrays.keys()}
        if not self.has_graphs:
            return ragged_arrays, {name: rows[0] for name, rows in global_arrays.items()}
        size = len(example["x"])
        if "pair" in example:
            global_arrays["pair"] = example["pair"].reshape(size, size, *self.row_shapes["pair"])
        no_edges = np.zeros(0, np.int32)
        return GraphsTuple(ragged_arrays, None, no_edges, no_edges, global_arrays, [size], [0])

    def get_field_names(self):
        return {field.path[-1] for field in self.store.columns.schema.fields} - {
            "senders",
            "receivers",
        }

    def apply_concat(self):
        datasets = [(self.store, self.examples), self.make_dataset()]
        datasets.append((self.store[:2], self.examples[:2]))
        datasets = [datasets[index] for index in self.rng.permutation(3)]
        self.store = self.store_class.concat([store for store, _ in datasets])
        self.examples = [example for _, examples in datasets for example in examples]

    def apply_subset(self):
        count = len(self.examples)
        mask = self.rng.random(count) < 0.6
        mask[self.rng.integers(count)] = True
        selections = [mask, slice(None, None, -2), self.rng.integers(count, size=count + 1)]
        selection = selections[self.rng.integers(3)]
        self.store = self.store[selection]
        self.examples = [self.examples[index] for index in np.arange(count)[selection]]

    def apply_edit(self):
        rng = self.rng
        name = str(rng.choice(self.names))
        is_new = name not in self.get_field_names()
        self.examples = [dict(example) for example in self.examples]
        if not is_new and rng.random() < 0.15:
            self.store = self.store.with_fields({name: None})
            for example in self.examples:
                example.pop(name, None)
            return
        row_counts = [count_rows(example, name) for example in self.examples]
        rows = self.make_rows(name, sum(row_counts), DTYPES[rng.integers(len(DTYPES))])
        is_present = np.array([is_new or name in example for example in self.examples])
        argument = rows.copy()
        if rng.random() < 0.5:
            is_present = np.where(row_counts, rng.random(len(row_counts)) < 0.6, is_present)
            is_masked = np.zeros(rows.shape, bool)
            is_masked[~is_present.repeat(row_counts)] = True
            argument = np.ma.array(argument, mask=is_masked)
        example_rows = np.split(rows, np.cumsum(row_counts)[:-1])
        for index, example in enumerate(self.examples):
            example.pop(name, None)
            if is_present[index]:
                example[name] = example_rows[index]
        ragged_root = "nodes" if self.has_graphs else "tokens"
        path = f"{ragged_root if name == 'force' else 'globals'}.{name}"
        options = {"optional": [name]} if is_new else {}
        if is_new and name == "pair":
            options["axes"] = {name: ("n_node", "n_node")}
        self.store = self.store.with_fields({path: argument}, **options)
        np.asarray(argument)[:] = 99

    def apply_map(self):
        path = next(self.paths) if self.rng.random() < 0.5 else None
        self.store = self.store.map(increment_label, path=path)
        self.examples = [dict(example) for example in self.examples]
        for example in self.examples:
            if len(example["x"]) == 2:
                example.pop("force", None)
            if "label" in example:
                example["label"] = example["label"].astype(float) + 1

    def apply_save(self):
        path = next(self.paths)
        self.store.save(path)
        self.store = self.store_class.open(path)

    def apply_write(self):
        source = list(self.store) if self.rng.random() < 0.5 else self.store
        options = {"optional": self.names} if self.rng.random() < 0.5 else {}
        self.store = self.store_class.write(next(self.paths), source, **options)

    def apply_copy(self):
        functions = [copy.copy, copy.deepcopy, lambda store: pickle.loads(pickle.dumps(store))]
        self.store = functions[self.rng.integers(3)](self.store)

    def check_store(self, store):
        assert len(store) == len(self.examples)
        for stored_example, expected in zip(store, self.examples, strict=True):
            arrays = get_arrays(stored_example)
            actual = {name: rows for name, rows in arrays.items() if rows is not None}
            assert actual.keys() == expected.keys()
            for name, rows in actual.items():
                assert rows.ravel().tolist() == expected[name].ravel().tolist()
        for name in self.get_field_names() - {"x"}:
            rows = store.field(name)
            expected_values, expected_mask = self.get_expected_rows(name)
            assert np.asarray(rows).ravel().tolist() == expected_values
            row_size = int(np.prod(self.row_shapes[name]))
            is_present = ~np.ma.getmaskarray(rows).ravel()
            assert is_present.tolist() == np.repeat(expected_mask, row_size).tolist()

    def get_expected_rows(self, name):
        """Returns the flat values of a field, with zeros where it is absent, and its row mask."""
        values = []
        mask = []
        for example in self.examples:
            row_count = count_rows(example, name)
            zeros = np.zeros((row_count, *self.row_shapes[name]))
            values += example.get(name, zeros).ravel().tolist()
            mask += [name in example] * row_count
        return values, mask

    def check_batches(self, **options):
        loader_class = GraphLoader if self.has_graphs else SequenceLoader
        loader = loader_class(self.store, batch_size=3, **options)
        for name in sorted(self.get_field_names() & set(SEQUENCE_FIELDS)):

            def get_field(batch, name=name):
                arrays = get_arrays(batch.graph if self.has_graphs else batch)
                return arrays[name], batch.present(name)

            axes = ("node", "graph") if self.has_graphs else ("token", "sequence")
            rows, mask = loader.predict(get_field, axes[name != "force"])
            assert (rows.ravel().tolist(), mask.tolist()) == self.get_expected_rows(name)


@pytest.mark.parametrize("has_graphs", [True, False], ids=["graphs", "sequences"])
@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_random_operations_preserve_values_and_presence(seed, has_graphs, tmp_path, monkeypatch):
    chunk_size = [1, 2, 5, 4096][seed % 4]
    monkeypatch.setattr(snapshots, "_MAX_CHUNK_EXAMPLES", chunk_size)
    monkeypatch.setattr(mapping, "_MAX_EXAMPLES_PER_TASK", 2 * chunk_size)
    monkeypatch.setattr(writing, "_CHUNK_BYTES", 150 * chunk_size)
    scenario = Scenario(seed, has_graphs, tmp_path)
    scenario.check_store(scenario.store)
    for operation in scenario.rng.choice(OPERATIONS, 7):
        getattr(scenario, f"apply_{operation}")()
        scenario.check_store(scenario.store)
    scenario.check_store(pickle.loads(pickle.dumps(scenario.store)))
    scenario.check_batches()
    scenario.check_batches(transform=lambda example, rng: example)


@pytest.mark.parametrize("seed", range(max(2, SEED_COUNT // 75)))
def test_workers_preserve_values_and_presence(seed, tmp_path):
    scenario = Scenario(seed, seed % 2 == 0, tmp_path)
    for operation in ["concat", "save", "edit", "subset", "edit", "concat", "edit"]:
        getattr(scenario, f"apply_{operation}")()
    scenario.check_batches(transform=lambda example, rng: example, workers=1)
    scenario.store = scenario.store.map(lambda example: example, workers=1)
    scenario.check_store(scenario.store)
