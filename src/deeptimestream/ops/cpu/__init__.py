"""Fused kernels for float32, compiled by Numba on first use. They trust their arguments."""
