"""One module per checkpoint format, plus shared helpers.

Each format defines `load_checkpoint(artifacts, options) -> LoadedCheckpoint`, which
`models.loading` calls through `import_module`.
"""
