"""`draftgate-build`: turns a checkpoint into an ONNX graph, and the graph into a TensorRT plan."""
