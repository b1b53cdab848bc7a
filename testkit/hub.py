"""A mock of the Hugging Face Hub's file download API, on the loopback interface."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT_HASH = "0123456789abcdef0123456789abcdef01234567"


@contextmanager
def start_mock_hub(repositories, hf_home):
    """Serve `{"owner/name": directory}`, and yield the environment variables for a client."""

    class HubRequestHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, file_reference = self.path[1:].partition("/resolve/")
            revision, _, filename = file_reference.partition("/")
            body = b""
            error_code = None
            if repository not in repositories:
                error_code = "RepoNotFound"
            elif revision not in ("main", "v1", COMMIT_HASH):
                error_code = "RevisionNotFound"
            elif not (repositories[repository] / filename).is_file():
                error_code = "EntryNotFound"
            else:
                body = (repositories[repository] / filename).read_bytes()
            self.send_response(404 if error_code else 200)
            self.send_header("X-Error-Code", error_code or "")
            self.send_header("X-Repo-Commit", COMMIT_HASH)
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(hf_home),
                "HF_HUB_CACHE": str(hf_home / "hub"),
                "HF_HUB_OFFLINE": "0",
            }
        finally:
            server.shutdown()
