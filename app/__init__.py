"""The mixserve application."""
