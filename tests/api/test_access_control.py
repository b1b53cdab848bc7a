"""API key, CORS and JSON logging, on `uvicorn app.main:app` configured from the environment."""

import json
import sys

import pytest
from fastapi.testclient import TestClient

from app.api.factory import create_app
from app.settings import Settings
from testkit.images import build_solid_png
from testkit.servers import REPO_ROOT, find_free_port, start_server_process, wait_until

API_KEY = "correct-horse"
ALLOWED_ORIGIN = "https://example.com"


@pytest.fixture(scope="module")
def auth_server():
    port = find_free_port()
    command = [sys.executable, "-m", "uvicorn", "app.main:app", "--port", port]
    env = {
        "MIXSERVE_API_KEY": API_KEY,
        "MIXSERVE_CORS_ORIGINS": ALLOWED_ORIGIN,
        "MIXSERVE_LOG_FORMAT": "json",
    }
    with start_server_process(command, port, env, cwd=REPO_ROOT) as server:
        yield server


@pytest.mark.parametrize("path", ["/health", "/ping", "/", "/page.js", "/docs", "/openapi.json"])
def test_public_routes_do_not_require_api_key(auth_server, path):
    assert auth_server.get(path).status_code == 200


@pytest.mark.parametrize(
    ("method", "path", "expected_error_keys"),
    [
        ("POST", "/predict", {"detail", "code"}),
        ("POST", "/predict/batch", {"detail", "code"}),
        ("GET", "/model-info", {"detail", "code"}),
        ("GET", "/metrics", {"detail", "code"}),
        ("POST", "/hf", {"error"}),
        ("PUT", "/predictions/health", {"code", "type", "message"}),
    ],
)
def test_protected_routes_require_api_key(auth_server, method, path, expected_error_keys):
    def send_request(authorization):
        headers = {"Authorization": authorization} if authorization else {}
        image = build_solid_png("red")
        return auth_server.client.request(method, path, content=image, headers=headers)

    for invalid_authorization in (None, "Bearer wrong", f"Basic {API_KEY}", b"Bearer \xe9"):
        response = send_request(invalid_authorization)
        assert response.status_code == 401
        assert response.json().keys() == expected_error_keys
        assert response.headers["www-authenticate"] == "Bearer"
    assert send_request(f"Bearer {API_KEY}").status_code == 200


def test_trailing_slash_does_not_bypass_authentication(auth_server):
    assert auth_server.get("/docs/", follow_redirects=True).url.path == "/docs"
    assert auth_server.get("/metrics/").status_code == 401


@pytest.mark.parametrize(("error_type", "expected_status"), [(KeyError, 500), (MemoryError, 503)])
def test_unhandled_error_response_has_request_id_and_cors_headers(error_type, expected_status):
    def raise_error():
        raise error_type

    app = create_app(Settings(cors_origins=ALLOWED_ORIGIN, backend="torch"))
    app.get("/fail")(raise_error)
    headers = {"Origin": ALLOWED_ORIGIN, "X-Request-ID": "client-id"}
    with TestClient(app, raise_server_exceptions=False) as client:
        response = client.get("/fail", headers=headers)
    assert response.status_code == expected_status
    assert response.headers["x-request-id"] == "client-id"
    assert response.headers["access-control-allow-origin"] == ALLOWED_ORIGIN


@pytest.mark.parametrize(
    ("origin", "expected"), [(ALLOWED_ORIGIN, ALLOWED_ORIGIN), ("https://example.org", None)]
)
def test_cors_preflight_allows_only_configured_origin(auth_server, origin, expected):
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    response = auth_server.client.options("/predict", headers=headers)
    assert response.headers.get("access-control-allow-origin") == expected


def test_json_log_records_request_without_api_key(auth_server):
    headers = {"Authorization": f"Bearer {API_KEY}"}
    response = auth_server.post("/hf", content=build_solid_png("red"), headers=headers)
    request_id = response.headers["x-request-id"]

    def find_log_lines():
        return [line for line in auth_server.log.splitlines() if request_id in line]

    log_record = json.loads(wait_until(find_log_lines)[0])
    expected_fields = {"path": "/hf", "status": 200, "request_id": request_id}
    assert log_record.items() >= expected_fields.items()
    assert API_KEY not in auth_server.log


def test_openapi_declares_security_only_on_protected_routes(auth_server):
    paths = auth_server.get("/openapi.json").json()["paths"]
    assert "security" in paths["/predict"]["post"]
    assert "security" not in paths["/ping"]["get"]
