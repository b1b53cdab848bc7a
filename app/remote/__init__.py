"""The engine as a separate process: its server, its client, and the protocol between them."""
