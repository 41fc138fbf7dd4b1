"""`GraphStore.from_edge_table`, compared with a dictionary from ids to nodes."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pytest

from jbatch import GraphStore, NeighborLoader

pa = pytest.importorskip("pyarrow")

SOURCES = [3, 0, 0, 2, 4, 3]
TARGETS = [0, 2, 2, 2, 3, 1]
EDGES = {"src": ["b", "a", "c"], "dst": ["a", "c", "c"]}
NODES = {"id": ["c", "a", "d", "b"]}


def read_tables(edges, nodes=None, **options):
    return GraphStore.from_edge_table(pa.table(edges), nodes and pa.table(nodes), **options)


def list_links(store):
    node_ids = store.get_node_ids()
    endpoints = (node_ids[store.field(name)].tolist() for name in ("senders", "receivers"))
    return list(zip(*endpoints, strict=True))


@pytest.mark.parametrize(
    "make_id",
    [
        lambda number: 7 - 2**40 * number,
        lambda number: np.uint64(2**64 - 1 - number),
        lambda number: number / 3,
        lambda number: f'é"{-number}',
        lambda number: bytes([255 - number, 0]),
        lambda number: Decimal(number) / 4,
        lambda number: datetime.date(2020, 1, 9 - number),
        lambda number: datetime.datetime(2020, 1, 1, microsecond=number),
    ],
)
@pytest.mark.parametrize("has_node_table", [False, True])
def test_ids_of_any_type_survive_saving_and_stay_out_of_batches(make_id, has_node_table, tmp_path):
    ids = [make_id(number) for number in range(6)]
    edges = {"src": [ids[row] for row in SOURCES], "dst": [ids[row] for row in TARGETS]}
    read_tables(edges, {"id": ids} if has_node_table else None).save(tmp_path)
    store = GraphStore.open(tmp_path)
    assert store.get_node_ids().tolist() == (ids if has_node_table else sorted(ids[:5]))
    assert list_links(store) == list(zip(*edges.values(), strict=True))
    batch = NeighborLoader(store, [2], batch_size=6).epoch(0)[0]
    assert set(batch.graph.nodes) == {"n_id", "is_seed", "hop"}


@pytest.mark.parametrize("library", ["pandas", "pandas index", "polars", "parquet"])
def test_table_formats_give_equal_graphs(library, tmp_path):
    edges = pa.table({"from": EDGES["src"], "to": EDGES["dst"], "weight": [1.0, 2.0, 3.0]})
    nodes = pa.table({"name": pa.array(NODES["id"]).dictionary_encode(), "x": [[1, 2]] * 4})
    if library == "parquet":
        import pyarrow.parquet as pq

        pq.write_table(edges, tmp_path / "edges.parquet")
        pq.write_table(nodes, tmp_path / "nodes.parquet")
        tables = [tmp_path / "edges.parquet", tmp_path / "nodes.parquet"]
    elif library == "polars":
        tables = map(pytest.importorskip("polars").from_arrow, (edges, nodes))
    else:
        pytest.importorskip("pandas")
        tables = [edges.to_pandas().set_axis([9, 2, 5]), nodes.to_pandas()]
        tables[1] = tables[1].set_index("name") if library == "pandas index" else tables[1]
    store = GraphStore.from_edge_table(*tables, source="from", target="to", node_id="name")
    assert list_links(store) == [("b", "a"), ("a", "c"), ("c", "c")]
    assert list(store[0].edges) == ["weight"]
    assert store[0].nodes["x"].tolist() == [[1, 2]] * 4


def test_id_columns_of_different_types_are_compared_by_value():
    edges = {"src": pa.array([1, 2], pa.int8()), "dst": pa.array([2**63, 1], pa.uint64())}
    assert list_links(read_tables(edges)) == [(1, 2**63), (2, 1)]
    ids = pa.array([uuid.UUID(int=number).bytes for number in (1, 2)], pa.uuid())
    expected = [tuple(str(uuid.UUID(int=number)) for number in (1, 2))]
    assert list_links(read_tables({"src": ids[:1], "dst": ids[1:]})) == expected


def test_undirected_appends_reverse_edges_with_their_fields():
    columns = {
        "weight": pa.array([1, 2, 3], pa.float32()),
        "details": [{"flag": bool(row % 2), "grid": [[row], [-row]]} for row in range(3)],
        "note": ["p", None, "r"],
    }
    store = read_tables(EDGES | columns, NODES | {"title": list("wxyz")}, undirected=True)
    assert list_links(store) == [("b", "a"), ("a", "c"), ("c", "c"), ("a", "b"), ("c", "a")]
    edges = store[0].edges
    assert edges["weight"].dtype == np.float32
    assert edges["weight"].tolist() == [1, 2, 3, 1, 2]
    assert edges["details"]["flag"].tolist() == [False, True, False, False, True]
    assert edges["details"]["grid"].tolist() == [[[row], [-row]] for row in (0, 1, 2, 0, 1)]
    assert store.strings(0)["edges.note"] == ["p", None, "r", "p", None]
    assert store.strings(0)["nodes.title"] == list("wxyz")


@pytest.mark.parametrize(
    "time_type", [pa.timestamp("ns", "Asia/Tokyo"), pa.timestamp("s"), pa.date32(), pa.int64()]
)
def test_time_column_is_usable_as_time_field(time_type, tmp_path):
    is_date = time_type == pa.date32()
    first_time = 20_000 if is_date else 2**33
    times = pa.array(first_time + np.array([2, 0, 1]), pa.int32() if is_date else pa.int64())
    edges = {"src": [1, 2, 3], "dst": [0, 0, 0], "time": times.cast(time_type)}
    read_tables(edges).save(tmp_path)
    store = GraphStore.open(tmp_path)
    assert store.field("time").view(np.int64).tolist() == times.to_pylist()
    options = {"seeds": [0], "seed_times": store.field("time")[2:], "batch_size": 1}
    (batch,) = NeighborLoader(store, [-1], time_field="time", **options)
    assert sorted(batch.graph.edges["e_id"][batch.edge_mask]) == [1, 2]


def test_tables_without_rows_give_graph_without_edges():
    edges = pa.table(EDGES)[:0]
    assert GraphStore.from_edge_table(edges).sizes["n_node"].tolist() == [0]
    store = GraphStore.from_edge_table(edges, pa.table(NODES))
    assert store.get_node_ids().tolist() == NODES["id"]
    assert list_links(store) == []


@pytest.mark.parametrize(
    ("edges", "nodes", "message"),
    [
        (EDGES, {"id": ["a", "b"]}, "Edge 2 has src='c', which is not in the column id"),
        ({"src": ["a"], "dst": ["z"]}, NODES, "Edge 0 has dst='z'"),
        (EDGES, {"id": ["a", "b", "c", "b"]}, "Nodes 1 and 3 both have the id 'b'"),
        (EDGES, {"id": ["a", None]}, "Node 1 has a null id in the column id"),
        ({"src": [1.0, np.nan], "dst": [1, 2]}, None, "Edge 1 has a null id in the column src"),
        (EDGES, {"id": [1, 2]}, "dst has string, id has int64"),
        ({"src": [2**53 + 1], "dst": [0.5]}, None, "cannot be compared"),
        ({"src": [[1]], "dst": [[2]]}, None, "an id must be one number"),
        ({"u": [1], "dst": [2]}, None, r"source='src' is not a column of edges, which has \['u'"),
        (EDGES, {"name": ["a"]}, "node_id='id' is not a column of nodes"),
    ],
)
def test_invalid_ids_raise(edges, nodes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read_tables(edges, nodes)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1, None, 2], "Edge 1 has a null in the column extra"),
        ([[1], [2], [3, 4]], "Edge 2 has 2 values in the column extra, but edge 0 has 1"),
        ([Decimal(1)] * 3, "column extra has type decimal"),
    ],
)
def test_invalid_column_raises_until_excluded(column, message):
    with pytest.raises((ValueError, TypeError), match=rf"{message}.*exclude_keys=\['extra'\]"):
        read_tables(EDGES | {"extra": column})
    assert len(list_links(read_tables(EDGES | {"extra": column}, exclude_keys=["extra"]))) == 3


def test_get_node_ids_raises_for_other_store():
    with pytest.raises(ValueError, match="no original node ids"):
        GraphStore.from_graphs({"num_nodes": 2}).get_node_ids()
