"""Simulated logs, with the true probabilities that a model should find."""
