"""`draftgate-build`: from a checkpoint to an ONNX graph to a TensorRT plan."""
