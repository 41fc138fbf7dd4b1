"""`NeighborLoader` takes the columns of an edge table, or raises an error with a remedy."""

import numpy as np
import pytest

from jbatch import GraphStore, NeighborLoader

pd = pytest.importorskip("pandas")
pytest.importorskip("pyarrow")
# Older versions of pyarrow call this API, which pandas 3.1 deprecates.
pytestmark = pytest.mark.filterwarnings("ignore:Series.values returning an ndarray")

TEXT_TIMES = ["2025-01-01 00:00", "2025-01-01 01:00", "2025-01-01 02:00"]
TIMES = pd.Series(pd.to_datetime(TEXT_TIMES))


def make_store(times):
    """Returns a graph with three edges to the node "a", whose index is 0."""
    return GraphStore.from_edge_table(pd.DataFrame({"src": list("bcd"), "dst": "a", "t": times}))


def count_visible_edges(store, seed_times):
    options = {"time_field": "t", "seed_times": seed_times, "batch_size": 1}
    loader = NeighborLoader(store, [-1], seeds=[0] * len(seed_times), **options)
    return [int(batch.edge_mask.sum()) for batch in loader]


@pytest.mark.parametrize("time_zone", [None, "Asia/Tokyo"])
@pytest.mark.parametrize(
    "convert", [pd.Series, pd.Index, list, lambda times: [time.to_pydatetime() for time in times]]
)
def test_seed_times_match_time_column(convert, time_zone):
    times = TIMES.dt.tz_localize(time_zone)
    assert count_visible_edges(make_store(times), convert(times)) == [1, 2, 3]
    with pytest.raises(ValueError, match=r"seed_times has a missing time \(NaT\) at index 1"):
        count_visible_edges(make_store(times), [times[0], None])


def test_text_times_raise_until_parsed():
    with pytest.raises(TypeError, match=r"edges\.t, which is text.*pd\.to_datetime"):
        count_visible_edges(make_store(TEXT_TIMES), TIMES)
    store = make_store(pd.to_datetime(TEXT_TIMES))
    with pytest.raises(TypeError, match=r"seed_times has <U16.*pd\.to_datetime"):
        count_visible_edges(store, TEXT_TIMES)
    assert count_visible_edges(store, pd.to_datetime(TEXT_TIMES)) == [1, 2, 3]


def test_text_weights_raise_until_parsed():
    weights = ["0", "1.5", "0"]
    options = {"seeds": [0], "weight_field": "t", "batch_size": 1}
    with pytest.raises(TypeError, match=r"which is text.*pd\.to_numeric"):
        NeighborLoader(make_store(weights), [2], **options)
    (batch,) = NeighborLoader(make_store(pd.to_numeric(weights)), [2], **options)
    assert batch.graph.edges["e_id"][batch.edge_mask].tolist() == [1]


def test_datetime_feature_raises_until_converted_to_days():
    values = TIMES.dt.tz_localize("UTC")
    with pytest.raises(ValueError, match=r"values\.min\(\)\) / np\.timedelta64\(1, 'D'\)"):
        NeighborLoader(make_store(values), [-1], batch_size=4)
    days = (values - values.min()) / np.timedelta64(1, "D")
    (batch,) = NeighborLoader(make_store(days), [-1], batch_size=4)
    actual = np.sort(batch.graph.edges["t"][batch.edge_mask])
    np.testing.assert_allclose(actual, np.arange(3) / 24, rtol=1e-6)


def test_string_seeds_raise_until_converted_to_mask():
    store = make_store([1, 2, 3])
    for seeds in (["c"], pd.Series(["c"]), [["c", "a"]]):
        with pytest.raises(TypeError, match=r"np\.isin\(store\.get_node_ids\(\), ids\)"):
            NeighborLoader(store, [1], seeds=seeds, batch_size=1)
    (batch,) = NeighborLoader(store, [1], seeds=np.isin(store.get_node_ids(), ["c"]), batch_size=1)
    assert batch.graph.nodes["n_id"][0] == 2
