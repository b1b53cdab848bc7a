"""Evaluation of predictions against ground truth, shared by `train` and `evaluate`."""
