"""Batched inference on image crops. Independent of HTTP and of image formats."""
