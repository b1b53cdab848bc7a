"""Train and evaluate models on directories of labelled images."""
