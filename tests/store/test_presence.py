"""Absent values stay absent, and a store neither writes nor aliases the caller's data."""

import copy
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from helpers import LazyDataset

from jbatch import GraphLoader, GraphStore, SequenceStore

GRAPHS = [{"num_nodes": 1, "y": 1}, {"num_nodes": 1}, {"num_nodes": 1, "y": 3}]


def test_edited_opened_store_keeps_absence_when_copied(tmp_path):
    store = GraphStore.write(tmp_path, GRAPHS, optional=["y"])
    edited_store = store.with_fields({"y": store.field("y") * 2})
    for copied_store in (pickle.loads(pickle.dumps(edited_store)), copy.deepcopy(edited_store)):
        assert copied_store.field("y").tolist() == [2, None, 6]


def test_only_masked_rows_change_presence():
    store = GraphStore.from_graphs(GRAPHS, optional=["y"])
    labels = store.field("y")
    clipped_store = store.with_fields({"y": np.where(labels > 2, 2, labels)})
    assert clipped_store.field("y").tolist() == [1, None, 2]
    for dtype in (np.int32, np.complex64, ml_dtypes.bfloat16):
        rows = np.ma.array(np.ones(3, dtype), mask=[1, 0, 0])
        assert store.with_fields({"y": rows}).field("y").mask.tolist() == [True, False, False]


def test_optional_field_on_extra_axis_may_be_absent_or_nan():
    graphs = [{"num_nodes": 1, "t": rows} for rows in ([1.0, 2.0], None, [np.nan], [5.0])]
    del graphs[1]["t"]
    store = GraphStore.from_graphs(graphs, axes={"t": "n_thing"}, optional=["t"])
    assert [graph.globals["t"] is None for graph in store] == [False, True, True, False]
    assert store.field("t").tolist() == [1, 2, None, 5]


@pytest.mark.parametrize("store_class", [GraphStore, SequenceStore])
@pytest.mark.parametrize("is_saved", [False, True])
def test_all_null_optional_column_is_kept_and_never_present(store_class, is_saved, tmp_path):
    pa = pytest.importorskip("pyarrow")
    features = [[1.0, 2.0], [3.0]]
    table = pa.table(
        {
            "x": features,
            "gap": pa.nulls(2, pa.float32()),
            "untyped": pa.nulls(2),
            "shifts": pa.nulls(2, pa.list_(pa.list_(pa.float32()))),
        }
    )
    optional = ["gap", "untyped", "shifts"]
    store = store_class.from_arrow(table, path=tmp_path if is_saved else None, optional=optional)
    assert store.field("gap").dtype == np.float32
    assert all(store.field(name).mask.all() for name in optional)
    if store_class is GraphStore:
        (batch,) = GraphLoader(store, batch_size=2)
        assert not batch.present("gap").any()
    shifts = [[[1, 2], [3, 4]], [[5, 6]]]
    labeled_store = store_class.from_arrow(pa.table({"x": features, "shifts": shifts}))
    combined = store_class.concat([store, labeled_store], optional=["shifts"])
    assert combined.field("shifts")[:, 0].tolist() == [None, None, None, 1, 3, 5]


@pytest.mark.parametrize("dataset_class", [list, LazyDataset])
def test_transform_does_not_modify_caller_examples(dataset_class):
    def increment_fields(graph, rng):
        graph["x"] = graph["x"] + 1
        graph["y"] += 1
        return graph

    graphs = [{"x": np.zeros(2, "f4"), "y": np.zeros(1, "f4")} for _ in range(3)]
    loader = GraphLoader(dataset_class(graphs), batch_size=3, transform=increment_fields)
    for (batch,) in (loader, loader):
        assert batch.graph.nodes["x"][batch.node_mask].tolist() == [1] * 6
        assert batch.graph.globals["y"][batch.graph_mask].tolist() == [1] * 3
    assert not any(graph["x"].any() or graph["y"].any() for graph in graphs)


@pytest.mark.parametrize("mode", ["r", "c", "r+"])
def test_from_arrays_copies_writable_memory_maps(mode, tmp_path):
    np.save(tmp_path / "tokens.npy", np.ones(4))
    mapped_tokens = np.load(tmp_path / "tokens.npy", mmap_mode=mode)
    tokens = mapped_tokens.astype("f4") if mode == "r" else mapped_tokens
    store = SequenceStore.from_arrays(lengths=[4], tokens=tokens)
    tokens[:] = 7
    assert store[0].tokens.tolist() == [1] * 4


def test_integer_mask_is_not_read_as_ids():
    store = SequenceStore.from_sequences([[index] for index in range(6)])
    mask = np.uint8([0, 0, 1, 1, 0, 1])
    with pytest.raises(ValueError, match=r"0 or 1 for each of the 6 examples.*bool"):
        store[mask]
    assert store[np.asarray(mask, bool)].field("tokens").tolist() == [2, 3, 5]
    repeated_store = SequenceStore.concat([store[mask[:3]], store[mask[3:]]])
    assert repeated_store.field("tokens").tolist() == mask.tolist()


@pytest.mark.parametrize("is_recombined", [False, True])
def test_replaced_field_of_opened_store_is_released(is_recombined, tmp_path):
    row_count = 2**17
    store = GraphStore.write(tmp_path, [{"x": np.zeros(row_count // 2)}] * 2)
    tracemalloc.start()
    for value in range(20):
        if is_recombined:
            store = GraphStore.concat([store[:1], store[1:]]) if value < 5 else store[::-1]
        store = store.with_fields({"x": np.full(row_count, float(value))})
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held_bytes < 1.5 * 8 * row_count
    pickled_store = pickle.dumps(store)
    assert len(pickled_store) < 1.5 * 8 * row_count
    assert set(pickle.loads(pickled_store).field("x")) == {19}
