"""The inference backends, which `registry.py` lists."""
