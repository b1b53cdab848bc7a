"""The web page with multiple models, an API key, and a server restart."""

import csv
import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from testkit import pages
from testkit.images import CAT_PATH, build_solid_png, create_image, encode_image
from testkit.pages import (
    XSS_MARKUP,
    create_image_files,
    download_csv,
    drop_path,
    expect_hidden,
    parse_csv,
    upload_files,
    wait_until_done,
)
from testkit.servers import (
    MIXSERVE_COMMAND,
    REPO_ROOT,
    find_free_port,
    start_server,
    start_server_process,
)

pytestmark = pytest.mark.slow

browser = pages.browser
page = pages.page
COLOR_MODEL_PATH = REPO_ROOT / "tests" / "fixtures" / "format-2"
API_KEY = "clé"
AUTH_HEADERS = {"Authorization": f"Bearer {API_KEY}".encode()}
FORMULA_LABELS = '=1+1\n-green\n@red, "é"\n'
OOD_LABEL = "Out of distribution"


@pytest.fixture(scope="module")
def multi_model_server(tmp_path_factory, small_mixer):
    directory = tmp_path_factory.mktemp("multi-model")
    labels = [f"{XSS_MARKUP} {index}" for index in range(1000)]
    (directory / "labels.txt").write_text("\n".join(labels))
    (directory / "formulas.txt").write_text(FORMULA_LABELS)
    model_configs = {
        "wide": {"model": small_mixer, "labels": "labels.txt"},
        "colors": {"model": COLOR_MODEL_PATH, "labels": "formulas.txt"},
        "sigmoid": {"model": "mixer-cifar10", "activation": "sigmoid"},
        "raw": {"model": "mixer-cifar10", "activation": "none"},
    }
    lines = [
        f"models.{name}.{key} = {json.dumps(str(value))}"
        for name, config in model_configs.items()
        for key, value in config.items()
    ]
    (directory / "models.toml").write_text("\n".join(lines))
    with start_server("--config", directory / "models.toml", "--api-key", API_KEY) as server:
        yield server


def submit_api_key(page, api_key=API_KEY):
    page.fill("#key", api_key)
    page.keyboard.press("Enter")


def open_page_with_model(page, server, model_name):
    page.goto(server.url)
    submit_api_key(page)
    page.select_option("#picker", model_name)


def test_api_key_prompt_markup_escaping_and_center_crop(page, multi_model_server):
    page.goto(multi_model_server.url)
    upload_files(page, {XSS_MARKUP: encode_image(create_image(512, 256))})
    submit_api_key(page, "wrong")
    expect(page.locator("#key-prompt")).to_contain_text("That is not this service's API key")
    submit_api_key(page)
    expect(page.locator(".label")).to_contain_text([XSS_MARKUP] * 5)
    expect(page.locator(".prediction h2")).to_have_text(XSS_MARKUP)
    assert page.locator("b, img[src=x]").count() == 0
    preview_box = page.locator(".preview").bounding_box()
    crop_box = page.locator(".crop-box").bounding_box()
    left_fraction = (crop_box["x"] - preview_box["x"]) / preview_box["width"]
    assert left_fraction == pytest.approx(144 / 512, abs=0.01)
    assert crop_box["height"] / preview_box["height"] == pytest.approx(0.875, abs=0.01)
    expect(page.locator("figcaption")).to_contain_text("margin is cropped from the model's input")


def test_class_search_filters_1000_classes(page, multi_model_server):
    open_page_with_model(page, multi_model_server, "wide")
    expect_hidden(page.locator("#hint"))
    page.fill("#search", "B> 987")
    expect(page.locator("#labels li")).to_have_text([f"{XSS_MARKUP} 987"])


def test_sigmoid_and_raw_scores_are_described_and_are_not_percentages(page, multi_model_server):
    open_page_with_model(page, multi_model_server, "sigmoid")
    upload_files(page, create_image_files(1))
    descriptions = page.locator(".score-description")
    expect(descriptions).to_contain_text("scored independently")
    expect(page.locator(".bars")).not_to_contain_text("%")
    page.select_option("#picker", "raw")
    page.click("text=Classify 1 image with raw")
    expect(descriptions).to_contain_text(["scored independently", "raw values"])
    expect_hidden(page.locator(".track").last)
    expect(page.locator("#grid")).not_to_contain_text("%")
    expect_hidden(page.locator("#reclassify"))


def test_second_model_classifies_the_visible_images_once_and_reuses_their_tiles(
    page, multi_model_server
):
    open_page_with_model(page, multi_model_server, "colors")
    solid_images = {"white.png": build_solid_png("white"), "black.png": build_solid_png("black")}
    upload_files(page, create_image_files(3) | solid_images)
    expect(page.locator("#state")).to_have_text("Done")
    page.select_option("#filter", OOD_LABEL)
    visible_names = page.locator(".name").all_inner_texts()
    assert 1 < len(visible_names) < 5
    post_requests = []
    page.on("request", lambda request: request.method == "POST" and post_requests.append(request))
    page.select_option("#picker", "sigmoid")
    page.dblclick(f"text=Classify {len(visible_names)} images with sigmoid")
    wait_until_done(page, f"5 classified · {len(visible_names)} out of distribution")
    assert len(post_requests) == len(visible_names)
    page.select_option("#filter", label="All images (5)")
    expect(page.locator(".tile")).to_have_count(5)
    page.select_option("#filter", "Predicted by sigmoid")
    expect(page.locator(".name")).to_have_text(visible_names)
    expect(page.locator(".model-tag")).to_have_text(["sigmoid (+1)"] * len(visible_names))
    rows = csv.DictReader(download_csv(page)[1:].splitlines())
    paths = [row["path"] for row in rows if (row["model"], row["rank"]) == ("sigmoid", "1")]
    assert paths == visible_names
    page.locator(".tile").first.click()
    expect(page.locator("dialog .source")).to_contain_text(["colors", "sigmoid"])


def test_csv_matches_the_predict_command_and_ood_images_have_a_badge(
    page, multi_model_server, command, tmp_path, monkeypatch
):
    directory = tmp_path / "=images"
    directory.mkdir()
    shutil.copy(CAT_PATH, directory / 'a, "b" é\\x41.png')
    (directory / "bad.png").write_text("text")
    (directory / "white.png").write_bytes(build_solid_png("white"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "formulas.txt").write_text(FORMULA_LABELS)
    flags = ["--model", COLOR_MODEL_PATH, "--labels", "formulas.txt", "--out", "out.csv"]
    command("predict", directory.name, *flags)
    header, *rows = parse_csv((tmp_path / "out.csv").read_text())
    expected_rows = [[*header, "model"], *([*row, "colors"] for row in rows)]

    open_page_with_model(page, multi_model_server, "colors")
    # Chromium can lose a drop event if the page is rendered again during the drag.
    expect(page.locator("main")).to_contain_text("It predicts only 3 classes")
    drop_path(page, directory)
    wait_until_done(page, "2 classified · 1 out of distribution · 1 failed")
    actual_rows = parse_csv(download_csv(page)[1:])
    assert actual_rows == [pytest.approx(row, abs=1e-4) for row in expected_rows]
    expect(page.locator("#filter option[value^='label:']")).to_have_text([re.compile(r"\(1\)$")])
    page.select_option("#filter", OOD_LABEL)
    expect(page.locator(".badge")).to_have_text([OOD_LABEL])
    expect(page.locator(".name")).to_have_text(["white.png"])


def test_restart_with_another_model_cancels_requests_until_the_user_switches(page):
    port = find_free_port()
    serve_command = [*MIXSERVE_COMMAND, "serve", "--port", port]
    with start_server_process(serve_command, port) as server:
        page.goto(server.url)
        upload_files(page, create_image_files(1))
        wait_until_done(page, "1 classified")
    upload_files(page, create_image_files(6))
    expect(page.locator("#retry-message")).to_contain_text("cannot be reached")
    with start_server_process([*serve_command, "--model", COLOR_MODEL_PATH], port):
        expect(page.locator("#counts")).to_have_text("1 classified · 6 cancelled")
        expect(page.locator("#state")).to_have_text("Stopped")
        expect(page.locator("#notice")).to_contain_text("mixer-cifar10 is no longer served")
        expect(page.locator("#notice")).to_be_in_viewport(ratio=1)
        page.click("text=Continue with format-2")
        expect(page.locator(".model-tag")).to_have_text(["mixer-cifar10"] + ["format-2"] * 6)


def test_header_updates_when_polling_detects_a_model_change(page, multi_model_server):
    open_page_with_model(page, multi_model_server, "wide")
    model_list = {"models": [{"name": "sigmoid", "version": "0"}]}
    page.route("**/models", lambda route: route.fulfill(json=model_list))
    expect(page.locator("#model-name")).to_have_text("sigmoid")
    expect_hidden(page.locator("#class-search"))


def test_api_key_prompt_clears_the_retry_message(page, multi_model_server):
    page.route("**/models", lambda route: route.abort(), times=1)
    page.goto(multi_model_server.url)
    expect(page.locator("#key-prompt")).to_contain_text("needs its API key")
    expect(page.locator("#retry-message")).to_have_text("")


@pytest.mark.parametrize(
    "stale_fields", [{"version": "old"}, {"version": "old", "includes": ["heatmap"]}]
)
def test_stale_model_metadata_is_reloaded(page, multi_model_server, stale_fields):
    def respond_with_stale_metadata(route):
        metadata = multi_model_server.get("/model-info?model=colors", headers=AUTH_HEADERS).json()
        route.fulfill(json=metadata | stale_fields)

    page.route("**/model-info?model=colors", respond_with_stale_metadata, times=1)
    open_page_with_model(page, multi_model_server, "colors")
    upload_files(page, create_image_files(1))
    expect(page.locator(".source")).to_contain_text("colors")
    expect(page.locator("#notice")).to_contain_text("colors is now version")


def test_tiles_distinguish_versions_of_one_model(page, multi_model_server):
    def create_old_version_handler(version_field):
        def handle_route(route):
            request = route.request
            response = multi_model_server.client.request(
                request.method, request.url, content=request.post_data_buffer, headers=AUTH_HEADERS
            )
            route.fulfill(json=response.json() | {version_field: "old"})

        return handle_route

    page.route("**/model-info?model=sigmoid", create_old_version_handler("version"), times=1)
    page.route(re.compile(r"/predict\?"), create_old_version_handler("model_version"), times=1)
    open_page_with_model(page, multi_model_server, "sigmoid")
    upload_files(page, create_image_files(2))
    wait_until_done(page, "2 classified")
    model_tags = set(page.locator(".model-tag").all_inner_texts())
    assert "old sigmoid" in model_tags
    assert len(model_tags) == 2
