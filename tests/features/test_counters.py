"""Counters and sorts against brute force."""

import numpy as np
import pytest
from oracle import count_features

from deeptimestream.features.count_features import feature_count, write_features
from deeptimestream.features.counter import NEVER, STRIDE, Counter, Groups, Reading
from deeptimestream.ops.modes import DEFAULT_MODES
from deeptimestream.storage.arrays import stable_order
from deeptimestream.units import DAY, MINUTE, SECOND, YEAR

T0 = 57 * YEAR


def counter_of(key, subkey, time, with_subkeys):
    order = np.lexsort([time, subkey, key])
    return Counter(Groups.of(key[order]), time[order], subkey[order] if with_subkeys else None)


@pytest.mark.parametrize("segments", [1, 3])
@pytest.mark.parametrize("with_subkeys", [False, True])
@pytest.mark.parametrize(
    ("size", "span", "spacing"),
    [(1, DAY, 1), (STRIDE, MINUTE, 1), (20 * STRIDE, DAY, 1), (20 * STRIDE + 5, YEAR, 10**6)],
)
def test_counts_equal_a_sum_over_strictly_earlier_events(
    size, span, spacing, with_subkeys, segments
):
    rng = np.random.default_rng(size)
    key = rng.choice([0, 0, 0, 2, 3], size) * spacing
    subkey = rng.choice([-1, 0, 0, 0, 4], size) * with_subkeys
    time = rng.choice(T0 + rng.integers(span, size=size // 3 + 1), size)  # with ties
    asked = rng.integers(-1, 5, 80) * spacing, rng.choice([-1, 0, 0, 1, 4], 80) * with_subkeys
    before = rng.choice(time, 80) + rng.choice([0, 1, span], 80)
    now = before + rng.choice([0, span // 2, -span // 4], 80)

    reading, segment = Reading.empty(80), rng.integers(segments, size=size)
    for own in rng.permutation(segments)[:, None] == segment:
        counter = counter_of(key[own], subkey[own], time[own], with_subkeys)
        counter.read(asked, before, now, reading)
    first, last = reading.first.tolist(), reading.last.tolist()
    features = np.zeros((80, feature_count(DEFAULT_MODES)), dtype=np.float32)
    write_features(reading, DEFAULT_MODES, now, before, features, 0)

    for q in range(80):
        counted = (key == asked[0][q]) & (subkey == asked[1][q]) & (subkey >= 0) & (key >= 0)
        times = time[counted & (time < before[q])].tolist()
        assert (first[q], last[q]) == (min(times, default=NEVER), max(times, default=-NEVER))
        expected = count_features(times, int(now[q]), int(before[q]))
        np.testing.assert_allclose(features[q], expected, atol=5e-5)


def test_a_busy_keys_slow_counts_do_not_drift():
    time = T0 + np.arange(500_000) * SECOND
    key, reading = np.zeros(len(time), dtype=np.int32), Reading.empty(1)
    Counter(Groups.of(key), time).read([key[:1]], time[-1:] + 1, time[-1:], reading)
    expected = [np.exp((time - time[-1]) / scale).sum() for scale in DEFAULT_MODES.time_scales]
    np.testing.assert_allclose(reading.sums[0, : len(expected)], expected, rtol=1e-5)


@pytest.mark.parametrize("size", [0, 1, 2047, 2048, 4096, 5001])
def test_stable_order_is_lexsort(size):
    rng = np.random.default_rng(size)
    columns = [
        rng.integers(-1, 40, size).astype(np.int32),
        rng.integers(2, size=size).astype(np.int8),
        rng.choice(rng.integers(-(2**63), 2**63 - 1, 50), size),
        T0 + rng.integers(YEAR, size=size),
        np.sort(rng.integers(9, size=size)),
        np.zeros(size, dtype=np.int64),
    ]
    for _ in range(30):
        keys = [columns[i] for i in rng.choice(len(columns), rng.integers(1, 4))]
        np.testing.assert_array_equal(stable_order(*keys), np.lexsort(keys[::-1]))
