import os
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
import torch

from app.telemetry.logs import configure_terminal_logging
from testkit.servers import start_server

# The servers in these test packages run on the GPU if there is one.
HTTP_PACKAGES = ("api", "processes", "remote", "transport", "serving", "telemetry")

pytest_plugins = ["tests.training_fixtures"]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def _isolate_settings(tmp_path_factory):
    """Isolate the tests from the user's cache and settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("MIXSERVE_")]:
            if name != "MIXSERVE_TEST_DATA":
                patch.delenv(name)
        patch.setenv("MIXSERVE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("MIXSERVE_DEVICE", "cpu")
        # The default backend depends on the CPU. engine/test_cpu_selection.py tests the selection.
        if not torch.cuda.is_available():
            patch.setenv("MIXSERVE_BACKEND", "onnxruntime")
        # The server tests' assertions depend on the thread count. With an engine process, it
        # would also determine the number of workers.
        if os.getenv("TEST_ENGINE") != "remote":
            patch.setenv("MIXSERVE_THREADS", "2")
        yield


@pytest.fixture(scope="session", autouse=True)
def _log_to_stderr():
    """Log as the commands do, even in a test that runs before any command."""
    configure_terminal_logging()


@pytest.fixture(scope="module", autouse=True)
def server_device(request):
    """Select the module's device. Parity tests stay on the CPU, where they run in fp32."""
    uses_gpu = request.path.parent.name in HTTP_PACKAGES and torch.cuda.is_available()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIXSERVE_DEVICE", "auto" if uses_gpu else "cpu")
        yield "cuda:0" if uses_gpu else "cpu"


@pytest.fixture(scope="session")
def shared_data():
    data_directory = os.getenv("MIXSERVE_TEST_DATA")
    if not data_directory:
        pytest.skip("MIXSERVE_TEST_DATA is not set")
    return Path(data_directory)


@pytest.fixture(scope="session")
def get_default_server():
    """Start at most one default server for each device."""
    with ExitStack() as stack:
        yield cache(lambda device: stack.enter_context(start_server(env={"HF_HUB_OFFLINE": "1"})))


@pytest.fixture(scope="module")
def server(get_default_server, server_device):
    """A server with the bundled model, default settings and no Hub access."""
    return get_default_server(server_device)


@pytest.fixture(scope="module")
def batch_tolerance(server_device):
    """The maximum change in an output between batch sizes, which select different fp16 kernels."""
    return 1e-5 if server_device == "cpu" else 5e-3


@pytest.fixture(scope="session")
def small_mixer(tmp_path_factory):
    """A model directory written by timm: 224 px, center crop, 1,000 classes."""
    from testkit.oracles import create_small_timm_mixer, save_timm_model

    model = create_small_timm_mixer()
    return save_timm_model(model, tmp_path_factory.mktemp("small") / "small-mixer")


@pytest.fixture(scope="session")
def small_resnet(tmp_path_factory):
    """A model directory that requires timm to load: 160 px, 10 classes."""
    import timm

    from testkit.oracles import randomize_weights, save_timm_model

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=10)
    randomize_weights(model, model.fc)
    return save_timm_model(model, tmp_path_factory.mktemp("small") / "small-resnet")


@pytest.fixture(scope="session")
def small_vit(tmp_path_factory):
    from testkit.oracles import save_small_vit

    return save_small_vit(tmp_path_factory.mktemp("small") / "small-vit", num_labels=7)


@pytest.fixture(scope="session")
def small_dinov2(tmp_path_factory):
    from testkit.backbones import save_small_dinov2

    return save_small_dinov2(tmp_path_factory.mktemp("small") / "small-dinov2")


@pytest.fixture(scope="session")
def small_siglip(tmp_path_factory):
    from testkit.backbones import save_small_vision_language_model

    return save_small_vision_language_model(tmp_path_factory.mktemp("small") / "small-siglip")


@pytest.fixture
def command(monkeypatch, capsys):
    """A function that runs the CLI and returns (exit status, stdout, stderr).

    It runs in this process, which avoids importing torch again.
    """
    from app.cli.main import main

    def run_command(*arguments):
        monkeypatch.setattr("sys.argv", ["mixserve", *map(str, arguments)])
        capsys.readouterr()
        exit_status = main()
        stdout, stderr = capsys.readouterr()
        return exit_status, stdout, stderr

    return run_command
