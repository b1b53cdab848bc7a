"""The ONNX graph of a torch model: export, caching and int8 quantization."""
