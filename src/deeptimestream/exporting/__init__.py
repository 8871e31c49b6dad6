"""A model as an ONNX graph, with the files needed to build its inputs."""
