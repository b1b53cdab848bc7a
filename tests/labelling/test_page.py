"""The labelling page in headless Chromium, at phone width."""

import csv
import re
import time

import pytest
from playwright.sync_api import expect

from testkit import pages
from testkit.labelling import get_true_labels, start_labelling_server
from testkit.pages import PHONE_VIEWPORT, XSS_MARKUP, expect_hidden

browser = pages.browser
page = pages.page
touch_page = pages.touch_page
# Equals the constant of the same name in shortcuts.js.
ENTER_DEBOUNCE_MS = 500
SAVING_MESSAGE = "Saving…"


@pytest.fixture(scope="module")
def server(create_image_directory, small_siglip):
    directory = create_image_directory(40)
    (directory / "red" / "0.png").rename(directory / "red" / "<b>x.png")
    with start_labelling_server(
        directory, "--from", small_siglip, "--classes", "red,green,blue"
    ) as server:
        server.wait_for_embeddings()
        server.table_path = directory / "labels.csv"
        yield server


@pytest.fixture(autouse=True)
def _reset_and_open_page(page, server):
    while server.get("status")["can_undo"]:
        server.post("undo", {})
    page.goto(server.page_url)
    expect(page.locator(".tile")).to_have_count(16)


@pytest.fixture
def wait_for_saved_labels(page, server):
    """A function that waits until the page reports `labelled_count`, then reads the table."""

    def wait_for_saved_labels(labelled_count):
        expect(page.locator("#labelled")).to_contain_text(
            f"{labelled_count} of 120 images labelled"
        )
        expect(page.locator("#saved")).not_to_have_text(SAVING_MESSAGE)
        rows = csv.DictReader(server.table_path.read_text("utf-8-sig").splitlines())
        return {row["file"]: row["label"] for row in rows}

    return wait_for_saved_labels


def get_tile_paths(scope):
    return [wrapper.get_attribute("title") for wrapper in scope.locator(".tile-wrapper").all()]


def get_largest_group(page):
    return max(page.locator(".group").all(), key=lambda group: len(get_tile_paths(group)))


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def get_tile(page, path):
    return page.get_by_title(path, exact=True).locator(".tile")


def test_one_image_is_corrected_and_the_rest_of_its_group_confirmed(page, wait_for_saved_labels):
    group = get_largest_group(page)
    corrected_path, *other_paths = get_tile_paths(group)
    predicted_label = group.locator("h2").inner_text()
    corrected_label = "red" if predicted_label == "blue" else "blue"
    group.locator(".tile").first.click()
    page.get_by_role("button", name=corrected_label, exact=True).click()
    paths = get_tile_paths(page)
    group.locator(".confirm").dblclick()
    expected = {corrected_path: corrected_label} | dict.fromkeys(other_paths, predicted_label)
    assert wait_for_saved_labels(1 + len(other_paths)) == expected
    page.click("#undo")
    assert wait_for_saved_labels(1) == {corrected_path: corrected_label}
    assert get_tile_paths(page) == paths


@pytest.mark.parametrize("is_keyboard", [False, True])
def test_group_confirmation_excludes_selected_images(page, wait_for_saved_labels, is_keyboard):
    group = get_largest_group(page)
    selected_path, *other_paths = get_tile_paths(group)
    predicted_label = group.locator("h2").inner_text()
    get_tile(page, selected_path).click()
    expect(group.locator(".confirm")).to_have_text(f"Confirm {len(other_paths)}")
    if is_keyboard:
        page.keyboard.press("Enter")
    else:
        group.locator(".confirm").click()
    assert wait_for_saved_labels(len(other_paths)) == dict.fromkeys(other_paths, predicted_label)
    expect(get_tile(page, selected_path)).to_have_attribute("aria-pressed", "true")


def test_keyboard_shortcuts_label_skip_and_undo(page, wait_for_saved_labels):
    paths = get_tile_paths(page)
    press_keys(page, "ArrowDown", "2", "n", "s", "m", "1", "3", "Enter")
    press_keys(page, "Space", "ArrowRight", "Space", "1", "3", "u")
    expected_labels = ["green", "[]", "", "red; blue", "red", "red"]
    expect(page.locator("#undo-message")).to_contain_text(paths[6])
    assert wait_for_saved_labels(5) == dict(zip(paths, expected_labels, strict=False))


@pytest.mark.parametrize("keys", [("m", "m"), ("/",), ("m", "Enter", "m")])
def test_cancelled_shortcut_leaves_no_image_selected(page, wait_for_saved_labels, keys):
    paths = get_tile_paths(page)
    press_keys(page, "ArrowDown", *keys, "ArrowRight", "2")
    assert wait_for_saved_labels(1) == {paths[1]: "green"}


@pytest.mark.parametrize("key", ["Enter", "1"])
def test_double_key_press_is_debounced(page, wait_for_saved_labels, key):
    paths = get_tile_paths(page.locator(".group").first)[: None if key == "Enter" else 1]
    page.keyboard.press("ArrowDown")
    # The timestamps are explicit, so that the interval does not depend on the CPU load.
    session = page.context.new_cdp_session(page)
    for timestamp in (time.time(), time.time() + 0.15):
        event = {"type": "keyDown", "key": key, "timestamp": timestamp}
        session.send("Input.dispatchKeyEvent", event)
    assert [*wait_for_saved_labels(len(paths))] == paths


def test_key_repeat_confirms_one_group_and_the_next_round_loads(page, wait_for_saved_labels):
    first_group_paths = get_tile_paths(page.locator(".group").first)
    page.keyboard.press("ArrowDown")
    for _ in range(5):
        page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    assert [*wait_for_saved_labels(len(first_group_paths))] == first_group_paths
    remaining_group_count = page.locator(".group").count() if len(first_group_paths) < 16 else 0
    for _ in range(remaining_group_count):
        page.wait_for_timeout(ENTER_DEBOUNCE_MS)
        page.keyboard.press("Enter")
    expect(page.locator(".tile")).to_have_count(16)
    assert not wait_for_saved_labels(16).keys() & get_tile_paths(page)
    expect(page.locator(".tile:focus")).to_have_count(1)


@pytest.mark.parametrize("is_viewer_open", [False, True])
def test_key_pressed_during_undo_labels_the_restored_image(
    page, wait_for_saved_labels, is_viewer_open
):
    path = get_tile_paths(page)[2]
    pending_routes = []
    get_tile(page, path).focus()
    page.route("**/undo", lambda route: pending_routes.append(route))
    with page.expect_request("**/undo"):
        press_keys(page, *["o"] * is_viewer_open, "1", "u", "2")
    page.wait_for_timeout(50)
    with page.expect_response(lambda response: "green" in (response.request.post_data or "")):
        pending_routes[0].continue_()
    assert wait_for_saved_labels(1) == {path: "green"}


def test_shortcut_does_not_label_an_image_outside_the_viewport(page, wait_for_saved_labels):
    path = get_tile_paths(page)[-1]
    get_tile(page, path).focus()
    page.evaluate("scrollTo(0, 0)")
    page.keyboard.press("1")
    expect(get_tile(page, path)).to_be_in_viewport()
    page.keyboard.press("2")
    assert wait_for_saved_labels(1) == {path: "green"}


def test_viewer_shows_heatmap_and_neighbors_and_labels_its_image(
    page, server, wait_for_saved_labels
):
    server.label_images(server.wait_for_next_round(), get_true_labels)
    wait_for_saved_labels(16)
    expect(page.locator("#estimate")).to_contain_text("3 random validation images")
    page.reload()
    page.locator(".open").first.click()
    expect(page.locator(".nearest img")).to_have_count(4)
    expect_hidden(page.locator("dialog .heatmap"))
    page.check("[name=heatmap]")
    expect(page.locator("dialog .heatmap")).to_be_visible()
    path = page.locator("dialog h2").inner_text()
    for figure in page.locator(".nearest figure").all():
        expect(figure).to_have_text(figure.get_attribute("title").partition("/")[0])
    page.dblclick("#none")
    assert wait_for_saved_labels(17)[path] == "[]"
    expect(page.locator("dialog h2")).not_to_have_text(path)
    page.go_back()
    expect(page.locator("body > #label-bar")).to_be_visible()


def test_classes_are_added_renamed_and_merged(page, wait_for_saved_labels):
    path = get_tile_paths(page)[0]
    page.locator(".tile").first.click()
    page.keyboard.press("1")
    page.click("#class-editor summary")
    page.fill("#new-class input", XSS_MARKUP[:27])
    page.keyboard.press("Enter")
    expect(page.locator("#class-buttons button").last).to_contain_text(XSS_MARKUP[:27])
    page.get_by_label("Name of red").fill("blue")
    page.keyboard.press("Enter")
    expect(page.locator("#class-buttons button")).to_have_count(3)
    assert wait_for_saved_labels(1) == {path: "blue"}
    assert page.locator("b, img[src=x]").count() == 0


def test_deleted_class_is_restored_by_undo(page, wait_for_saved_labels):
    path = get_tile_paths(page)[0]
    press_keys(page, "ArrowDown", "1")
    wait_for_saved_labels(1)
    page.click("#class-editor summary")
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_label("Delete red").click()
    expect(page.locator("#class-buttons button")).to_have_text(["1green", "2blue"])
    assert wait_for_saved_labels(0) == {path: ""}
    page.click("#undo")
    assert wait_for_saved_labels(1) == {path: "red"}


def test_labelled_images_are_browsed_and_corrected(page, server, wait_for_saved_labels):
    for _ in range(4):
        server.label_images(server.wait_for_next_round(), lambda _: ["red"])
    paths = [*wait_for_saved_labels(64)]
    page.select_option("#view", label="red (64)")
    expect(page.locator(".tile")).to_have_count(48)
    page.click("#more")
    expect(page.locator(".tile")).to_have_count(64)
    assert get_tile_paths(page) == paths[::-1]
    get_tile(page, paths[0]).click()
    page.get_by_role("button", name="blue", exact=True).click()
    page.select_option("#view", label="blue (1)")
    expect(page.locator(".tile-wrapper")).to_have_attribute("title", paths[0])
    assert wait_for_saved_labels(64)[paths[0]] == "blue"


def test_saving_message_is_shown_while_an_update_is_pending(page, wait_for_saved_labels):
    path = get_tile_paths(page)[0]
    pending_routes = []
    page.route("**/labels", lambda route: pending_routes.append(route))
    with page.expect_request("**/labels"):
        press_keys(page, "ArrowDown", "1")
    expect(page.locator("#saved")).to_have_text(SAVING_MESSAGE)
    # The route handler may run after the request event.
    page.wait_for_timeout(50)
    pending_routes[0].continue_()
    assert wait_for_saved_labels(1) == {path: "red"}


def test_failed_save_restores_the_tiles_and_errors_clear_on_reconnection(page):
    paths = get_tile_paths(page)
    page.route(re.compile("/(labels|status)$"), lambda route: route.abort())
    page.locator(".confirm").first.click()
    expect(page.locator("#notice")).to_contain_text("Not saved")
    expect(page.locator("#background-error")).to_contain_text("cannot be reached")
    assert sorted(get_tile_paths(page)) == sorted(paths)
    page.unroute_all()
    expect_hidden(page.locator("#notice"))
    expect_hidden(page.locator("#background-error"))


def test_touch_target_sizes_skip_and_undo(touch_page, server):
    page = touch_page
    page.goto(server.page_url)
    page.locator(".tile").first.tap()
    path = get_tile_paths(page)[0]
    for control in page.locator(":is(button, select, summary):visible").all():
        assert control.bounding_box()["height"] >= 44
    assert page.locator("#label-bar").bounding_box()["height"] <= 0.2 * PHONE_VIEWPORT["height"]
    page.tap("#skip")
    expect(page.locator("#labelled")).to_contain_text("1 skipped")
    page.locator(".tile").last.scroll_into_view_if_needed()
    page.tap("#undo")
    expect(page.locator("#undo-message")).to_have_text(f"Undone: {path} as skipped")
    expect(get_tile(page, path)).to_be_in_viewport()
    expect(get_tile(page, path)).to_have_attribute("aria-pressed", "true")


def test_double_tap_in_the_viewer_labels_one_image(touch_page, server, wait_for_saved_labels):
    touch_page.goto(server.page_url)
    touch_page.locator(".open").first.tap()
    expect(touch_page.locator("dialog .bars")).to_be_visible()
    path = get_tile_paths(touch_page)[0]
    button_box = touch_page.locator("#none").bounding_box()
    touch_point = {"x": button_box["x"] + 9, "y": button_box["y"] + 9}
    session = touch_page.context.new_cdp_session(touch_page)
    start_time = time.time()
    for index, points in enumerate([[touch_point], []] * 2):
        event = {"type": "touchStart" if points else "touchEnd", "touchPoints": points}
        session.send("Input.dispatchTouchEvent", event | {"timestamp": start_time + 0.07 * index})
    touch_page.wait_for_timeout(500)
    assert wait_for_saved_labels(1) == {path: "[]"}
