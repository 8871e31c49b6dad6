"""The operations that take the time, each with one entry point and several back ends.

functional.py   the entry points: they check their arguments, then call a back end
dispatch.py     which back end serves which tensors
reference/      plain PyTorch, for any device and type, and for the export
cpu/            fused Numba kernels, for float32
cuda/           fused Triton kernels, for float32
lookups.py      the entry points for reading a log's index on a GPU

Nothing is imported here, so that reading a log can use `cpu.search` without loading PyTorch.
"""
