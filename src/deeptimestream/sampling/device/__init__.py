"""Samples, negatives and batches that a GPU makes for itself, from a `DeviceStore`."""
