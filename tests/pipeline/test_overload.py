"""A single client can neither block a server process nor exhaust its memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from testkit import work_stress as stress
from testkit.servers import FAULTY_COMMAND, start_server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def single_thread_server():
    with start_server("--threads", 1, "--max-body-mib", 16, "--max-pending-mib", 24) as server:
        yield server


@pytest.fixture(scope="module")
def slow_model_server():
    env = {"FAULTY_SECONDS": "0.02"}
    with start_server("--max-wait", 2, program=FAULTY_COMMAND, env=env) as server:
        yield server


@pytest.mark.parametrize("build_image", [stress.build_blank_png, stress.build_blank_webp])
def test_large_batch_does_not_block_small_image(single_thread_server, build_image):
    stress.check_head_of_line_blocking(
        single_thread_server, build_image(megapixels=36), image_count=64, max_latency=5
    )


def test_decoding_memory_is_bounded_at_high_thread_count():
    with start_server("--threads", 16) as server:
        image = stress.build_blank_webp(megapixels=20)
        stress.check_decoding_memory(server, image, client_count=10, max_growth_mib=1536)


@pytest.mark.local_engine
def test_client_disconnect_releases_upload_memory(single_thread_server):
    stress.check_disconnected_clients(
        single_thread_server, stress.build_blank_png(megapixels=36), client_count=25, upload_mb=15
    )


@pytest.mark.parametrize(("client_count", "image_count"), [(240, 1), (12, 32)])
def test_requests_exceeding_max_wait_are_rejected(slow_model_server, client_count, image_count):
    stress.check_load_shedding(
        slow_model_server, client_count, image_count, max_wait=2, request_timeout=15
    )


def test_64_concurrent_requests_are_admitted(slow_model_server):
    with ThreadPoolExecutor(64) as pool:
        assert all(pool.map(slow_model_server.predict_image, [stress.SMALL_JPEG] * 64))


def test_idle_server_admits_request_regardless_of_load_limits(small_mixer):
    flags = ["--model", small_mixer, "--max-wait", 0.001, "--max-pending-mib", 1]
    files = [("files", stress.build_blank_png(megapixels=1))] * 64
    with start_server(*flags, "--max-body-mib", 1) as server:
        response = server.post("/predict/batch", files=files)
    assert [len(result["predictions"]) for result in response.json()["results"]] == [5] * 64


def test_jpeg_with_too_many_scans_is_rejected(single_thread_server):
    image = stress.build_many_scan_jpeg(scan_count=1000, megapixels=1)
    response = single_thread_server.post("/predict", content=image)
    assert response.json()["code"] == "too_many_scans"


def test_json_parsing_memory_is_proportional_to_body_size(single_thread_server):
    stress.check_large_json(single_thread_server, body_mib=15, max_latency=3)


def test_body_limit_applies_to_paused_chunked_upload(single_thread_server):
    stress.check_paused_chunked_upload(single_thread_server, max_upload_mib=16, max_pending_mib=24)
