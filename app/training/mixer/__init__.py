"""Train a Mixer from scratch, or fine-tune all of its layers."""
