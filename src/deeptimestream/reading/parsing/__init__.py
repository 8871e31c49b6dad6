"""What a cell or a column name means: ids, times, numbers and lists."""
