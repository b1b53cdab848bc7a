"""Registry of the wire formats.

Every module defines `router`, `PATH_PATTERN` (a regular expression for the paths that its clients
request) and `build_error_body(status, code, detail)`.
"""

from app.api.protocols import hugging_face, open_inference, predict, torchserve

# The first is the native format, and the fallback for paths that match no other `PATH_PATTERN`.
PROTOCOLS = (predict, hugging_face, torchserve, open_inference)
