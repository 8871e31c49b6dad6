"""Splits, negatives, and batches of tensors."""
