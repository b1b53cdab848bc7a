"""Rewrite constraints.txt with the latest releases that pyproject.toml allows."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

PROJECT_DIRECTORY = Path(__file__).parents[1]
HEADER = "# What `make` and the image install. `make update-pins` writes this file.\n"
# hatchling declares its dependency on editables only during an editable build.
INSTALLERS = ["pip", "editables"]


def resolve_requirements(requirements: list[str]) -> list[dict[str, Any]]:
    """Return the packages that pip would install for `requirements` in an empty environment."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed"]
    report = subprocess.check_output([*command, "--report", "-", *requirements])
    return list(json.loads(report)["install"])


def format_constraints(packages: list[dict[str, Any]]) -> str:
    """Return pins without URLs or local version labels, so that they work with any index."""
    versions = {
        re.sub(r"[-_.]+", "-", package["metadata"]["name"]).lower(): package["metadata"]["version"]
        for package in packages
        if not package["is_direct"]
    }
    lines = (f"{name}=={versions[name].partition('+')[0]}\n" for name in sorted(versions))
    return HEADER + "".join(lines)


def main() -> None:
    pyproject = tomllib.loads((PROJECT_DIRECTORY / "pyproject.toml").read_text())
    python_version = (PROJECT_DIRECTORY / ".python-version").read_text().strip()
    if sys.platform != "linux" or not sys.version.startswith(f"{python_version}."):
        sys.exit(
            f"Pins resolved on {sys.platform} with Python {sys.version.split()[0]} could omit the "
            "GPU libraries or target the wrong Python version. "
            f"Update them on Linux, in a .venv of Python {python_version} (.python-version)."
        )
    extras = ",".join(pyproject["project"]["optional-dependencies"])
    build_requirements = pyproject["build-system"]["requires"]
    requirements = [f"{PROJECT_DIRECTORY}[{extras}]", *build_requirements, *INSTALLERS]
    packages = resolve_requirements(requirements)
    (PROJECT_DIRECTORY / "deploy" / "constraints.txt").write_text(format_constraints(packages))


if __name__ == "__main__":
    main()
