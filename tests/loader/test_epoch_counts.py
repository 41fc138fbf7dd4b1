"""What `mean_rows` and reports count, compared with the batches of the epoch."""

import numpy as np
import pytest

from jbatch import GraphLoader, SequenceLoader

SEQUENCES = [[1] * length for length in range(2, 42)]


class GrowingSampler:
    def epoch(self, epoch):
        return range(10 * (epoch + 1))


@pytest.mark.parametrize("layout", ["padded", "packed", "concatenated"])
def test_mean_rows_counts_requested_epoch(layout):
    loader = SequenceLoader(SEQUENCES, 64, batch_size=2, layout=layout, sampler=GrowingSampler())
    for epoch in range(3):
        for per, mask_name in [(None, "sequence_mask"), ("token", "mask"), ("target", "loss_mask")]:
            expected = np.mean([getattr(batch, mask_name).sum() for batch in loader.epoch(epoch)])
            assert loader.mean_rows(per, epoch=epoch) == pytest.approx(expected)


def test_mean_rows_reads_requested_epoch_of_transform():
    graphs = [{"x": np.ones(size)} for size in range(1, 31)]
    loader = GraphLoader(
        graphs, batch_size=4, sampler=GrowingSampler(), transform=lambda graph, rng: graph
    )
    expected = np.mean([batch.node_mask.sum() for batch in loader.epoch(2)])
    assert loader.mean_rows("node", epoch=2) == pytest.approx(expected)
    with pytest.raises(ValueError, match="epoch must be at least 0"):
        loader.mean_rows(epoch=-1)


@pytest.mark.parametrize("options", [{"layout": "concatenated"}, {"overlong": "split"}])
def test_report_counts_sequences_not_pieces(options):
    report = SequenceLoader([[1] * 10] * 6, 8, batch_size=2, **options).report()
    assert report.drawn == 6
    assert str(report).startswith("6 sequences in")


def test_concatenated_report_counts_repeated_sequences():
    loader = SequenceLoader(
        [[1] * 10] * 6, 8, batch_size=2, layout="concatenated", shuffle=True, epoch_size=9
    )
    assert str(loader.report()).startswith("9 samples of 6 sequences")
