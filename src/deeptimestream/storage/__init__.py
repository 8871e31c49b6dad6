"""Columns in memory or on disk, their saved indexes, and folders that are replaced all at once."""
