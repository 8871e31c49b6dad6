"""Each operation in plain PyTorch: the definition that every other back end is tested against."""
