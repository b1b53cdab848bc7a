"""The state of a worker: model registry, API keys, admission control and reloads."""
