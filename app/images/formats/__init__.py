"""One module per image format, with its detection, cost estimation and decoding."""
