"""Bases, dynamics and baselines, measured on the same rows."""
