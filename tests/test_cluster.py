"""The Ray Serve application, on two Ray nodes on loopback."""

import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from testkit.images import create_image, encode_image
from testkit.oracles import compute_timm_probabilities, get_probabilities, load_timm_model
from testkit.servers import find_free_port, wait_until

IMAGES = [encode_image(create_image(seed=seed)) for seed in range(8)]


@pytest.fixture
def cluster_url(monkeypatch, tmp_path, small_resnet):
    config_path = tmp_path / "models.toml"
    config_path.write_text(
        f'[models.custom]\nmodel = "{small_resnet}"\n[models.bundled]\nmodel = "mixer-cifar10"'
    )
    monkeypatch.setenv("MIXSERVE_CONFIG", str(config_path))
    # Without this file, Ray queries the cloud metadata service even if usage stats are disabled.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # The value 0 binds every Ray process to loopback, on any operating system.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray
    from ray import serve
    from ray.cluster_utils import Cluster

    from app.cluster import build

    node_args = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
    head_node_args = {**node_args, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head_node_args)
    try:
        cluster.add_node(**node_args)
        ray.init(cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
        port = find_free_port()
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
        serve.run(build({"min_replicas": "2", "max_replicas": "2", "cpus": "1"}))
        yield f"http://127.0.0.1:{port}"
    finally:
        ray.shutdown()
        cluster.shutdown()


def get_running_replicas():
    """Return the node ID of each running replica, keyed by process ID."""
    from ray.serve.context import _get_global_client

    application = _get_global_client().get_serve_details()["applications"]["default"]
    replicas = application["deployments"]["mixserve"]["replicas"]
    return {
        replica["pid"]: replica["node_id"] for replica in replicas if replica["state"] == "RUNNING"
    }


@pytest.mark.slow
def test_replicas_match_timm_and_recover_from_sigkill(small_resnet, cluster_url):
    model = load_timm_model(small_resnet)
    expected = [compute_timm_probabilities(model, image) for image in IMAGES]
    image_indices = range(len(IMAGES))
    status_counts = Counter()

    def post_image(index):
        """Return the status code. Assert that a successful response matches timm."""
        response = client.post("/predict?top_k=10", files={"file": IMAGES[index]})
        if response.status_code == 200:
            assert get_probabilities(response.json()) == pytest.approx(expected[index], abs=3e-3)
        return response.status_code

    def post_all_images():
        status_counts.update(pool.map(post_image, image_indices))

    def poll_recovery_under_load():
        post_all_images()
        return len(get_running_replicas().keys() - {killed_pid}) == 2

    with httpx.Client(base_url=cluster_url, timeout=60) as client, ThreadPoolExecutor(8) as pool:
        node_ids_by_pid = get_running_replicas()
        assert len(set(node_ids_by_pid.values())) == 2
        for _ in range(5):
            post_all_images()
        assert status_counts == {200: 40}
        assert client.post("/predict", content=b"text").json()["code"] == "unsupported_format"

        bundled_response = client.post("/predict?model=bundled", content=IMAGES[0])
        assert bundled_response.json()["model"] == "bundled"

        killed_pid = min(node_ids_by_pid)
        in_flight_statuses = pool.map(post_image, image_indices)
        os.kill(killed_pid, signal.SIGKILL)
        status_counts.update(in_flight_statuses)
        wait_until(poll_recovery_under_load, timeout=180)
    print(f"Status counts before and after SIGKILL: {dict(status_counts)}")
    assert status_counts.total() - status_counts[200] <= 16
