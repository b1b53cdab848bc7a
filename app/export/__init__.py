"""Export a model as a self-contained ONNX file."""
