"""File formats and tables in memory, each opened as a `Sheet` of Arrow batches."""
