"""Run the manual's examples, and check its links and its generated reference."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from app.settings import Settings
from app.training import backbones
from testkit.hub import start_mock_hub
from testkit.images import CAT_PATH, write_color_dataset
from testkit.servers import REPO_ROOT, start_server

PAGES = [
    REPO_ROOT / "README.md",
    REPO_ROOT / "weights" / "README.md",
    *sorted(REPO_ROOT.glob("docs/*.md")),
]
# test_walkthrough.py runs that page.
MANUAL = "\n".join(page.read_text() for page in PAGES if page.stem != "walkthrough")
# These require a container engine, a cluster, or minutes on an idle machine.
SKIPPED_PREFIXES = ("docker build", "docker compose", "kubectl", "pip", "ray", "serve", "cifar10/")


def find_code_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)


def find_shell_examples(*prefixes):
    lines = "".join(find_code_blocks("sh")).replace("\\\n", "").splitlines()
    matches = [
        line for line in lines if line.startswith(prefixes) and SKIPPED_PREFIXES[-1] not in line
    ]
    return [shlex.split(line, comments=True) for line in dict.fromkeys(matches)]


def test_every_shell_example_is_run_or_explicitly_skipped():
    assert len(find_shell_examples("")) == len(
        find_shell_examples("curl", "make", "mixserve", "docker run", *SKIPPED_PREFIXES)
    )


def test_curl_and_python_examples_succeed(server):
    address = server.url.removeprefix("http://")
    for argv in find_shell_examples("curl"):
        command = [argument.replace("localhost:8000", address) for argument in argv]
        response = subprocess.check_output([*command, "--fail", "--silent"], cwd=REPO_ROOT)
        assert b"error" not in response
    for code in find_code_blocks("python"):
        command = [sys.executable, "-c", code.replace("localhost:8000", address)]
        assert b"cat" in subprocess.check_output(command, cwd=REPO_ROOT)


@pytest.mark.skipif(not shutil.which("node"), reason="node is not on PATH")
def test_javascript_example_succeeds(server):
    [code] = find_code_blocks("js")
    script = code.replace("http://localhost:8000", server.url).encode()
    assert b"cat" in subprocess.check_output(
        ["node", "--input-type=module"], input=script, cwd=REPO_ROOT
    )


def test_readme_shows_the_real_response(server):
    expected = json.loads(
        find_code_blocks("json")[0], parse_float=lambda x: pytest.approx(float(x), abs=1e-4)
    )
    assert server.predict_image(CAT_PATH.read_bytes(), top_k=2, include="patch_shapes") == expected


def test_documented_make_targets_exist():
    for target in set(re.findall(r"(?:^|`)make ([a-z-]+)", MANUAL, re.MULTILINE)):
        result = subprocess.run(["make", "-n", target], cwd=REPO_ROOT, capture_output=True)
        assert result.returncode == 0, target


@pytest.mark.slow
def test_cli_examples_succeed(command, small_siglip, tmp_path, monkeypatch):
    default_backbone = backbones.DEFAULT_BACKBONE
    monkeypatch.setattr(backbones, "DEFAULT_BACKBONE", str(small_siglip))
    monkeypatch.delenv("MIXSERVE_BACKEND", raising=False)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(REPO_ROOT / "docs", "docs")
    image_directory = write_color_dataset(tmp_path / "photos", images_per_class=3)
    for old_name, new_name in (("red", "cat"), ("green", "frog"), ("blue", "ship")):
        (image_directory / old_name).rename(image_directory / new_name)
    # A server would not return, but it loads its model as `summary` does.
    substitutions = {"serve": "summary", default_backbone: small_siglip}
    for argv in find_shell_examples("mixserve"):
        if argv[1] == "label":
            assert shlex.join(argv) == "mixserve label photos --classes cat,frog,ship"
            continue
        status, stdout, stderr = command(
            *(substitutions.get(argument, argument) for argument in argv[1:])
        )
        assert status == 0, (argv, stderr)
        assert stdout, (argv, stderr)
    [code] = find_code_blocks("py")
    assert subprocess.check_output([sys.executable, "-c", code]).strip() in (
        b"cat",
        b"frog",
        b"ship",
    )


@pytest.mark.slow
def test_docker_run_arguments_start_the_server(small_mixer, tmp_path):
    imagenet = "timm/mixer_b16_224.miil_in21k_ft_in1k"
    commands = {
        tuple(argv[argv.index("mixserve") + 2 :]) for argv in find_shell_examples("docker run")
    }
    served_models = set()
    with start_mock_hub({imagenet: small_mixer}, tmp_path) as hub:
        for flags in commands:
            with start_server(*flags, env=hub) as server:
                served_models.add(server.predict_image(CAT_PATH.read_bytes())["model"])
    assert served_models == {"mixer-cifar10", imagenet}


def test_reference_matches_the_flag_definitions():
    generator = REPO_ROOT / "docs" / "generate_reference.py"
    expected = subprocess.check_output([sys.executable, generator], text=True)
    actual = generator.with_name("reference.md").read_text()
    assert actual == expected, "Run `make reference`."
    for name in Settings.model_fields:
        assert f"`MIXSERVE_{name.upper()}`" in actual


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO_ROOT)))
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or anchor in list_anchors(path)
