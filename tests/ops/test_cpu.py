"""The parts that the CPU's kernels are made of."""

import numba
import numpy as np
import pytest

from deeptimestream.ops.cpu import launch, simd


def test_an_error_on_another_thread_is_raised():
    with pytest.raises(ZeroDivisionError):
        launch.run(lambda share: 1 / (share.start - 1), [slice(0, 1), slice(1, 2)])


@numba.njit
def vector_functions(x, out):
    for column in range(0, x.shape[1], simd.LANES):
        simd.store(out, 0, column, simd.exp(simd.load(x, 0, column)))
        simd.store(out, 1, column, simd.log(simd.load(x, 1, column)))
        simd.store(out, 2, column, simd.cos_turns(simd.load(x, 2, column)))


def test_the_vector_exp_log_and_cos_are_numpys():
    even = np.linspace(-1, 1, 10_001)
    x = np.array([100 * even, 10 ** (12 * even), 20 * even], dtype=np.float32)
    out = np.zeros((4, len(even)), dtype=np.float32)
    vector_functions(x, out)
    x = x.astype(np.float64)
    np.testing.assert_allclose(out[0], np.exp(x[0].clip(-simd.EXP_LIMIT, simd.EXP_LIMIT)), 5e-6)
    np.testing.assert_allclose(out[1], np.log(x[1]), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(out[2], np.cos(2 * np.pi * x[2]), atol=2e-6)
    assert not out[3].any()  # nothing is stored past the end of a row
