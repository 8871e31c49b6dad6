"""The Time-Stream module: it changes a base model's inputs, never the model."""
