"""Resolve and download a model's files from the Hugging Face Hub."""

import logging
from contextlib import suppress
from pathlib import Path

from models.errors import ModelError, get_first_line

logger = logging.getLogger("mixserve")
PROBE_TIMEOUT_SECONDS = 8
MIN_LOGGED_DOWNLOAD_BYTES = 10**7
DOWNLOAD_MESSAGE = "Downloading %s from %s to the cache: %s MB"


class HubFileResolver:
    """Resolve files from the cache first, so a restart works offline and keeps the same weights."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self._repository = repository
        self._revision = revision
        self._is_repository_reachable = False

    def resolve_path(self, filename: str, allow_download: bool = True) -> Path | None:
        import huggingface_hub as hub  # slow to import, and most models do not need it

        try:
            path = hub.try_to_load_from_cache(self._repository, filename, revision=self._revision)
            if path is None and allow_download:
                # A download retries for a long time if the network is down; this probe fails fast.
                url = hub.hf_hub_url(self._repository, filename, revision=self._revision)
                # Attempt the download even if the file is missing: it caches the negative result.
                with suppress(hub.errors.RemoteEntryNotFoundError):
                    size = hub.get_hf_file_metadata(url, timeout=PROBE_TIMEOUT_SECONDS).size or 0
                    if size >= MIN_LOGGED_DOWNLOAD_BYTES:
                        logger.info(
                            DOWNLOAD_MESSAGE, filename, self._repository, f"{size / 1e6:,.0f}"
                        )
                self._is_repository_reachable = True
                path = hub.hf_hub_download(self._repository, filename, revision=self._revision)
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except hub.errors.HfHubHTTPError as error:
            # Mirrors report a missing file with a plain 403 or 404.
            is_gated = isinstance(error, hub.errors.GatedRepoError)
            status_code = error.response.status_code
            if self._is_repository_reachable and not is_gated and status_code in (403, 404):
                return None
            raise ModelError(
                f"no such local path, and the Hub returned HTTP {status_code}; "
                "check the name and revision, and set HF_TOKEN if the repository is private."
            ) from error
        except Exception as error:
            raise ModelError(
                f"the model is not cached, and the download from the Hub failed "
                f"({get_first_line(error)}); check the network and that HF_HOME is writable, "
                "or pass a local directory."
            ) from error
        if not isinstance(path, str):
            return None
        # Pin the revision, so that all files come from the same commit as the first.
        self._revision = Path(path).parents[filename.count("/")].name
        self._is_repository_reachable = True
        return Path(path)
