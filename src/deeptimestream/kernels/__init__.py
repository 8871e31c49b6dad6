"""Fused CPU kernels, compiled by Numba on first use. Their plain forms are in `nn`.

Numba renews its cache when a kernel's own file changes. After editing `simd`, `matmul` or `modes`,
delete the `*.nbi` files.
"""
