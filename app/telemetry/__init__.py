"""Logs, metrics, traces and progress. Takes plain values, and never imports torch."""
