"""The padding report of a loader, and the `jbatch report` command."""

import numpy as np
import pytest
from helpers import make_graph, make_molecule_sizes

from jbatch import Budget, GraphLoader, GraphStore, SequenceLoader
from jbatch.cli.main import main

SIZES = make_molecule_sizes(600)
STORE = GraphStore.from_graphs(map(make_graph, *SIZES.values()))


def test_graph_report_fill_and_saving_match_batches():
    loader = GraphLoader(STORE, Budget(n_node=60, n_edge=400, n_graph=9), oversize="skip")
    report = loader.report()
    batches = list(loader)
    assert report.fill["n_node"] == pytest.approx(np.mean([batch.node_mask for batch in batches]))
    assert report.fill["n_edge"] == pytest.approx(np.mean([batch.edge_mask for batch in batches]))
    assert "binds most often is n_node" in str(report)
    assert f"Skipped graphs: {(SIZES['n_node'] >= 60).sum()} (ids" in str(report)
    fitted_loader = GraphLoader(STORE[SIZES["n_node"] < 60], report.fitted, shuffle=True)
    fitted_slot_count = len(fitted_loader) * (report.fitted.n_node + report.fitted.n_edge)
    assert report.saving == pytest.approx(1 - fitted_slot_count / (len(batches) * 460))
    assert GraphLoader(STORE, batch_size=32, shuffle=True).report().fitted is None


@pytest.mark.parametrize("layout", ["padded", "bucketed", "packed"])
@pytest.mark.parametrize("transform", [None, lambda sequence, rng: sequence.tokens[::2]])
def test_sequence_report_matches_batches(layout, transform, tmp_path):
    sequences = [np.ones(length, int) for length in SIZES["n_node"]]
    options = {"layout": layout, "stack": 2}
    loader = SequenceLoader(
        sequences, 60, tokens_per_batch=300, overlong="skip", transform=transform, **options
    )
    report = loader.report()
    masks = [mask for batch in loader for mask in batch.mask]
    assert report.fill["n_token"] == pytest.approx(np.concatenate(masks, axis=None).mean())
    assert sorted(report.batch_fill["n_token"]) == pytest.approx(sorted(map(np.mean, masks)))
    assert f"600 sequences in {len(masks)} batches" in str(report)
    assert f"Skipped sequences: {(SIZES['n_node'] > 60).sum()} (ids" in str(report)
    report.plot().savefig(tmp_path / "plot.png")


def test_sequence_pair_report_names_binding_axis():
    pairs = [{"a": [1], "b": [1, 2, 3]}, {"a": [1], "b": [1]}] * 4
    max_lengths = {"a": 8, "b": 4}
    report = SequenceLoader(pairs, max_lengths, batch_size=2, layout="packed").report()
    assert report.fill == {"n_token.a": 0.25, "n_token.b": 1.0, "n_sequence": 0.5}
    assert "binds most often is n_token.b" in str(report)
    assert "0 sequences" in str(SequenceLoader([], max_lengths, batch_size=2).report())


def test_report_escapes_axis_names_in_html_and_plots(tmp_path):
    node_type = r"<b>$\oops$"
    report = GraphLoader([{"n_node": {node_type: 3}}], batch_size=1).report()
    assert "<b>" not in report._repr_html_()
    assert "&lt;b&gt;" in report._repr_html_()
    report.plot().savefig(tmp_path / "plot.png")


def test_report_command_reads_stores_and_npz_files(tmp_path, capsys):
    STORE.save(tmp_path / "store")
    endpoints = np.zeros(SIZES["n_edge"].sum(), int)
    np.savez(tmp_path / "data.npz", **SIZES, senders=endpoints, receivers=endpoints)
    STORE[:9].save(tmp_path / "parts" / "0")
    STORE[9:].save(tmp_path / "parts" / "1")
    with pytest.raises(ValueError, match="list their paths"):
        GraphStore.open(tmp_path / "parts")
    for input_name in ("store", "parts", "data.npz"):
        plot_path = tmp_path / f"{input_name}.png"
        main(["report", str(tmp_path / input_name), "--plot", str(plot_path)])
        expected = GraphLoader(STORE, batch_size=32, shuffle=True).report()
        assert str(expected) in capsys.readouterr().out
        assert plot_path.read_bytes().startswith(b"\x89PNG")
    for arguments, message in [
        (["store.png"], "not a .npz file"),
        (["nothing"], "No such file"),
        (["store", "--budget", "big"], "must look like"),
        (["store", "--budget", "n_node=9,n_edge=9,n_graph=2"], "Graph 0 has"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(["report", str(tmp_path / arguments[0]), *arguments[1:]])


def test_report_command_reads_parquet_and_xyz_files(tmp_path, capsys):
    import ase.build
    import ase.io
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [{"num_nodes": size, "edge_index": [[0] * size, [0] * size]} for size in range(1, 41)]
    (tmp_path / "parts").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "parts" / "a.parquet")
    frames = [ase.build.bulk("Cu")] * 40
    ase.io.write(tmp_path / "frames.extxyz", frames)
    for (input_name, *options), graphs in [
        (["parts"], rows),
        (["parts/a.parquet"], rows),
        (["frames.extxyz", "--cutoff", "3"], GraphStore.from_atoms(frames, cutoff=3)),
    ]:
        main(["report", str(tmp_path / input_name), "--batch-size", "4", *options])
        expected = GraphLoader(graphs, batch_size=4, shuffle=True).report()
        assert str(expected) in capsys.readouterr().out
    for file_name, k_points in [("a.xyz", "4"), ("b.xyz", '"2 2 2"')]:
        (tmp_path / file_name).write_text(f"1\nkpts={k_points}\nH 0 0 0\n" * 20)
    main(["report", str(tmp_path / "a.xyz"), str(tmp_path / "b.xyz"), "--cutoff", "3"])
    assert "40 graphs" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="--cutoff 5"):
        main(["report", str(tmp_path / "frames.extxyz")])
