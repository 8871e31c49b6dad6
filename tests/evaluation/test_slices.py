import numpy as np

import deeptimestream as dts
from deeptimestream.evaluation.slices import sample_rows, slices
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.splits import TEST, TRAIN
from deeptimestream.units import DAY, HOUR


def test_slices_agree_with_a_plain_count_and_keep_pairs_together():
    dataset = Dataset(dts.simulate(users=200, items=60, events=2_000).log, dts.Settings())
    test, log = dataset.held_out(TEST), dataset.log
    sliced, rows = slices(dataset, test), test.rows

    earlier = (log.user == rows.user[:, None]) & (log.time < rows.time[:, None])
    length, gap = earlier.sum(axis=1), rows.time - (earlier * log.time).max(axis=1)
    is_new = ~np.isin(rows.item[::2], dataset.item[dataset.part == TRAIN]).repeat(2)
    for found, expected in (
        (sliced.by_history_length["6–10"], (length >= 6) & (length <= 10)),
        (sliced.by_time_since_last_click["1–24 h"], (gap >= HOUR) & (gap < DAY)),
        (sliced.by_item_novelty["new"], is_new),
    ):
        np.testing.assert_array_equal(found, np.flatnonzero(expected))
    for groups in sliced:
        assert sum(map(len, groups.values())) == len(test.label)
        assert all(test.label[group].mean() == 0.5 for group in groups.values())


def test_a_sample_is_bounded_spread_out_and_made_of_whole_pairs():
    rows = sample_rows(100_000_000, 10_000)
    assert 9_000 < len(rows) <= 10_000
    assert (np.diff(rows) > 0).all() and np.ptp(rows) > 80_000_000
    assert (rows[::2] % 2 == 0).all() and (rows[1::2] == rows[::2] + 1).all()
    np.testing.assert_array_equal(sample_rows(5, 10), np.arange(5))
