"""Decaying counts by key: the half of the `jump` dynamics that has no parameters."""
