"""Products, loads and stores, compiled for processors other than this one."""

import os
import platform
import subprocess
import sys

import numba
import numpy as np
import pytest

from deeptimestream.ops.cpu import processor, simd
from deeptimestream.ops.cpu.matmul import multiply, transposed

# SSE takes the path of ARM's NEON: four lanes, and no masked loads.
FEATURES = {"+sse4.2": 4, "+avx,+avx2,+fma": 8}


@numba.njit
def add_product(out, a, b):
    multiply(out, a, b, out)


@numba.njit
def double(x, out):
    for column in range(0, x.shape[1], simd.LANES):
        simd.accumulate(out, 0, column, simd.load(x, 0, column))
    for column in range(0, x.shape[1], simd.WIDE):
        simd.store(out, 1, column, 2 * simd.load_wide(x, 0, column))
    return simd.total(simd.load_wide(x, 0, 0))


def test_every_width_is_right_and_nothing_beside_it_is_touched():
    random = np.random.default_rng(0)
    for n in range(1, 100):
        m, k = random.integers(1, 20, size=2)
        a, b, frame = (random.normal(size=s).astype("f") for s in [(m, k), (k, n), (m + 2, n + 32)])
        expected = frame.copy()
        expected[1:-1, 16:-16] += a @ b
        add_product(frame[1:-1, 16:-16], transposed(a).T, b)
        np.testing.assert_allclose(frame, expected, atol=1e-4)

        x, expected = frame[2:3, 16:-16], frame.copy()
        expected[0, 16:-16], expected[1, 16:-16] = expected[0, 16:-16] + x, 2 * x
        assert double(x, frame[:, 16:-16]) == pytest.approx(x[0, :16].sum(), abs=1e-4)
        np.testing.assert_array_equal(frame, expected)


@pytest.mark.parametrize("features", FEATURES)
def test_so_it_is_with_fewer_instructions(features, tmp_path):
    if platform.machine() != "x86_64" or FEATURES[features] >= processor.REGISTER_LANES:
        pytest.skip("this processor has no more than that")
    chosen = {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    code = (
        f"import runpy; own = runpy.run_path({__file__!r}); print(own['processor'].REGISTER_LANES)"
    )
    code += f"; own[{test_every_width_is_right_and_nothing_beside_it_is_touched.__name__!r}]()"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | chosen, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, f"{FEATURES[features]}\n"), done.stderr
