"""A server with two named models and an API key, behind an nginx reverse proxy at /vision/."""

import shutil

import pytest
import tritonclient.http as triton
from playwright.sync_api import expect
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient
from tritonclient.utils import InferenceServerException

from app.api.middleware.root_path import RootPathMiddleware
from testkit import pages
from testkit.images import CAT_PATH
from testkit.servers import find_free_port, start_server, start_server_process
from tests.api.test_open_inference import build_inputs

pytestmark = pytest.mark.slow

browser = pages.browser

API_KEY = "secret"
AUTH_HEADERS = {"Authorization": f"Bearer {API_KEY}"}
IMAGE = CAT_PATH.read_bytes()
NGINX_CONFIG_TEMPLATE = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    uwsgi_temp_path tmp; scgi_temp_path tmp;
    server {
        listen 127.0.0.1:%d;
        location /vision/ {
            proxy_pass %s/;
            proxy_http_version 1.1;
            proxy_request_buffering off;
            client_max_body_size 0;
        }
    }
}
"""


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    config_path = tmp_path_factory.mktemp("config") / "models.toml"
    config_path.write_text(
        '[models.first]\nmodel = "mixer-cifar10"\n'
        '[models.second]\nmodel = "mixer-cifar10"\nactivation = "sigmoid"\n'
    )
    flags = ["--config", config_path, "--api-key", API_KEY, "--root-path", "/vision/"]
    with start_server(*flags) as server:
        yield server


@pytest.fixture(scope="module")
def proxy(upstream, tmp_path_factory):
    if not shutil.which("nginx"):
        pytest.skip("nginx is not on PATH")
    directory = tmp_path_factory.mktemp("nginx")
    port = find_free_port()
    (directory / "nginx.conf").write_text(NGINX_CONFIG_TEMPLATE % (port, upstream.url))
    command = ["nginx", "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
    with start_server_process(
        command, port, ready_path="/vision/health", startup_timeout=20
    ) as proxy:
        yield proxy


@pytest.fixture
def page(browser, proxy):
    """Yield a page. Fail on a script error, an unproxied request or an unexpected status."""
    page = browser.new_page()
    errors = []

    def record_unproxied_request(request):
        if proxy.url not in request.url:
            errors.append(request.url)

    def record_unexpected_status(response):
        if response.status not in (200, 401):
            errors.append(response.url)

    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", record_unproxied_request)
    page.on("response", record_unexpected_status)
    yield page
    page.close()
    assert not errors


def test_web_page_classifies_through_proxy(page, proxy):
    page.goto(f"{proxy.url}/vision/")
    page.fill("#key", API_KEY)
    page.keyboard.press("Enter")
    page.set_input_files("#files", CAT_PATH)
    expect(page.locator(".label").first).to_have_text("cat")


def test_swagger_ui_uploads_through_proxy(page, proxy):
    page.goto(f"{proxy.url}/vision/docs")
    page.click(".auth-wrapper .authorize")
    page.fill(".modal-ux input", API_KEY)
    page.click(".modal-ux .authorize")
    page.click(".modal-ux .btn-done")
    page.click('[data-path="/predict"]')
    page.click(".try-out__btn")
    page.set_input_files("input[type=file]", CAT_PATH)
    with page.expect_response(lambda response: response.request.method == "POST") as response_info:
        page.click(".execute")
    assert response_info.value.url.startswith(f"{proxy.url}/vision/predict")
    assert response_info.value.json()["predictions"][0]["label"] == "cat"


def test_redirect_preserves_root_path(upstream, proxy):
    proxied_response = proxy.get("/vision/models/?a=b", headers=AUTH_HEADERS)
    assert proxied_response.headers["location"] == "/vision/models?a=b"
    direct_response = upstream.get("/docs/", headers={"Host": "upstream_pool", **AUTH_HEADERS})
    assert direct_response.headers["location"] == "/vision/docs"


@pytest.mark.parametrize("prefix", ["", "/vision"])
def test_upstream_serves_routes_with_and_without_root_path(upstream, prefix):
    for path in ("/health", "/v2/health/live", "/v2/health/ready", "/docs/swagger-ui.css"):
        assert upstream.get(prefix + path).status_code == 200
    assert upstream.get(f"{prefix}/models").json()["code"] == "unauthorized"
    assert upstream.get(f"{prefix}/v2").json().keys() == {"error"}
    assert upstream.post(f"{prefix}/predict", content=b"x").status_code == 401
    assert upstream.post(f"{prefix}/predict", content=IMAGE, headers=AUTH_HEADERS).is_success
    metrics_text = upstream.get(f"{prefix}/metrics", headers=AUTH_HEADERS).text
    assert '"/predict"' in metrics_text
    assert '"/v2/health/live"' in metrics_text
    assert "vision" not in metrics_text


def test_root_path_is_not_stripped_from_route_with_same_prefix():
    async def echo_path(scope, receive, send):
        await PlainTextResponse(scope["path"])(scope, receive, send)

    client = TestClient(RootPathMiddleware(echo_path, "/v2", ["/v2/health/live"]))
    assert client.get("/v2/health/live").text == "/v2/v2/health/live"


def test_triton_client_selects_model_and_authenticates_through_proxy(upstream, proxy):
    inputs = build_inputs([IMAGE])
    expected = upstream.post("/predict?model=second", content=IMAGE, headers=AUTH_HEADERS).json()
    with triton.InferenceServerClient(f"127.0.0.1:{proxy.port}/vision") as client:
        assert client.is_server_ready()
        assert client.is_model_ready("second", headers=AUTH_HEADERS)
        scores = client.infer("second", inputs, headers=AUTH_HEADERS).as_numpy("probabilities")
        assert scores.max() == pytest.approx(expected["predictions"][0]["probability"])
        with pytest.raises(InferenceServerException, match=r"401.*API key"):
            client.infer("second", inputs)
        with pytest.raises(InferenceServerException, match="404"):
            client.infer("third", inputs, headers=AUTH_HEADERS)
