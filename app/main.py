"""ASGI entry point for `uvicorn app.main:app`, configured from environment variables."""

from app.api.factory import create_app
from app.settings import Settings
from app.telemetry.logs import configure_logging
from app.transport.file_descriptors import raise_open_file_limit

_settings = Settings()
configure_logging(_settings.log_format)
raise_open_file_limit()
app = create_app(_settings)
