"""pandas, Polars and masked columns as the items and labels of loaders."""

import numpy as np
import pytest

from jbatch import ItemLoader, NeighborLoader

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")

INCOMPLETE_COLUMNS = [
    (pd.Series([5, None, 7], dtype="Int64", index=[4, 9, 2]), "fillna"),
    (pl.Series([5, None, 7]), "fill_null"),
    (np.ma.masked_equal([5, 6, 7], 6), "filled"),
]


def test_series_is_read_by_position():
    (batch,) = ItemLoader(pd.Series([5, 6, 7])[1:], batch_size=2)
    assert batch.items.tolist() == [6, 7]
    pairs = pd.Series([(1, 2), (3, 4)], index=[8, 9])
    (batch,) = ItemLoader(pairs, batch_size=2)
    assert [column.tolist() for column in batch.items] == [[1, 3], [2, 4]]
    (batch,) = ItemLoader((pd.Series([0.5, np.nan], index=[8, 9]), range(2)), batch_size=2)
    np.testing.assert_array_equal(batch.items[0], [0.5, np.nan])


@pytest.mark.parametrize("library", [pd, pl])
def test_data_frame_of_one_dtype_is_matrix(library):
    (batch,) = ItemLoader(library.DataFrame({"user": [1, 2], "item": [3, 4]}), batch_size=2)
    assert batch.items.tolist() == [[1, 3], [2, 4]]
    assert batch.items.dtype.kind == "i"
    with pytest.raises(ValueError, match=r"items\['user'\] has nulls, first in row 1"):
        ItemLoader(make_frame_with_null(library), batch_size=2)


def make_frame_with_null(library):
    frame = library.DataFrame({"user": [1, None], "item": [3, 4]})
    return frame.astype("Int64") if library is pd else frame


@pytest.mark.parametrize("library", [pd, pl])
def test_data_frame_of_mixed_dtypes_raises_and_separate_columns_keep_dtypes(library):
    frame = library.DataFrame({"user": [1, 2], "rating": [0.5, 1.0]})
    with pytest.raises(ValueError, match=r"tuple\(frame\[name\] for name in frame.columns\)"):
        ItemLoader(frame, batch_size=2)
    (batch,) = ItemLoader(tuple(frame[name] for name in frame.columns), batch_size=2)
    assert [column.dtype.kind for column in batch.items] == ["i", "f"]
    assert [column.tolist() for column in batch.items] == [[1, 2], [0.5, 1.0]]


@pytest.mark.parametrize(("column", "method"), INCOMPLETE_COLUMNS)
def test_missing_item_raises_until_filled(column, method):
    with pytest.raises(ValueError, match=rf"items\[1\] has .* row 1\..*items\[1\]\.{method}\("):
        ItemLoader((range(3), column), batch_size=3)
    (batch,) = ItemLoader(getattr(column, method)(0), batch_size=3)
    assert batch.items.tolist() == [5, 0, 7]
    assert batch.items.dtype.kind == "i"


@pytest.mark.parametrize(("column", "method"), INCOMPLETE_COLUMNS)
def test_missing_seed_label_raises_until_filled(column, method):
    graph = {"num_nodes": 3, "edge_index": [[0, 1, 2], [1, 2, 0]]}
    with pytest.raises(ValueError, match=rf"labels has .* row 1\..*labels\.{method}\("):
        NeighborLoader(graph, [1], labels=column, batch_size=3)
    (batch,) = NeighborLoader(graph, [1], labels=getattr(column, method)(-100), batch_size=3)
    assert batch.extras["n_seed"]["label"].tolist() == [5, -100, 7]
