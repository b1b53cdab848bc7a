"""Multi-model serving, reloads on SIGHUP, `--api-key-file` and `--prediction-log`."""

import base64
import hashlib
import json
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from app.errors import UsageError
from app.serving.config import read_config
from app.serving.service_files import read_service_files
from app.settings import Settings
from testkit.bounds_stress import check_reload_timeout
from testkit.faulty_mixserve import HANG_COLOR, SLOW_COLOR
from testkit.images import build_solid_png
from testkit.reloads import WHITE_PNG, check_repeated_reloads, trigger_reload, write_model_version
from testkit.servers import (
    FAULTY_COMMAND,
    MIXSERVE_COMMAND,
    REPO_ROOT,
    find_free_port,
    start_server,
    wait_until,
)

CONFIG = """\ufeff
[models.general]
model = "mixer-cifar10"

[models.custom]
model = "models/custom"
max-batch = 2
"""
# Logged whenever the bundled model is loaded.
BUNDLED_MODEL_MESSAGE = "The bundled model has only ten classes"


@pytest.fixture(scope="module")
def config_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("config")
    (directory / "models").mkdir()
    write_model_version(REPO_ROOT / "weights", directory / "models" / "custom", "a")
    (directory / "models.toml").write_text(CONFIG, newline="\r\n")
    (directory / "keys").write_bytes(b"\xef\xbb\xbffirst \r\n\r\n# comment\r\nsecond\r\n")
    return directory


@pytest.fixture(scope="module")
def multi_model_server(config_directory):
    flags = [
        "--config",
        config_directory / "models.toml",
        "--api-key-file",
        config_directory / "keys",
    ]
    flags += ["--prediction-log", config_directory / "predictions", "--max-pending-requests", 8]
    with start_server(*flags, "--model-timeout", 3, program=FAULTY_COMMAND) as server:
        server.client.headers["Authorization"] = "Bearer second"
        yield server


def get_auth_status(server, key):
    return server.get("/models", headers={"Authorization": f"Bearer {key}"}).status_code


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_routes_select_model_by_name(multi_model_server):
    models = multi_model_server.get("/models").json()["models"]
    assert [model["name"] for model in models] == ["general", "custom"]
    assert multi_model_server.predict_image(WHITE_PNG)["model"] == "general"
    assert multi_model_server.predict_image(WHITE_PNG, model="custom")["model"] == "custom"
    assert multi_model_server.get("/model-info?model=custom").json()["limits"]["max_batch"] == 2
    for path in ("/predict/batch?model=custom", "/hf?model=custom", "/predictions/custom/1.0"):
        assert '"a0"' in multi_model_server.post(path, content=WHITE_PNG).text
    for path in ("/predict?model=x", "/hf?model=x", "/predictions/x"):
        assert multi_model_server.post(path, content=WHITE_PNG).status_code == 404
    assert multi_model_server.get("/model-info?model=x").json()["code"] == "unknown_model"
    form_response = multi_model_server.post(
        "/predict", files={"file": WHITE_PNG}, data={"model": "custom"}
    )
    assert form_response.status_code == 422


def test_overloaded_model_leaves_capacity_for_other_models(multi_model_server):
    def post_slow_image(_):
        response = multi_model_server.post(
            "/predict?model=custom", content=build_solid_png(SLOW_COLOR)
        )
        return response.status_code

    def get_rejection_count():
        return multi_model_server.get_metric("mixserve_refusals_total", code="overloaded")

    with ThreadPoolExecutor(10) as pool:
        statuses = pool.map(post_slow_image, range(10))
        wait_until(lambda: get_rejection_count() == 4)
        assert multi_model_server.predict_image(WHITE_PNG)["model"] == "general"
        assert multi_model_server.get_metric("mixserve_queue_depth", model="custom") > 0
        assert sorted(statuses) == [200] * 6 + [429] * 4


@pytest.mark.local_engine
def test_model_failure_is_isolated_and_reload_restores_model(multi_model_server):
    response = multi_model_server.post(
        "/predict?model=general", content=build_solid_png(HANG_COLOR)
    )
    assert response.status_code == 503
    assert multi_model_server.predict_image(WHITE_PNG, model="custom")["model"] == "custom"
    assert multi_model_server.get("/health").json()["status"] == "degraded"
    assert multi_model_server.get("/health?model=general").status_code == 503
    assert multi_model_server.get("/ping?model=general").status_code == 503
    assert multi_model_server.get_metric("mixserve_model_up", model="general") == 0
    assert trigger_reload(multi_model_server)
    assert multi_model_server.get("/health").json()["status"] == "ok"


def test_reload_rotates_api_keys_and_rejects_empty_or_missing_key_file(
    multi_model_server, config_directory
):
    assert get_auth_status(multi_model_server, "first") == 200
    assert get_auth_status(multi_model_server, "# comment") == 401
    (config_directory / "keys").write_text("second\nthird\n")
    initial_load_count = multi_model_server.log.count(BUNDLED_MODEL_MESSAGE)
    assert initial_load_count > 0
    assert trigger_reload(multi_model_server)
    load_count = multi_model_server.log.count(BUNDLED_MODEL_MESSAGE)
    assert load_count == initial_load_count, "the reload loaded an unchanged model"
    assert get_auth_status(multi_model_server, "first") == 401
    assert get_auth_status(multi_model_server, "third") == 200
    for invalidate_file in (lambda path: path.write_text("\n"), lambda path: path.unlink()):
        invalidate_file(config_directory / "keys")
        assert not trigger_reload(multi_model_server)
        assert get_auth_status(multi_model_server, "first") == 401
        assert get_auth_status(multi_model_server, "third") == 200
    (config_directory / "keys").write_text("second\n")


def test_failed_reload_keeps_models_and_api_keys(multi_model_server, config_directory):
    initial_models = multi_model_server.get("/models").json()
    write_model_version(REPO_ROOT / "weights", config_directory / "models" / "custom", "b")
    (config_directory / "corrupt.pth").write_bytes(b"PK")
    (config_directory / "models.toml").write_text(CONFIG + '[models.third]\nmodel = "corrupt.pth"')
    (config_directory / "keys").write_text("another\n")
    assert not trigger_reload(multi_model_server)
    assert "nothing has changed: models.third" in multi_model_server.log
    assert multi_model_server.get("/models").json() == initial_models
    assert multi_model_server.get_metric("mixserve_last_reload_successful") == 0
    (config_directory / "models.toml").write_text(CONFIG)
    (config_directory / "keys").write_text("second\n")
    assert trigger_reload(multi_model_server)
    result = multi_model_server.predict_image(WHITE_PNG, model="custom")
    assert result["predictions"][0]["label"] == "b1"
    assert multi_model_server.get_metric("mixserve_last_reload_successful") == 1


def test_reload_logs_added_and_removed_classes(tmp_path):
    labels_path = tmp_path / "labels.txt"
    labels_path.write_text("sky\ngrass\nrose")
    model_directory = REPO_ROOT / "tests" / "fixtures" / "format-1"
    with start_server("--model", model_directory, "--labels", labels_path) as server:
        labels_path.write_text("sky\ngrass\nbrick")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "removes these classes: rose" in server.log)
        assert "adds these classes: brick" in server.log


def test_rotated_prediction_log_is_reopened_even_if_reload_fails(
    multi_model_server, config_directory
):
    time.sleep(0.3)
    log_path = config_directory / "predictions"
    log_path.rename(config_directory / "rotated")
    (config_directory / "keys").write_text("")
    assert not trigger_reload(multi_model_server)
    (config_directory / "keys").write_text("second\n")
    files = [("files", WHITE_PNG), ("files", b"text")]
    response = multi_model_server.post("/predict/batch?include=embedding", files=files)
    [record] = wait_until(lambda: log_path.exists() and read_json_lines(log_path))
    result = response.json()["results"][0]
    assert record.pop("time").endswith("+00:00")
    assert record == {
        "request_id": response.headers["x-request-id"],
        "sha256": hashlib.sha256(WHITE_PNG).hexdigest(),
        "familiar": None,
        "accepted": None,
        **{key: result[key] for key in ("model", "model_version", "image", "predictions")},
    }


def test_upload_without_model_name_succeeds_after_default_model_is_renamed(
    multi_model_server, config_directory
):
    def start_partial_upload(path):
        headers = "Authorization: Bearer second\r\n"
        return multi_model_server.start_upload(len(WHITE_PNG), WHITE_PNG[:9], path, headers)

    with (
        start_partial_upload("/predict") as default_upload,
        start_partial_upload("/predict?model=general") as named_upload,
    ):
        (config_directory / "models.toml").write_text(CONFIG.replace("general", "renamed"))
        assert trigger_reload(multi_model_server)
        for connection, expected_status in ((default_upload, b" 200 "), (named_upload, b" 404 ")):
            connection.sendall(WHITE_PNG[9:])
            assert expected_status in connection.recv(4096)


@pytest.mark.slow
def test_supervisor_replaces_workers_during_hung_reload():
    check_reload_timeout(reload_timeout=12, max_latency=4)


@pytest.mark.slow
def test_single_worker_times_out_hung_reload_and_shuts_down(tmp_path):
    key_path = tmp_path / "keys"
    key_path.write_text("old")
    with start_server("--workers", 1, "--api-key-file", key_path, "--reload-timeout", 1) as server:
        key_path.unlink()
        os.mkfifo(key_path)
        assert not trigger_reload(server)
        assert "exceeded --reload-timeout (1 s)" in server.log
        key_path.unlink()
        key_path.write_text("new")
        assert trigger_reload(server)
        assert get_auth_status(server, "new") == 200
        server.process.terminate()
        assert server.process.wait(20) in (0, -signal.SIGTERM)


@pytest.mark.parametrize("worker_count", [1, 2])
@pytest.mark.slow
def test_sighup_during_startup_does_not_terminate_server(worker_count, tmp_path):
    def is_sighup_handled():
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        # The masks of ignored and of caught signals. Bit 0 is SIGHUP.
        masks = [int(line[7:], 16) for line in lines if line.startswith(("SigIgn", "SigCgt"))]
        return any(mask & 1 for mask in masks)

    flags = ["--port", str(find_free_port()), "--workers", str(worker_count)]
    log_path = tmp_path / "log"
    with log_path.open("w") as log_file:
        process = subprocess.Popen([*MIXSERVE_COMMAND, "serve", *flags], stderr=log_file)
    try:
        wait_until(is_sighup_handled)
        while log_path.read_text().count("Serving") < worker_count:
            assert process.poll() is None, log_path.read_text()
            for server_process in (process, *psutil.Process(process.pid).children()):
                server_process.send_signal(signal.SIGHUP)
            time.sleep(0.02)
        assert "ERROR" not in log_path.read_text()
    finally:
        process.terminate()
        process.wait()


@pytest.mark.slow
def test_blocked_prediction_log_neither_stalls_workers_nor_interleaves_lines(tmp_path):
    fifo_path = tmp_path / "log"
    os.mkfifo(fifo_path)
    read_descriptor = os.open(fifo_path, os.O_RDONLY | os.O_NONBLOCK)
    with (
        start_server("--workers", 2, "--prediction-log", fifo_path) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        server.client.headers["Connection"] = "close"

        def post_batch(_):
            files = [("files", WHITE_PNG)] * 64
            return server.post("/predict/batch?top_k=10", files=files).status_code

        assert set(pool.map(post_batch, range(8))) == {200}
        content = bytearray()

        def read_and_check_line_count():
            content.extend(os.read(read_descriptor, 2**20))
            return content.count(b"\n") == 8 * 64

        os.set_blocking(read_descriptor, True)
        wait_until(read_and_check_line_count)
    os.close(read_descriptor)
    assert len({json.loads(line)["request_id"] for line in content.splitlines()}) == 8


@pytest.mark.slow
def test_reloads_under_load_fail_no_requests(tmp_path):
    check_repeated_reloads(REPO_ROOT / "weights", tmp_path / "model", reload_count=4)


@pytest.mark.parametrize(
    ("config_text", "expected_pattern"),
    [
        ("", "defines no model"),
        ("[model.a]", "unknown key 'model'"),
        ("[models.a]\nmodel = ", "line 2|end of document"),
        ("[models.a]\nprecision = 'int8'", r"models\.a\.model is missing"),
        ("[models.a]\nmodel = 'x'\npresicion = 'int8'", r"models\.a\.presicion"),
        ("[models.a]\nmodel = 'x'\ncrop-pct = 7", r"models\.a\.crop-pct is not valid"),
        ("[models.'a/b']\nmodel = 'x'", "not a valid model name"),
        ("[models.a]\nmodel = 'models/missing'", r"models\.a: .*no such file"),
    ],
)
def test_config_error_identifies_invalid_key(config_text, expected_pattern, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models.toml").write_text(config_text)
    with pytest.raises(UsageError, match=expected_pattern):
        read_service_files(Settings(config=tmp_path / "models.toml"))


def test_config_paths_are_relative_to_file_and_model_settings_are_independent(
    tmp_path, monkeypatch
):
    shutil.copytree(REPO_ROOT / "weights", tmp_path / "custom")
    config_path = tmp_path / "models.toml"
    config_path.write_text(
        "[models.a]\nmodel = 'custom'\nlabels = 'l.txt'\nmean = 0\n[models.b]\nmodel = 'x/y'"
    )
    monkeypatch.setenv("MIXSERVE_MODEL", "container-image-default")
    settings_a, settings_b = read_config(config_path, Settings(backend="torch")).values()
    assert settings_a.model == str(tmp_path / "custom")
    assert settings_a.labels == tmp_path / "l.txt"
    assert settings_a.mean == (0,)
    assert settings_b.model == "x/y"
    assert settings_b.mean is None
    assert settings_b.backend == "torch"
    with pytest.raises(UsageError, match="--precision is a per-model setting"):
        read_config(config_path, Settings(precision="int8"))


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf\r\n", b"# none\n", "k".encode("utf-16")])
def test_api_key_file_without_valid_key_fails_startup(content, tmp_path):
    (tmp_path / "keys").write_bytes(content)
    with pytest.raises(UsageError, match="--api-key-file"):
        read_service_files(Settings(api_key_file=tmp_path / "keys"))


def test_predict_accepts_and_validates_json_body(server):
    encoded_image = base64.b64encode(WHITE_PNG).decode()
    expected = server.predict_image(WHITE_PNG, top_k=2, include="heatmap")
    data_url = f"data:image/png;base64,{encoded_image}"
    for image, include in ((encoded_image, ["heatmap"]), (data_url, "heatmap")):
        body = {"image": image, "top_k": 2, "include": include}
        assert server.post("/predict", json=body).json() == expected
    for overrides in ({"topk": 1}, {"top_k": 0}, {"include": ["x"] * 9999}, {"image": [[1, 2]]}):
        body = {"image": encoded_image} | overrides
        assert server.post("/predict", json=body).status_code == 422
    assert "never fetched" in server.post("/predict", json={"image": "https://a.b/c.png"}).text
