"""A log's index, held in tensors on a GPU, and the same point-in-time reads as `FeatureStore`'s.

No read reports to the host, and none has a shape that depends on the data.
"""
