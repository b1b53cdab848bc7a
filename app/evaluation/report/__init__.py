"""The HTML report and CSV files that `evaluate` and `train` write."""
