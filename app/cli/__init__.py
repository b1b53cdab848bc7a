"""The command-line interface: one module per command, and their shared helpers."""
