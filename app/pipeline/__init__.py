"""From image bytes to predictions: inspect, admit, decode, infer, postprocess."""
