"""A model as an ONNX graph, with what a caller needs to feed it."""
