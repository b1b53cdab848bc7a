"""Adapters for the supported wire formats."""
