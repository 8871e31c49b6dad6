"""Metrics, baselines, slices, and the checks on whether a figure can be trusted."""
