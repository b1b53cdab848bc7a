"""Sockets, connections and HTTP limits."""
