"""The CUDA graph backend, which captures one graph per batch size bucket."""
