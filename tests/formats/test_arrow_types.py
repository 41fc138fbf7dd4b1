"""Encoded Arrow types, Polars columns and chat messages are read as pyarrow reads them."""

import uuid

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from helpers import assert_equal

from jbatch import GraphStore, SequenceLoader, SequenceStore

IDS = [[1, 2], [3], [4, 5, 6], [7]]
WORDS = ["b", "a" * 30, None, "b"]
WORD_LISTS = [["a"], None, ["b", "c"], []]
MESSAGES = [
    [{"role": "user", "content": [{"type": "text", "text": "hi"}], "name": None}],
    [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"n": 2}}}]}],
    [],
    [{"role": "tool", "weight": 0.5}],
]


def assert_reads_as_rows(source, rows, directory, **options):
    expected = SequenceStore.from_sequences(rows, **options)
    for path in (None, directory):
        actual = SequenceStore.from_arrow(source, path=path, **options)
        assert_equal(list(actual), list(expected))
        for index in range(len(rows)):
            assert actual.strings(index) == expected.strings(index)


def make_extension(data_type, values):
    return pa.ExtensionArray.from_storage(data_type, pa.array(values, data_type.storage_type))


ARROW_COLUMNS = {
    "string_view": pa.array(WORDS, pa.string_view()),
    "binary_view": pa.array([b"a", b"", None, b"\xff"], pa.binary_view()),
    "list_view": pa.array(IDS, pa.list_view(pa.int64())),
    "unordered_list_view": pa.ListViewArray.from_arrays([4, 0, 1, 0], [2, 1, 3, 1], range(6)),
    "nested_views": pa.array(WORD_LISTS, pa.large_list_view(pa.string_view())),
    "struct_of_view": pa.array(
        [{"a": ids} for ids in IDS], pa.struct({"a": pa.list_view(pa.int64())})
    ),
    "dictionary": pa.array([7, 8, 8, 7]).dictionary_encode(),
    "run_end": pc.run_end_encode(pa.array([7, 7, 8, 8])),
    "bool8": make_extension(pa.bool8(), [0, 1, 2, 0]),
    "uuid": make_extension(pa.uuid(), [uuid.UUID(int=index).bytes for index in range(4)]),
    "opaque": make_extension(pa.opaque(pa.list_(pa.int64()), "type", "vendor"), IDS),
    "messages": pa.array(MESSAGES),
}


@pytest.mark.parametrize("name", ARROW_COLUMNS)
def test_encoded_column_matches_rows(name, tmp_path):
    table = pa.table({"ids": IDS, name: ARROW_COLUMNS[name]})
    table = pa.concat_tables([table[1:], table[:2]])
    rows = table.to_pylist()
    if name == "uuid":
        rows = [row | {name: str(row[name])} for row in rows]
    assert_reads_as_rows(table, rows, tmp_path)


def test_nested_tensors_keep_their_shape():
    values = np.arange(24.0).reshape(4, 3, 2)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    table = pa.table({"x": pa.ListArray.from_arrays([0, 1, 4], tensors)})
    assert_equal(SequenceStore.from_arrow(table).field("x"), values)
    assert_equal(SequenceStore.from_arrow(table[1:]).field("x"), values[1:])


def test_map_column_is_read_as_records():
    tags = pa.array([[("a", 1)], None, [("b", 2)]], pa.map_(pa.string(), pa.int64()))
    store = SequenceStore.from_arrow(pa.table({"ids": IDS[:3], "tags": tags})[1:])
    assert store.field("tags").tolist() == [None, [{"key": "b", "value": 2}]]


def test_polars_frame_and_its_parquet_file_match_rows(tmp_path):
    dataframe = pl.DataFrame(
        {
            "ids": IDS,
            "text": WORDS,
            "category": pl.Series(WORDS, dtype=pl.Categorical),
            "enum": pl.Series(WORDS, dtype=pl.Enum(["a" * 30, "b"])),
            "categories": pl.Series(WORD_LISTS, dtype=pl.List(pl.Categorical)),
            "struct": [{"word": word, "count": 1} for word in WORDS],
            "messages": [[{"role": "user", "turn": 1}]] * 4,
        }
    )[1:]
    dataframe.write_parquet(tmp_path / "frame.parquet")
    for source in (dataframe, tmp_path / "frame.parquet"):
        assert_reads_as_rows(source, dataframe.to_dicts(), tmp_path / "store")


def test_messages_are_strings_and_excluded_from_batches():
    rows = [{"ids": ids, "messages": turns} for ids, turns in zip(IDS, MESSAGES, strict=True)]
    assert SequenceStore.from_sequences(rows).field("messages").tolist() == MESSAGES
    for source in (rows, pa.Table.from_pylist(rows)):
        (batch,) = SequenceLoader(source, batch_size=4)
        assert list(batch.tokens) == ["ids"]


def test_pandas_messages_may_mix_text_and_content_parts(tmp_path):
    import pandas as pd

    rows = [
        {"ids": [1], "messages": MESSAGES[0]},
        {"ids": [2], "messages": [{"role": "user", "content": "hi"}]},
    ]
    assert_reads_as_rows(pd.DataFrame(rows), rows, tmp_path)


def test_hive_partition_key_may_be_null_in_all_files(tmp_path):
    null = "__HIVE_DEFAULT_PARTITION__"
    for index, year in enumerate(["2020", null]):
        directory = tmp_path / f"source={null}" / f"year={year}"
        directory.mkdir(parents=True)
        pq.write_table(pa.table({"ids": [[index]]}), directory / "0.parquet")
    store = SequenceStore.from_arrow(tmp_path, optional=["year"])
    assert store.field("ids").tolist() == [0, 1]
    assert store.field("year").tolist() == [2020, None]


def test_csv_path_raises_with_working_remedy(tmp_path):
    import pyarrow.csv

    path = tmp_path / "graphs.csv"
    path.write_text("num_nodes,y\n2,0.5\n3,1.5\n")
    for read_graphs in (GraphStore.from_arrow, GraphStore.from_graphs):
        with pytest.raises(ValueError, match=r"not a Parquet file.*pyarrow\.csv\.read_csv"):
            read_graphs(str(path))
    assert GraphStore.from_arrow(pyarrow.csv.read_csv(path)).sizes["n_node"].tolist() == [2, 3]


def test_edge_table_raises_with_working_remedy():
    edges = pl.DataFrame({"src": [0, 1, 2], "dst": [1, 2, 0]})
    with pytest.raises(ValueError, match=r"For a table of edges, use GraphStore\.from_edge_table"):
        GraphStore.from_graphs(edges)
    assert GraphStore.from_edge_table(edges).field("receivers").tolist() == [1, 2, 0]
