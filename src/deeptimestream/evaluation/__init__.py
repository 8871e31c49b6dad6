"""Metrics, reference rankers and the report."""
