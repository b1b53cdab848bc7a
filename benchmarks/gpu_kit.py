"""`make gpu-gather` downloads the dependencies of `make gpu-check`, which then runs offline.

This module installs those dependencies, so it uses only the standard library.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

from benchmarks.gpu_budget import run_step

REPO_ROOT = Path(__file__).parents[1]
KIT_DIRECTORY = REPO_ROOT / "build" / "gpu-kit"
WHEEL_DIRECTORY = KIT_DIRECTORY / "wheels"
VENV_DIRECTORY = REPO_ROOT / "build" / "gpu-venv"
TOOL_PACKAGES = ["hatchling", "editables", "pytest", "pytest-xdist", "httpx", "psutil", "requests"]
# For the Triton client in the HTTP tests. Its extras and its native wheel are too large.
TRITON_DEPENDENCIES = ["geventhttpclient", "python-rapidjson"]
PEER_PACKAGES = ["litserve", "mosec"]
PLATFORMS = ["manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(17, 29))]
# The check tests the GPU host's installed torch. numpy is installed with its torchvision.
HOST_PACKAGES = ("torch", "numpy")
UNUSED_PACKAGES = ("onnx", "openvino", "transformers", "peft", "hf_xet")
IMAGES_PER_CLASS = 200
# Keeps the kit and the checkout under 60 MB in total.
MAX_KIT_BYTES = 54_000_000
STEPS = ["tests", "http", "precision", "speed", "training", "serving"]


def get_requirements():
    """Return the requirements to download with their dependencies. timm's would include torch."""
    project = tomllib.loads((REPO_ROOT / "pyproject.toml").read_text())["project"]
    excluded_prefixes = (*HOST_PACKAGES, *UNUSED_PACKAGES, "timm")
    dependencies = project["dependencies"]
    return [name for name in dependencies if not name.startswith(excluded_prefixes)] + TOOL_PACKAGES


def gather_kit(options):
    wrk_path = shutil.which("wrk")
    if not wrk_path:
        sys.exit("wrk is not on PATH. Install it, then rerun `make gpu-gather`.")
    class_directories = sorted({path.parent for path in options.cifar10_test.glob("*/*.png")})
    if not class_directories:
        sys.exit(
            f"{options.cifar10_test} has no subdirectory of PNG files. "
            "Pass CIFAR-10's test directory."
        )
    shutil.rmtree(KIT_DIRECTORY, ignore_errors=True)
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", WHEEL_DIRECTORY]
    command += ["--constraint", REPO_ROOT / "deploy" / "constraints.txt"]
    command += ["--only-binary", ":all:", "--python-version", options.python]
    platform_flags = [f"--platform={name}_{os.uname().machine}" for name in PLATFORMS]
    requirements = [*get_requirements(), *PEER_PACKAGES, *TRITON_DEPENDENCIES]
    subprocess.run([*command, *platform_flags, *requirements], check=True)
    subprocess.run([*command, *platform_flags, "--no-deps", "timm"], check=True)
    subprocess.run([*command, "--platform=any", "--no-deps", "tritonclient"], check=True)
    for wheel in WHEEL_DIRECTORY.iterdir():
        if wheel.name.startswith((*HOST_PACKAGES, *UNUSED_PACKAGES)):
            wheel.unlink()
    ldd_output = subprocess.check_output(["ldd", wrk_path], text=True)
    for path in (wrk_path, *re.findall(r"=> (\S*luajit\S*)", ldd_output)):
        shutil.copy(path, KIT_DIRECTORY)
    # One archive copies faster than thousands of files.
    with tarfile.open(KIT_DIRECTORY / "cifar10-test.tar.gz", "w:gz") as archive:
        for directory in class_directories:
            for path in sorted(directory.glob("*.png"))[:IMAGES_PER_CLASS]:
                archive.add(path, f"{directory.name}/{path.name}")
    kit_bytes = sum(path.stat().st_size for path in KIT_DIRECTORY.rglob("*") if path.is_file())
    print(f"{KIT_DIRECTORY.relative_to(REPO_ROOT)} contains {kit_bytes / 1e6:.1f} MB.")
    if kit_bytes > MAX_KIT_BYTES:
        sys.exit(
            f"The kit exceeds its limit of {MAX_KIT_BYTES / 1e6:.0f} MB. "
            "Add an unused wheel to UNUSED_PACKAGES."
        )


def install_kit(_options):
    venv_command = [sys.executable, "-m", "venv", "--clear", "--without-pip", VENV_DIRECTORY]
    subprocess.run(venv_command, check=True)
    # Unlike --system-site-packages, a .pth file also finds a torch that is installed in a venv.
    site_packages = next(VENV_DIRECTORY.glob("lib/*/site-packages"))
    (site_packages / "machine.pth").write_text("\n".join(sys.path[1:]))
    command = [VENV_DIRECTORY / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-index"]
    command += ["--no-deps", "--ignore-installed", "--no-compile"]
    subprocess.run([*command, *WHEEL_DIRECTORY.iterdir()], check=True)
    subprocess.run([*command, "--no-build-isolation", "-e", REPO_ROOT], check=True)


def run_check(options):
    if not WHEEL_DIRECTORY.is_dir():
        sys.exit(
            f"{WHEEL_DIRECTORY} does not exist. "
            "Run `make gpu-gather` first, on a host with network access."
        )
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    # The host's pytest plugins may be incompatible with the kit's pytest.
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in ("PATH", "LD_LIBRARY_PATH"):
        search_paths = filter(None, [environment.get(name), str(KIT_DIRECTORY)])
        environment[name] = os.pathsep.join(search_paths)
    install_command = [sys.executable, "-m", "benchmarks.gpu_kit", "install"]
    if not run_step("install", install_command, env=environment, cwd=REPO_ROOT):
        sys.exit(
            "Installing the kit failed. "
            "Rerun `make gpu-gather` with --python set to this host's Python version."
        )
    command = [VENV_DIRECTORY / "bin" / "python", "-m", "benchmarks.gpu_check"]
    command += ["--dry-run"] if options.dry_run else []
    failed_steps = [
        step
        for step in options.steps
        if not run_step(step, [*command, step], env=environment, cwd=REPO_ROOT)
    ]
    sys.exit(f"Failed steps: {', '.join(failed_steps)}. See above." if failed_steps else 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)
    gather_parser = subparsers.add_parser("gather")
    gather_parser.set_defaults(run_command=gather_kit)
    gather_parser.add_argument(
        "cifar10_test", type=Path, help="CIFAR-10's test images, with a subdirectory per class"
    )
    gather_parser.add_argument("--python", default="3.12", help="the GPU host's Python version")
    subparsers.add_parser("install").set_defaults(run_command=install_kit)
    check_parser = subparsers.add_parser("check")
    check_parser.set_defaults(run_command=run_check)
    check_parser.add_argument("--dry-run", action="store_true", help="run short steps on the CPU")
    check_parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    options = parser.parse_args()
    options.run_command(options)


if __name__ == "__main__":
    main()
