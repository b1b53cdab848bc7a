"""Parses a request's images and options, and enforces the size limits."""
