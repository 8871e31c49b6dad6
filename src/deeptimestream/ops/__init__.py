"""The operations that take the time, each with one entry point and several back ends.

functional.py   the entry points: they check their arguments, then call a back end
dispatch.py     which back end serves which tensors
reference/      plain PyTorch, for any device and type, and for the export
cpu/            fused Numba kernels, for float32

Nothing is imported here, so that reading a log can use `cpu.search` without loading PyTorch.
"""
