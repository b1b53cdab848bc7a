"""The web page with the bundled model, in headless Chromium."""

import re
import time

import pytest
from playwright.sync_api import expect

from testkit import pages
from testkit.images import CAT_PATH, build_orientation_exif, create_image, encode_image
from testkit.pages import (
    PHONE_VIEWPORT,
    XSS_MARKUP,
    create_image_files,
    download_csv,
    drop_path,
    expect_hidden,
    upload_files,
    wait_until_done,
)

browser = pages.browser
page = pages.page
touch_page = pages.touch_page
PREDICT_URL_PATTERN = re.compile(r"/predict\?")


@pytest.fixture(autouse=True)
def _open_page(page, server):
    page.goto(server.url)
    expect(page.locator("#model-name")).to_have_text("mixer-cifar10")


def select_directory(page, path):
    page.set_input_files("#folder", path)


def test_image_selected_by_keyboard_shows_predictions_and_heatmap(page, server):
    expect(page.locator("#model")).to_contain_text("only 10 classes: airplane")
    expect(page.get_by_text("--model timm/resnet50.a1_in1k")).to_be_visible()
    with page.expect_file_chooser() as chooser_info:
        for key in ("Tab", "Tab", "Space"):
            page.keyboard.press(key)
    chooser_info.value.set_files(CAT_PATH)
    predictions = server.predict_image(CAT_PATH.read_bytes())["predictions"]
    expect(page.locator(".label")).to_have_text([prediction["label"] for prediction in predictions])
    expect(page.locator(".bars .score").first).to_have_text(f"{predictions[0]['probability']:.1%}")
    expect(page.locator(".prediction")).to_be_in_viewport(ratio=1)
    heatmap = page.locator(".heatmap")
    pixels = heatmap.evaluate(
        "canvas => [...canvas.getContext('2d').getImageData(0, 0, 8, 8).data]"
    )
    assert len(set(pixels[3::4])) > 8
    page.uncheck("[name=heatmap]")
    expect_hidden(heatmap)


@pytest.mark.parametrize(
    ("image_format", "save_options", "expected_width"),
    [("HEIF", {}, 96), ("TIFF", {}, 96), ("WEBP", {"exif": build_orientation_exif(6)}, 64)],
)
def test_preview_is_the_image_that_the_server_decoded(
    page, image_format, save_options, expected_width
):
    upload_files(page, {"image": encode_image(create_image(), image_format, **save_options)})
    expect(page.locator(".preview")).to_have_js_property("naturalWidth", expected_width)


def test_pasted_image_is_scrolled_into_the_viewport(page):
    upload_files(page, create_image_files(24))
    wait_until_done(page, "24 classified")
    page.locator(".tile").last.scroll_into_view_if_needed()
    page.evaluate(
        """bytes => {
            const clipboardData = new DataTransfer();
            clipboardData.items.add(new File([new Uint8Array(bytes)], "a.png"));
            dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
        }""",
        list(encode_image(create_image())),
    )
    expect(page.locator(".bars")).to_be_in_viewport(ratio=1)


def test_api_reference_opens_in_a_new_tab_and_preserves_the_results(page):
    upload_files(page, create_image_files(2))
    with page.expect_popup() as popup_info:
        page.click("text=API reference")
    expect(popup_info.value.locator('[data-path="/predict"]')).to_be_visible()
    wait_until_done(page, "2 classified")


@pytest.mark.parametrize("add_directory", [drop_path, select_directory])
def test_directory_is_searched_recursively_for_images(page, tmp_path, add_directory):
    (tmp_path / "inner").mkdir()
    for name in ("a.PNG", "inner/b.png", "._a.png", "notes.txt"):
        (tmp_path / name).write_bytes(encode_image(create_image()))
    add_directory(page, tmp_path)
    wait_until_done(page, "2 classified · 1 other file skipped")
    expect(page.locator(".name")).to_have_text(["a.PNG", "b.png"])


def test_failed_files_are_listed_with_their_errors(page, tmp_path):
    for name, size in {"empty.jpg": 0, "huge.jpg": 75 * 2**20, "notes.png": 9}.items():
        with (tmp_path / name).open("wb") as file:
            file.truncate(size)
    post_requests = []
    page.on("request", lambda request: request.method == "POST" and post_requests.append(request))
    page.set_input_files("#files", [CAT_PATH, *tmp_path.iterdir()])
    wait_until_done(page, "1 classified · 3 failed")
    expect(page.locator("#failures summary")).to_have_text("Failed: empty.jpg, huge.jpg, notes.png")
    expected_errors = [
        "is empty",
        "is 75 MiB, which exceeds this service's limit of 64 MiB",
        "supported format",
    ]
    expect(page.locator("#failures li")).to_contain_text(expected_errors)
    assert len(post_requests) == 2
    page.select_option("#filter", "Failed")
    expect(page.locator(".tile")).to_have_count(3)


@pytest.mark.parametrize("status", [200, 403])
def test_html_response_from_a_proxy_is_reported_and_can_be_retried(page, status):
    page.route(
        PREDICT_URL_PATTERN, lambda route: route.fulfill(status=status, body=XSS_MARKUP), times=1
    )
    upload_files(page, create_image_files(1))
    expected_message = f"The response (status {status}) is not from the service"
    expect(page.locator(".prediction-status")).to_contain_text(expected_message)
    page.click("#retry")
    wait_until_done(page, "1 classified")


def test_retry_waits_for_the_retry_after_header(page):
    request_times = []

    def reject_first_request(route):
        request_times.append(time.monotonic())
        if len(request_times) > 1:
            return route.continue_()
        return route.fulfill(status=429, headers={"Retry-After": "1"})

    page.route(PREDICT_URL_PATTERN, reject_first_request)
    upload_files(page, create_image_files(1))
    wait_until_done(page, "1 classified")
    assert request_times[1] - request_times[0] >= 1


def test_stalled_request_blocks_no_other_and_is_retried_after_its_timeout(page):
    page.clock.install()
    stalled_routes = []

    def stall_first_request(route):
        if stalled_routes:
            route.continue_()
        else:
            stalled_routes.append(route)

    page.route(PREDICT_URL_PATTERN, stall_first_request)
    upload_files(page, create_image_files(6))
    expect(page.locator("#counts")).to_have_text("5 of 6")
    expect(page.locator("progress")).to_be_visible()
    page.clock.fast_forward(31_000)
    wait_until_done(page, "6 classified")
    expect_hidden(page.locator("progress"))


def test_outage_fails_the_whole_queue_after_the_retry_timeout(page):
    page.clock.install()
    page.route(PREDICT_URL_PATTERN, lambda route: route.fulfill(status=502, body=XSS_MARKUP))
    upload_files(page, create_image_files(9))
    expect(page.locator("#retry-message")).to_contain_text("Retrying")
    page.clock.fast_forward(181_000)
    wait_until_done(page, "9 failed")


def test_1000_requests_are_cancelled_resumed_and_cleared(page):
    pending_routes = []
    page.route(PREDICT_URL_PATTERN, lambda route: pending_routes.append(route))
    page.evaluate(
        """() => {
            const dataTransfer = new DataTransfer();
            for (let index = 0; index < 1000; index++) {
                dataTransfer.items.add(new File(["x"], `${index}.png`));
            }
            dispatchEvent(new DragEvent("drop", {dataTransfer}));
        }"""
    )
    expect(page.locator(".tile")).to_have_count(1000)
    page.click("#cancel")
    expect(page.locator("#counts")).to_have_text("1,000 cancelled")
    assert len(pending_routes) <= 4
    page.keyboard.press("Enter")
    expect(page.locator("#counts")).to_have_text("0 of 1,000")
    page.once("dialog", lambda dialog: dialog.dismiss())
    page.click("#clear")
    expect(page.locator(".tile")).to_have_count(1000)
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#clear")
    expect(page.locator(".tile")).to_have_count(0)
    expect_hidden(page.locator("#status"))


def test_results_are_sorted_navigated_in_the_viewer_and_filtered(page, server):
    files = create_image_files(5) | {"cat.png": CAT_PATH.read_bytes()}
    top_predictions = {
        name: server.predict_image(data)["predictions"][0] for name, data in files.items()
    }
    sorted_names = sorted(top_predictions, key=lambda name: top_predictions[name]["probability"])
    upload_files(page, files)
    wait_until_done(page, "6 classified")
    page.select_option("#sort", label="Least confident first")
    expect(page.locator(".name")).to_have_text(sorted_names)
    page.focus("#clear")
    for key in ("Tab", "Home", "ArrowRight", "Enter", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("dialog h2")).to_have_text(sorted_names[2])
    expect(page.locator("dialog .shapes")).to_contain_text("tokens")
    page.keyboard.press("Escape")
    expect(page.locator(".tile").nth(2)).to_be_focused()
    page.select_option("#filter", "label:cat")
    cat_names = [name for name in sorted_names if top_predictions[name]["label"] == "cat"]
    expect(page.locator(".name")).to_have_text(cat_names)


def test_non_square_heatmap_is_aligned_when_its_box_exceeds_the_image(page, server):
    response = server.predict_image(encode_image(create_image()), include="preview,heatmap")
    response["heatmap"] |= {"contrast": [[1, 2, 3], [-1, 0, 1]], "box": [0, -16, 96, 80]}
    page.route(PREDICT_URL_PATTERN, lambda route: route.fulfill(json=response))
    upload_files(page, create_image_files(1))
    expect(page.locator(".heatmap")).to_have_js_property("width", 3)
    expect(page.locator(".heatmap")).to_have_js_property("height", 2)
    stack_box = page.locator(".image-stack").bounding_box()
    preview_box = page.locator(".preview").bounding_box()
    crop_box = page.locator(".crop-box").bounding_box()
    assert crop_box == pytest.approx(stack_box, abs=1)
    assert preview_box["y"] - crop_box["y"] == pytest.approx(crop_box["height"] / 6, abs=1)


def test_back_closes_the_viewer_and_unload_requires_confirmation(page):
    upload_files(page, create_image_files(3))
    wait_until_done(page, "3 classified")
    page.locator(".tile").first.dblclick()
    expect(page.locator("dialog h2")).to_have_text("0.png")
    page.go_back()
    expect_hidden(page.locator("dialog"))
    with page.expect_event("dialog") as dialog_info:
        page.evaluate("setTimeout(() => location.reload())")
    dialog_info.value.dismiss()
    assert dialog_info.value.type == "beforeunload"
    expect(page.locator(".tile")).to_have_count(3)


def test_csv_includes_pending_images_and_cancel_stays_in_the_viewport(page):
    pending_routes = []
    page.route(PREDICT_URL_PATTERN, lambda route: pending_routes.append(route))
    page.route(PREDICT_URL_PATTERN, lambda route: route.continue_(), times=1)
    upload_files(page, create_image_files(30))
    expect(page.locator("#counts")).to_have_text("1 of 30")
    csv_text = download_csv(page)
    assert csv_text.startswith("\ufeffpath,")
    assert csv_text.count("Not classified yet.") == 29
    page.locator(".tile").last.scroll_into_view_if_needed()
    expect(page.locator("#cancel")).to_be_in_viewport(ratio=1)
    page.dblclick("#cancel")
    expect(page.locator("#state")).to_have_text("Stopped")
    page.dblclick("#retry")
    expect(page.locator("#state")).to_have_text("Classifying…")
    expect_hidden(page.locator("dialog"))


def test_long_label_fits_its_tile_and_a_click_enlarges_the_image(page, server):
    response = server.predict_image(encode_image(create_image()), include="preview")
    response["predictions"][0]["label"] = "corrugated cardboard"
    page.route(PREDICT_URL_PATTERN, lambda route: route.fulfill(json=response))
    upload_files(page, create_image_files(2))
    wait_until_done(page, "2 classified")
    top_label = page.locator(".top").first
    assert top_label.evaluate("element => element.scrollWidth <= element.clientWidth")
    assert top_label.evaluate("element => element.scrollHeight <= element.clientHeight + 1")
    expect(page.locator(".model-tag")).to_have_text(["", ""])
    page.locator(".tile").first.click()
    image = page.locator("dialog .image-stack")
    image.click()
    assert image.bounding_box()["width"] > 2 * PHONE_VIEWPORT["width"]


def test_enlarged_image_is_centered_on_the_tap(touch_page, server):
    touch_page.goto(server.url)
    upload_files(touch_page, create_image_files(1))
    image = touch_page.locator(".image-stack")
    expect(image).to_be_visible()
    initial_box = image.bounding_box()
    image.tap(position={"x": 0.7 * initial_box["width"], "y": 0.5 * initial_box["height"]})
    enlarged_box = image.bounding_box()
    frame_box = touch_page.locator(".frame").bounding_box()
    assert enlarged_box["width"] > 2 * frame_box["width"]
    center_x = frame_box["x"] + frame_box["width"] / 2
    assert (center_x - enlarged_box["x"]) / enlarged_box["width"] == pytest.approx(0.7, abs=0.02)


@pytest.mark.parametrize("field", ["values", "contrast"])
def test_heatmap_of_negative_logits_highlights_its_maximum(page, server, field):
    response = server.predict_image(encode_image(create_image()), include="preview,heatmap")
    response["heatmap"] |= {"contrast": None, field: [[-9, -9], [-9, -5]]}
    page.route(PREDICT_URL_PATTERN, lambda route: route.fulfill(json=response))
    upload_files(page, create_image_files(1))
    expect(page.locator(".heatmap")).to_be_visible()
    pixels = page.locator(".heatmap").evaluate(
        "canvas => [...canvas.getContext('2d').getImageData(0, 0, 2, 2).data]"
    )
    assert pixels[0::4] == [0, 0, 0, 255]
    assert pixels[3::4] == [50, 50, 50, 150]


@pytest.mark.parametrize(
    "path", ["/v2/models/{name}/infer", "/v2/models/{name}/versions/{version}/infer"]
)
def test_api_reference_example_request_succeeds(page, server, path):
    page.goto(f"{server.url}/docs")
    page.click(f'[data-path="{path}"]')
    page.click("text=Try it out")
    with page.expect_response("**/infer*") as response_info:
        page.click("button.execute")
    assert response_info.value.status == 200
    page.goto(server.url)
