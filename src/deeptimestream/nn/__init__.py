"""Tensors in, tensors out. Nothing here reads a file or owns a loop."""
