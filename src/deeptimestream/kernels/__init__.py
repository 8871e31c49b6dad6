"""Fused CPU kernels, compiled by Numba on first use. Their plain forms are in `nn`."""
