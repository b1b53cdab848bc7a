"""Model reloads under load. The tests run a few, and `make robustness` runs the full count."""

import json
import shutil
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from safetensors.torch import load_file, save_file

from testkit.images import build_solid_png
from testkit.servers import start_server, wait_until

WHITE_PNG = build_solid_png("white")


def trigger_reload(server):
    """Send SIGHUP, wait for the reload to finish, and return whether it succeeded."""

    def count_outcomes():
        return server.log.count("INFO Reloaded"), server.log.count("The reload failed")

    initial_counts = count_outcomes()
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: count_outcomes() != initial_counts)
    return count_outcomes()[0] > initial_counts[0]


def write_model_version(source_directory, output_directory, label_prefix):
    """Copy a model, with labels and weights that depend on `label_prefix` ("a" or "b")."""
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir()
    config = json.loads((source_directory / "config.json").read_text())
    config["label_names"] = [f"{label_prefix}{index}" for index in range(config["num_classes"])]
    (output_directory / "config.json").write_text(json.dumps(config))
    state_dict = load_file(source_directory / "model.safetensors")
    bias = next(value for key, value in state_dict.items() if key in ("head.bias", "fc.bias"))
    bias["ab".index(label_prefix)] += 1000
    save_file(state_dict, output_directory / "model.safetensors")


def check_repeated_reloads(source_directory, model_directory, reload_count, worker_count=2):
    """Alternate between two model versions while four clients send requests."""
    write_model_version(source_directory, model_directory, "a")
    # Keyed by (model version, top label).
    response_counts = Counter()
    stop_event = threading.Event()

    def send_requests(_):
        while not stop_event.is_set():
            result = server.predict_image(WHITE_PNG, top_k=1)
            response_counts[result["model_version"], result["predictions"][0]["label"]] += 1

    with (
        start_server("--model", model_directory, "--workers", worker_count) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        wait_until(lambda: server.log.count("Serving") == worker_count)
        server.client.headers["Connection"] = "close"
        client_results = pool.map(send_requests, range(4))
        rss_samples = []
        try:
            for index in range(reload_count):
                label_prefix = "ba"[index % 2]
                write_model_version(source_directory, model_directory, label_prefix)
                assert trigger_reload(server)
                top_label = server.predict_image(WHITE_PNG)["predictions"][0]["label"]
                assert top_label.startswith(label_prefix)
                rss_samples.append(server.get_memory_mib())
        finally:
            stop_event.set()
        # Consuming the results re-raises any client's exception.
        list(client_results)
        assert server.get_metric("mixserve_reloads_total", outcome="succeeded") == reload_count
        assert server.get_metric("mixserve_model_info") == 1
    rss_growth = rss_samples[-1] / rss_samples[1] - 1
    assert sorted(label for _, label in response_counts) == ["a0", "b1"]
    assert len({version for version, _ in response_counts}) == 2
    assert rss_growth < 0.1
    return (
        f"{reload_count} reloads with {worker_count} workers: {response_counts.total():,} "
        f"requests, all correct; RSS {rss_growth:+.1%} since the second reload "
        f"({rss_samples[1]:.0f} MiB)"
    )
