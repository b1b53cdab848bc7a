"""The wheel, version pins, install.sh, the Kubernetes manifests and the Compose file."""

import os
import re
import shutil
import site
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib import metadata

import kubernetes_validate
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks import gpu_kit
from testkit.hub import start_mock_hub
from testkit.images import CAT_PATH
from testkit.servers import REPO_ROOT, start_server, wait_until

MANIFESTS = sorted((REPO_ROOT / "deploy" / "kubernetes").glob("*.yaml"))
PIN_LINES = (REPO_ROOT / "deploy" / "constraints.txt").read_text().splitlines()[1:]


@pytest.mark.slow
def test_installed_wheel_serves_from_directory_with_conflicting_module_names(
    tmp_path, small_resnet
):
    # The wheel is built from the sdist, so this test covers both distributions.
    build_command = [
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        tmp_path,
        REPO_ROOT,
    ]
    subprocess.run(build_command, check=True, capture_output=True)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        assert not [name for name in sdist.getnames() if "/build/" in name or "/.venv/" in name]
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    install_command = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        venv,
        "install",
        "--quiet",
        "--no-deps",
    ]
    subprocess.run([*install_command, *tmp_path.glob("*.whl")], check=True)
    # Reuse this environment's dependencies. Its editable install of mixserve is excluded, because
    # Python does not process the .pth files in a directory that a .pth file adds.
    site_packages = next(venv.glob("lib/*/site-packages"))
    (site_packages / "deps.pth").write_text(site.getsitepackages()[0])
    for name in ("app.py", "models.py", "weights.py"):
        (tmp_path / name).write_text("raise SystemExit('imported from the working directory')")
    with start_server("--workers", 2, program=[venv / "bin" / "mixserve"], cwd=tmp_path) as server:
        wait_until(lambda: server.log.count("Serving") == 2)
        assert server.predict_image(CAT_PATH.read_bytes())["predictions"][0]["label"] == "cat"
        assert server.get("/overlay.js").status_code == 200
    predict_command = [venv / "bin" / "mixserve", "predict", CAT_PATH, "--model", small_resnet]
    assert b"class_" in subprocess.check_output(predict_command, cwd=tmp_path)
    assert next(venv.glob("lib/*/site-packages/models/imagenet.tsv")).stat().st_size > 10_000


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.name)
def test_manifest_matches_kubernetes_schema(path):
    manifest = yaml.safe_load(path.read_text())
    assert kubernetes_validate.validate(manifest, "1.33", strict=True)
    manifest["spec"]["unknownField"] = True
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest, "1.33", strict=True)


@pytest.mark.slow
def test_compose_and_manifest_settings_start_imagenet_model(small_mixer, tmp_path):
    compose = yaml.safe_load((REPO_ROOT / "compose.yaml").read_text())["services"]["mixserve"]
    deployment = yaml.safe_load((REPO_ROOT / "deploy/kubernetes/deployment.yaml").read_text())
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    env = {entry["name"]: entry.get("value", "1") for entry in container["env"]}
    assert f"MIXSERVE_MODEL={env['MIXSERVE_MODEL']}" in compose["environment"]
    assert "MIXSERVE_DEVICE=cuda" in compose["environment"]
    assert env.pop("MIXSERVE_DEVICE") == "cuda"
    model_name = "timm/mixer_b16_224.miil_in21k_ft_in1k"
    with (
        start_mock_hub({model_name: small_mixer}, tmp_path) as hub_env,
        start_server(env=env | hub_env) as server,
    ):
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.get(container[probe]["httpGet"]["path"]).json()["model"] == model_name
        assert server.get("/model-info").status_code == 401


def collect_transitive_requirements(requirement_lines):
    """Return `requirement_lines` parsed, plus their dependencies in the installed metadata."""
    visited = set()
    pending = [Requirement(line) for line in requirement_lines]
    while pending:
        requirement = pending.pop()
        if requirement in visited or requirement.name == "mixserve":
            continue
        visited.add(requirement)
        distribution = next(iter(metadata.distributions(name=requirement.name)), None)
        marker_environments = [{"extra": extra} for extra in ("", *requirement.extras)]
        for dependency in map(Requirement, (distribution and distribution.requires) or []):
            if not dependency.marker or any(map(dependency.marker.evaluate, marker_environments)):
                pending.append(dependency)
    return visited


def test_pins_are_exact_versions_without_markers_or_local_labels():
    assert not [line for line in PIN_LINES if not re.fullmatch(r"[a-z0-9-]+==[\w.]+", line)]


def test_pins_satisfy_runtime_optional_and_build_requirements():
    pins = dict(line.split("==") for line in PIN_LINES)
    pyproject = tomllib.loads((REPO_ROOT / "pyproject.toml").read_text())
    project = pyproject["project"]
    lines = [*project["dependencies"], *pyproject["build-system"]["requires"], "pip", "editables"]
    lines += [line for extra in project["optional-dependencies"].values() for line in extra]
    for requirement in collect_transitive_requirements(lines):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_gpu_kit_requirements_exclude_torch_onnx_and_transformers():
    requirements = collect_transitive_requirements(gpu_kit.get_requirements())
    names = {requirement.name for requirement in requirements}
    assert not names & {"torch", "onnx", "onnxruntime", "transformers"}


def test_autoscaler_metric_is_exported_by_server(server):
    autoscaler = yaml.safe_load((REPO_ROOT / "deploy/kubernetes/autoscaler.yaml").read_text())
    [metric] = autoscaler["spec"]["metrics"]
    assert f"# TYPE {metric['pods']['metric']['name']} gauge" in server.get("/metrics").text


def test_deployment_update_requires_no_extra_gpu():
    spec = yaml.safe_load((REPO_ROOT / "deploy/kubernetes/deployment.yaml").read_text())["spec"]
    [container] = spec["template"]["spec"]["containers"]
    gpus_per_pod = int(container["resources"]["limits"].get("nvidia.com/gpu", 0))
    # With the default maxSurge of 25%, Kubernetes starts new pods before it stops old ones.
    strategy = spec.get("strategy", {})
    max_surge = strategy.get("rollingUpdate", {}).get("maxSurge", "25%")
    pods_overlap = strategy.get("type") != "Recreate" and max_surge not in (0, "0%")
    extra_gpu_count = gpus_per_pod if pods_overlap else 0
    assert extra_gpu_count == 0


@pytest.mark.parametrize("target", ["run", "test", "lint", "bench"])
def test_make_reinstalls_when_constraints_change(tmp_path, target):
    shutil.copy(REPO_ROOT / "Makefile", tmp_path)
    stamps = [f".venv/.has-{name}" for name in ("base", "test", "lint", "bench")]
    for name in ("pyproject.toml", "deploy/constraints.txt", ".venv/bin/python", *stamps):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    dry_run_command = ["make", "--dry-run", "--directory", tmp_path, target]
    assert b"install.sh" not in subprocess.check_output(dry_run_command)
    output = subprocess.check_output([*dry_run_command, "--what-if", "deploy/constraints.txt"])
    assert b"install.sh" in output


def publish_wheel(index, name, version, *requirements):
    """Add an empty wheel to the package index in the directory `index`."""
    stem = f"{name.replace('-', '_')}-{version}"
    (index / name).mkdir(parents=True, exist_ok=True)
    fields = [f"Name: {name}", f"Version: {version}"]
    fields += [f"Requires-Dist: {requirement}" for requirement in requirements]
    with zipfile.ZipFile(index / name / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(["Metadata-Version: 2.1", *fields]))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    with (index / name / "index.html").open("a") as page:
        page.write(f'<a href="{stem}-py3-none-any.whl">wheel</a>')


@pytest.fixture
def run_installer(tmp_path):
    """A function that runs install.sh against a local index, and optionally a local torch index.

    It returns the completed process, and the installed versions by package name.
    """
    default_index = tmp_path / "default"
    publish_wheel(default_index, "server", "1", "torch", "torchvision")
    publish_wheel(default_index, "torch", "2.16", "cuda-toolkit==13", "sympy")
    publish_wheel(default_index, "torchvision", "0.31", "torch==2.16")
    publish_wheel(default_index, "cuda-toolkit", "13")
    for version in ("1", "2"):
        publish_wheel(default_index, "sympy", version)
    (tmp_path / "deploy").mkdir()
    (tmp_path / "deploy" / "constraints.txt").write_text(
        "cuda-toolkit==13\nsympy==1\ntorch==2.16\ntorchvision==0.31\n"
    )
    shutil.copy(REPO_ROOT / "pyproject.toml", tmp_path)
    script = shutil.copy(REPO_ROOT / "deploy" / "install.sh", tmp_path / "deploy")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    site_packages = next(tmp_path.glob("venv/lib/*/site-packages"))
    for path in metadata.distribution("pip").locate_file("").glob("pip*"):
        (site_packages / path.name).symlink_to(path)
    env = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull}
    env |= {"PIP_INDEX_URL": default_index.as_uri(), "PIP_DISABLE_PIP_VERSION_CHECK": "1"}

    def run_script(torch_index=None):
        command = [script, tmp_path / "venv/bin/python", "server"]
        overrides = {"TORCH_INDEX_URL": torch_index.as_uri() if torch_index else ""}
        result = subprocess.run(command, env=env | overrides, capture_output=True, text=True)
        installed_versions = {
            distribution.name: distribution.version
            for distribution in metadata.distributions(path=[str(site_packages)])
            if distribution.name != "pip"
        }
        return result, installed_versions

    return run_script


def test_default_install_uses_pinned_versions(run_installer):
    _, installed_versions = run_installer()
    pins = {"cuda-toolkit": "13", "sympy": "1", "torch": "2.16", "torchvision": "0.31"}
    assert installed_versions == {"server": "1", **pins}


@pytest.mark.parametrize(("build", "libraries"), [("cpu", {}), ("cu126", {"cuda-toolkit": "12"})])
@pytest.mark.slow
def test_torch_from_custom_index_keeps_its_cuda_library_versions(
    run_installer, tmp_path, build, libraries
):
    index = tmp_path / build
    library_pins = [f"{name}=={version}" for name, version in libraries.items()]
    publish_wheel(index, "torch", f"2.16+{build}", "sympy", *library_pins)
    publish_wheel(index, "torchvision", f"0.31+{build}", "torch==2.16")
    publish_wheel(index, "cuda-toolkit", "12")
    _, installed_versions = run_installer(index)
    torch_versions = {"torch": f"2.16+{build}", "torchvision": f"0.31+{build}", **libraries}
    assert installed_versions == {"server": "1", "sympy": "1", **torch_versions}


@pytest.mark.parametrize(("minor_versions", "expected"), [((13, 14), 14), ((16, 99), 16)])
@pytest.mark.slow
def test_custom_index_installs_newest_allowed_torch(
    run_installer, tmp_path, minor_versions, expected
):
    for minor in minor_versions:
        publish_wheel(tmp_path / "cu126", "torch", f"2.{minor}+cu126")
        publish_wheel(
            tmp_path / "cu126", "torchvision", f"0.{minor + 15}+cu126", f"torch==2.{minor}"
        )
    result, installed_versions = run_installer(tmp_path / "cu126")
    assert result.returncode == 0, result.stderr
    assert installed_versions["torch"] == f"2.{expected}+cu126"


def test_documented_containers_publish_only_on_loopback():
    pages = [REPO_ROOT / "README.md", *(REPO_ROOT / "docs").glob("*.md")]
    ports = [port for page in pages for port in re.findall(r" -p (\S+)", page.read_text())]
    assert set(ports) == {"127.0.0.1:8000:8000"}


def test_install_fails_if_custom_torch_conflicts_with_pins(run_installer, tmp_path):
    publish_wheel(tmp_path / "cu126", "torch", "2.16+cu126", "sympy==2")
    publish_wheel(tmp_path / "cu126", "torchvision", "0.31+cu126", "torch==2.16")
    result, installed_versions = run_installer(tmp_path / "cu126")
    assert result.returncode
    assert "sympy" in result.stderr
    assert installed_versions["torch"] == "2.16+cu126"


def test_install_fails_if_custom_index_lacks_torchvision(run_installer, tmp_path):
    publish_wheel(tmp_path / "cpu", "torch", "2.16+cpu")
    result, _ = run_installer(tmp_path / "cpu")
    assert result.returncode
    assert "torchvision" in result.stderr
