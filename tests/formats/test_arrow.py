"""A store read from an Arrow table equals the store read from the table's rows."""

import pickle
import sys
from types import ModuleType

import jax
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from helpers import assert_equal, run_python

import jbatch
from jbatch import GraphStore, SequenceStore
from jbatch._src.formats.arrow import hugging_face, sources


def assert_stores_equal(actual, expected):
    assert set(actual.columns.schema.fields) == set(expected.columns.schema.fields)
    assert len(actual) == len(expected)
    for index in range(len(expected)):
        assert_equal(actual[index], expected[index])
        assert actual.strings(index) == expected.strings(index)
    for field in expected.columns.schema.fields:
        assert_equal(actual.columns.get_presence(field), expected.columns.get_presence(field))


def make_graph_rows(row_count=30, task_count=1):
    """Returns rows in the layout of the Hugging Face Hub's graph datasets."""
    rng = np.random.default_rng(0)
    rows = []
    for index in range(row_count):
        n_node = int(rng.integers(1, 7))
        n_edge = int(rng.integers(0, 6))
        rows.append(
            {
                "edge_index": rng.integers(0, n_node, (2, n_edge)).tolist(),
                "node_feat": rng.integers(0, 99, (n_node, 3)).tolist(),
                "edge_attr": rng.normal(size=(n_edge, 2)).tolist(),
                "y": rng.normal(size=task_count).tolist(),
                "num_nodes": n_node,
                "smiles": f'C\\{index}"é\n%s',
            }
        )
    return rows


def make_sequence_rows(row_count=30):
    rng = np.random.default_rng(0)
    rows = []
    for index, length in enumerate(rng.integers(0, 9, row_count).tolist()):
        ids = rng.integers(0, 99, length).tolist()
        rows.append({"ids": ids, "mask": [True] * length, "label": index, "text": f"t{index}"})
    return rows


def make_graph_table(row_index, **overrides):
    """Returns a table of `make_graph_rows()` with `overrides` applied to row `row_index`."""
    rows = make_graph_rows()
    rows[row_index] |= overrides
    return pa.Table.from_pylist(rows)


def overwrite_labels(columns):
    return columns | {"y": [[7.0]] * len(columns["y"])}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(sources, "_CHUNK_BYTES", 2000)


def to_jraph_row(row, wrap_size=lambda size: size):
    senders, receivers = row["edge_index"]
    return {
        "n_node": wrap_size(row["num_nodes"]),
        "senders": senders,
        "receivers": receivers,
        "nodes": {"feat": row["node_feat"], "words": ["w"] * row["num_nodes"]},
        "edges": row["edge_attr"],
        "globals": {"y": row["y"], "name": row["smiles"]},
    }


def to_heterogeneous_row(row):
    senders, receivers = row["edge_index"]
    return {
        "n_node": {"a": row["num_nodes"], "b": 7},
        "senders": {"a__to__b": senders},
        "receivers": {"a__to__b": receivers},
        "nodes": {"a": row["node_feat"]},
    }


ROW_LAYOUTS = {
    "hub": lambda row: row,
    "multitask": lambda row: row | {"y": row["y"] * 12},
    "scalars": lambda row: row | {"y": row["y"][0], "batch_id": 3, "flag": True, "void": None},
    "node labels": lambda row: (
        row | {"y": [1] * row["num_nodes"], "words": ["a"] * row["num_nodes"]}
    ),
    "pyg": lambda row: {"x": row["node_feat"], "edge_index": row["edge_index"], "raw": b"\xff"},
    "edge pairs": lambda row: row | {"edge_index": np.transpose(row["edge_index"]).tolist()},
    "links": lambda row: row | {"edge_label_index": [[0] * 3] * 2, "edge_label": [1.0] * 3},
    "struct": lambda row: row | {"more": {"charge": [0.5] * row["num_nodes"], "id": 1, "tag": "t"}},
    "no edges": lambda row: {"x": row["node_feat"], "edge_index": [], "edge_attr": []},
    "string nodes": lambda row: {"x": ["w"] * row["num_nodes"], "edge_index": row["edge_index"]},
    "jraph": to_jraph_row,
    "jraph with lists": lambda row: (
        to_jraph_row(row, lambda size: [size]) | {"n_edge": [len(row["edge_attr"])]}
    ),
    "jraph without edges": lambda row: {"n_node": row["num_nodes"], "nodes": row["node_feat"]},
    "heterogeneous": to_heterogeneous_row,
}


@pytest.mark.parametrize("layout", ROW_LAYOUTS)
def test_graph_table_matches_rows(layout, tmp_path, small_chunks):
    table = pa.Table.from_pylist([*map(ROW_LAYOUTS[layout], make_graph_rows())])
    table = pa.concat_tables([table[3:10], table[:0], table[10:]])
    expected = GraphStore.from_graphs(table.to_pylist())
    assert_stores_equal(GraphStore.from_arrow(table), expected)
    assert_stores_equal(GraphStore.from_graphs(table), expected)
    assert_stores_equal(GraphStore.from_arrow(table, path=tmp_path / "a"), expected)
    assert_stores_equal(GraphStore.write(tmp_path / "b", table), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"exclude_keys": ["smiles", "edge_attr"]},
        {"exclude_keys": ["nodes.node_feat", "globals.smiles"]},
        {"exclude_keys": ["node_feat", "globals"]},
        {"axes": {"y": "n_task"}, "optional": ["edge_attr"]},
    ],
)
@pytest.mark.parametrize("dropped_columns", [[], ["num_nodes"]])
def test_from_arrow_options_match_from_graphs(options, dropped_columns):
    table = pa.Table.from_pylist(make_graph_rows()).drop_columns(dropped_columns)
    expected = GraphStore.from_graphs(table.to_pylist(), **options)
    assert_stores_equal(GraphStore.from_arrow(table, **options), expected)


@pytest.mark.parametrize("options", [{}, {"exclude_keys": ["text", "label", "tokens.mask"]}])
def test_sequence_table_matches_rows(options, tmp_path, small_chunks):
    rows = make_sequence_rows()
    for row in rows:
        row["more"] = {"pos": [[1.0, 2.0]] * len(row["ids"]), "by": "me"}
    table = pa.Table.from_pylist(rows)[2:]
    expected = SequenceStore.from_sequences(table.to_pylist(), **options)
    assert_stores_equal(SequenceStore.from_arrow(table, **options), expected)
    assert_stores_equal(SequenceStore.from_sequences(table, **options), expected)
    assert_stores_equal(SequenceStore.write(tmp_path, table, **options), expected)


def test_list_and_string_types_preserve_dtype():
    rows = make_sequence_rows()
    for index, row in enumerate(rows):
        row["pos"] = [[1.5, index]] * len(row["ids"])
    table = pa.Table.from_pylist(rows)
    expected = SequenceStore.from_arrow(table)
    column_types = {
        "ids": pa.large_list(pa.uint8()),
        "mask": pa.list_(pa.bool_()),
        "label": pa.int16(),
        "text": pa.dictionary(pa.int8(), pa.string()),
        "pos": pa.list_(pa.list_(pa.float32(), 2)),
    }
    actual = SequenceStore.from_arrow(table.cast(pa.schema(column_types))[5:])
    assert [actual.field(name).dtype for name in ("ids", "label", "pos")] == ["u1", "i2", "f4"]
    assert_equal(list(actual), list(expected[5:]))
    assert actual.strings(1) == {"tokens.text": "t6"}


def test_tensor_columns_preserve_shape_and_are_copied():
    import datasets

    values = np.arange(24.0).reshape(4, 3, 2)
    table = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(values)})[1:]
    features = datasets.Features({"x": datasets.Array2D((None, 2), "float64")})
    dataset = datasets.Dataset.from_dict({"x": list(values[1:])}, features)
    stores = [GraphStore.from_arrow(table), GraphStore.from_arrow(dataset)]
    expected = values[1:].copy()
    values[:] = 0
    for store in stores:
        assert_equal([graph.nodes["x"] for graph in store], list(expected))


def test_filtered_dataframe_matches_rows(tmp_path):
    import pandas as pd

    unfiltered = pd.DataFrame({"x": [[1.0], [2.0, 3.0], [4.0], [5.0] * 3], "y": range(4)})
    dataframe = unfiltered.iloc[[0, 1, 3]]
    dataframe.to_parquet(tmp_path / "frame.parquet")
    expected = GraphStore.from_graphs(dataframe.to_dict("records"))
    for source in (dataframe, tmp_path / "frame.parquet"):
        assert_stores_equal(GraphStore.from_arrow(source), expected)
        assert jbatch.GraphLoader(source, batch_size=3).epoch(0)[0].graph_mask.sum() == 3
    loader = jbatch.SequenceLoader(dataframe, batch_size=3, exclude_keys=["y"])
    assert loader.epoch(0)[0].globals is None


def test_strings_round_trip_from_chunked_and_sliced_columns(tmp_path):
    texts = ["", *map(chr, range(200)), '\\n"\\\n', "日本語😀", ""]
    rows = [{"ids": [1], "a": text, 'b"': text[::-1]} for text in texts]
    table = pa.Table.from_batches(pa.Table.from_pylist(rows).to_batches(50))
    for start, path in ((0, None), (7, tmp_path), (len(rows) - 1, None)):
        store = SequenceStore.from_arrow(table[start:], path=path)
        assert_stores_equal(store, SequenceStore.from_sequences(rows[start:]))


def test_strings_are_copied_from_arrow_buffer_and_pickled():
    buffer = bytearray(b'a"bc')
    offsets = pa.py_buffer(np.array([0, 2, 4], np.int64))
    text_column = pa.LargeStringArray.from_buffers(2, offsets, pa.py_buffer(buffer))
    original = SequenceStore.from_arrow(pa.table({"ids": [[1], [2]], "text": text_column}))
    buffer[:] = b"xxxx"
    for store in (pickle.loads(pickle.dumps(original)), original):
        assert store.field("text").tolist() == ['a"', "bc"]


def test_from_arrow_accepts_record_batch_sources(tmp_path):
    import datasets

    table = pa.Table.from_pylist(make_sequence_rows())
    expected = SequenceStore.from_arrow(table)
    for source in (table.to_batches()[0], table.to_reader(7), ds.dataset(table), table.to_pandas()):
        assert_stores_equal(SequenceStore.from_arrow(source), expected)
    assert len(GraphStore.from_arrow(table[:0], path=tmp_path)) == 0
    with pytest.raises(ValueError, match="axes= must be"):
        SequenceStore.from_arrow(table, axes={"ids": "n_word"})
    with pytest.raises(TypeError, match=r"Choose one of its splits, \['train'\]"):
        SequenceStore.from_arrow(datasets.DatasetDict(train=datasets.Dataset(table)))


@pytest.mark.parametrize("column", ["y", "node_feat", "edge_index", "num_nodes"])
def test_null_raises_unless_optional(column, tmp_path, small_chunks):
    table = make_graph_table(21, **{column: None}).drop_columns("edge_attr")
    for path in (None, tmp_path):
        with pytest.raises((TypeError, ValueError), match=f"Graph 21 .*{column}.*optional="):
            GraphStore.from_arrow(table, path=path)
        expected = GraphStore.from_graphs(table.to_pylist(), optional=[column])
        assert_stores_equal(GraphStore.from_arrow(table, path=path, optional=[column]), expected)


def test_all_null_chunks_raise_unless_optional(tmp_path, small_chunks):
    rows = make_sequence_rows(200)
    for row in rows[:150]:
        row.update(label=None, text=None)
    table = pa.Table.from_pylist(rows)
    with pytest.raises(TypeError, match=r"Sequence 0 has None in globals\.label"):
        SequenceStore.from_arrow(table, path=tmp_path)
    actual = SequenceStore.from_arrow(table, path=tmp_path, optional=["label"])
    assert_stores_equal(actual, SequenceStore.from_sequences(rows, optional=["label"]))
    with pytest.raises(TypeError, match=r"Graph 0 has None in globals\.label"):
        GraphStore.from_arrow(table[:9].select(["ids", "label"]).rename_columns(["x", "label"]))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"y": [None]}, "a null inside its list in the column y"),
        ({"node_feat": [[1, 2, 3], None]}, "a null inside its list in the column node_feat"),
        ({"node_feat": [[1, None, 3]]}, "a null inside its list in the column node_feat"),
        ({"node_feat": [[1, 2, 3], [1]]}, "lists that differ in length in the column node_feat"),
        ({"node_feat": [[1]]}, "rows of length 1 in the column node_feat, but graph"),
        ({"edge_index": [[0, 0], [0]]}, "lists that differ in length in the column edge_index"),
        ({"edge_index": [[0]] * 3}, r"edge_index of shape \(3, 1\), not"),
        ({"edge_index": [[0, 0]] * 3}, r"edge_index of shape \(3, 2\), but"),
        ({"edge_index": [[0], [-1]], "edge_attr": [[0.0, 0.0]]}, "-1 in receivers"),
    ],
)
def test_errors_name_row_and_column(overrides, message, tmp_path, small_chunks):
    for path in (None, tmp_path):
        with pytest.raises(ValueError, match=f"Graph 21 has {message}"):
            GraphStore.from_arrow(make_graph_table(21, **overrides), path=path, optional=["y"])


def test_errors_name_missing_and_unsupported_columns():
    table = pa.Table.from_pylist(make_graph_rows())
    with pytest.raises(
        ValueError, match=r"Graph 0 has no attribute that determines n_node\. Set num_nodes"
    ):
        GraphStore.from_arrow(table.select(["edge_index"]))
    with pytest.raises(ValueError, match="Graph 0 has 0 rows in receivers"):
        GraphStore.from_arrow(pa.table({"n_node": [2, 2], "senders": [[0], [1]]}))
    with pytest.raises(ValueError, match="Graph 1 has 2 entries in the column n_node"):
        GraphStore.from_arrow(pa.table({"n_node": [[2], [2, 1]]}))
    timestamped_table = table.append_column("when", pa.array(range(30), pa.timestamp("s")))
    with pytest.raises(TypeError, match=r"column when has type timestamp.*exclude_keys=\['when'\]"):
        GraphStore.from_arrow(timestamped_table)
    actual = GraphStore.from_arrow(timestamped_table, exclude_keys=["when"])
    assert_stores_equal(actual, GraphStore.from_arrow(table))


@pytest.mark.parametrize(
    "make_view",
    [
        lambda dataset: dataset,
        lambda dataset: dataset.shuffle(0),
        lambda dataset: dataset.select([29, 3, 3, 11]).with_format("numpy", columns=["num_nodes"]),
        lambda dataset: dataset.select(range(5, 20)).filter(lambda row: row["num_nodes"] > 2),
        lambda dataset: dataset.filter(lambda row: False),
        lambda dataset: dataset.with_format(columns=["node_feat", "y"]),
        lambda dataset: dataset.with_format(columns=["y"], output_all_columns=True),
        lambda dataset: dataset.with_transform(overwrite_labels),
        lambda dataset: dataset.to_iterable_dataset(),
    ],
)
def test_hugging_face_dataset_matches_iterated_rows(make_view, tmp_path, small_chunks):
    import datasets

    table = pa.Table.from_pylist(make_graph_rows())
    dataset = make_view(datasets.Dataset(pa.Table.from_batches(table.to_batches(7))))
    expected = GraphStore.from_graphs(list(dataset))
    assert_stores_equal(GraphStore.from_arrow(dataset), expected)
    assert_stores_equal(GraphStore.write(tmp_path, dataset), expected)


@pytest.mark.parametrize("missing_name", ["_indices", "require_decoding"])
def test_hugging_face_dataset_is_read_without_private_names(missing_name, monkeypatch):
    import datasets

    dataset = datasets.Dataset(pa.Table.from_pylist(make_graph_rows())).shuffle(0)
    dataset = dataset.with_format(columns=["node_feat", "edge_index", "y"])
    expected = GraphStore.from_graphs(list(dataset))
    if missing_name == "_indices":
        # `datasets` itself needs the attribute, so change the name that jbatch looks up.
        monkeypatch.setattr(hugging_face, "_INDICES_ATTRIBUTE", "_renamed_indices")
        monkeypatch.setattr(hugging_face, "_FALLBACK_BATCH_ROWS", 7)
    else:
        monkeypatch.setitem(sys.modules, "datasets.features.features", ModuleType("features"))
    assert sources.is_table(dataset) == (missing_name == "_indices")
    assert_stores_equal(GraphStore.from_arrow(dataset), expected)


def test_directory_is_read_in_natural_order_with_unified_schema(tmp_path):
    table = pa.Table.from_pylist(make_sequence_rows(24))
    directory = tmp_path / "data"
    directory.mkdir()
    narrow_schema = table.schema.set(0, pa.field("ids", pa.large_list(pa.int8())))
    narrow_schema = narrow_schema.set(2, pa.field("label", pa.uint8()))
    narrow_schema = narrow_schema.set(3, pa.field("text", pa.dictionary(pa.int32(), pa.string())))
    for index in range(12):
        shard = table[2 * index : 2 * index + 2]
        shard = shard.select(shard.column_names[::-1]) if index % 2 else shard.cast(narrow_schema)
        suffix = "" if index == 4 else ".snappy.parquet"
        pq.write_table(shard, directory / f"part-{index}{suffix}")
    pq.write_table(table[:0], directory / "part-12.parquet")
    for filename in ("_SUCCESS", ".part-0.snappy.parquet.crc", "README.md"):
        (directory / filename).write_text("x")
    expected = SequenceStore.from_arrow(table)
    assert_stores_equal(SequenceStore.from_arrow(str(directory)), expected)
    assert_stores_equal(SequenceStore.from_arrow(directory, path=tmp_path / "store"), expected)
    paths = [directory / f"part-{index}.snappy.parquet" for index in (3, 1)]
    assert_stores_equal(SequenceStore.from_arrow(paths), expected[[6, 7, 2, 3]])

    pq.write_table(table[:2].drop_columns("label"), directory / "part-13.parquet")
    with pytest.raises(TypeError, match=r"Sequence 24 has None in globals\.label"):
        SequenceStore.from_arrow(directory)
    assert len(SequenceStore.from_arrow(directory, optional=["label"])) == 26
    (directory / "part-13.parquet").write_text("cut short")
    with pytest.raises(ValueError, match=r"Cannot read .*part-13\.parquet"):
        SequenceStore.from_arrow(directory)
    with pytest.raises(ValueError, match="no Parquet files"):
        SequenceStore.from_arrow(tmp_path / "store")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        SequenceStore.from_arrow(tmp_path / "nowhere")


@pytest.mark.parametrize("keys_in_files", [False, True])
def test_hive_partitions_become_columns(keys_in_files, tmp_path):
    rows = [row | {"text": "a b/c"} for row in make_sequence_rows(12)]
    for row in rows:
        directory = tmp_path / "k=v" / f"label={row['label']}/text=a%20b%2Fc"
        directory.mkdir(parents=True)
        table = pa.Table.from_pylist([row]).drop_columns([] if keys_in_files else ["label", "text"])
        pq.write_table(table, directory / "0.parquet")
    actual = SequenceStore.from_arrow(tmp_path / "k=v")
    expected = SequenceStore.from_sequences(rows)
    assert_equal(list(actual), list(expected))
    assert actual.strings(11) == expected.strings(11)


def test_loaders_accept_tables_datasets_and_paths(tmp_path):
    import datasets

    path = tmp_path / "rows.parquet"
    for loader_class, rows in (
        (jbatch.GraphLoader, make_graph_rows()),
        (jbatch.SequenceLoader, make_sequence_rows()),
    ):
        table = pa.Table.from_pylist(rows)
        pq.write_table(table, path)
        expected = jax.tree.leaves(list(loader_class(rows, batch_size=4)))
        for source in (table, datasets.Dataset(table), path, str(path), [path], tmp_path):
            assert_equal(jax.tree.leaves(list(loader_class(source, batch_size=4))), expected)


def test_graph_loader_applies_transforms_to_arrow_sources():
    import datasets

    table = pa.Table.from_pylist(make_graph_rows())
    dataset = datasets.Dataset(table)
    for source, transform in [
        (dataset.with_transform(overwrite_labels), None),
        (dataset, lambda row, rng: row | {"y": [7.0]}),
        (table, lambda graph, rng: graph._replace(globals={"y": np.array([7.0])})),
    ]:
        batch = next(iter(jbatch.GraphLoader(source, batch_size=4, transform=transform)))
        assert set(batch.graph.globals["y"][batch.graph_mask]) == {7.0}


def test_large_row_group_converts_in_bounded_memory(tmp_path):
    values = np.random.default_rng(0).integers(0, 2**62, 2**23)
    ids = pa.ListArray.from_arrays(np.arange(0, 2**23 + 1, 2**9), values)
    parquet_path = str(tmp_path / "a.parquet")
    store_path = str(tmp_path / "s")
    pq.write_table(pa.table({"ids": ids}), parquet_path, use_dictionary=False)
    peak_bytes = run_python(f"""
import pandas  # Otherwise pyarrow imports it during tracing, which allocates 30 MB.
import tracemalloc, pyarrow, pyarrow.parquet, jbatch
from jbatch._src.formats.arrow import sources
sources._CHUNK_BYTES = 2**22
store_class = jbatch.SequenceStore
tracemalloc.start()
assert len(store_class.from_arrow({parquet_path!r}, path={store_path!r})) == 2**14
print(tracemalloc.get_traced_memory()[1], pyarrow.default_memory_pool().max_memory())
""")
    assert max(map(int, peak_bytes.split())) < values.nbytes / 2


def test_missing_pyarrow_error_names_extra():
    output = run_python("""
import sys, jbatch
sys.modules["pyarrow"] = None
try:
    jbatch.GraphStore.from_arrow("graphs.parquet")
except ImportError as error:
    print(error)
""")
    assert "jbatch-jax[arrow]" in output


@pytest.mark.parametrize("cell_type", ["list", "numpy", "torch"])
def test_dataframe_cells_may_be_arrays_with_nan(cell_type, pytestconfig):
    import pandas as pd

    to_cell = np.ndarray.tolist if cell_type == "list" else np.asarray
    if cell_type == "torch":
        if pytestconfig.getoption("colab"):
            pytest.skip("needs torch")
        from torch import from_numpy as to_cell
    rng = np.random.default_rng(0)
    rows = [
        {
            "x": to_cell(rng.random((n_node, 3, 2))),
            "edge_index": to_cell(rng.integers(n_node, size=(2, 3 * n_node - 3))),
            "y": to_cell(np.array([[n_node, np.nan]])),
            "mol": object(),
        }
        | ({"pos": to_cell(rng.random((n_node, 3)))} if n_node % 2 else {})
        for n_node in (2, 1, 5, 3)
    ]
    dataframe = pd.DataFrame(rows)
    options = {"exclude_keys": ["mol"], "optional": ["pos"]}
    actual = GraphStore.from_arrow(dataframe, **options)
    assert_stores_equal(actual, GraphStore.from_graphs(rows, **options))
    with pytest.raises(TypeError, match=r"the column mol: .*exclude_keys=\['mol'\]"):
        GraphStore.from_arrow(dataframe, optional=["pos"])
