"""Triton kernels for float32 on a GPU. They trust their arguments, and never wait for the host.

Sizes may be a `FixedCapacity`'s: work follows each window's length, and spare pairs are zero.
"""
