"""The labelling page's response to external changes to the label table and the image files."""

import shlex

import pytest
from playwright.sync_api import expect

from testkit import pages
from testkit.labelling import get_true_labels, start_labelling_server
from testkit.pages import expect_hidden

browser = pages.browser
page = pages.page
pytestmark = pytest.mark.slow
UNUSUAL_NAMES = [" space.png", "carriage\rreturn.png"]
RESTORE_MESSAGE = "keep their newer annotations"
FINISHED_MESSAGE = "Every image is labelled or skipped."


def expect_label_count(page, count):
    expect(page.locator("#labelled")).to_contain_text(f"{count} of ")
    expect(page.locator("#saved")).to_contain_text("Saved in")


@pytest.fixture
def directory(create_image_directory):
    return create_image_directory(30)


@pytest.fixture
def start_server(directory, small_dinov2):
    return lambda: start_labelling_server(
        directory, "--from", small_dinov2, "--classes", "red,green,blue"
    )


def test_page_merges_stale_and_current_spreadsheet_saves(page, directory, start_server):
    table_path = directory / "labels.csv"
    with start_server() as server:
        server.wait_for_embeddings()
        for _ in range(2):
            server.label_images(server.wait_for_next_round(), get_true_labels)
        stale_copy = table_path.read_bytes()
        for _ in range(2):
            server.label_images(server.wait_for_next_round(), get_true_labels)
        page.goto(server.page_url)
        page.locator(".tile").first.click()
        page.keyboard.press("1")
        page.keyboard.press("u")
        expect(page.locator("#undo-message")).to_be_visible()
        table_path.write_bytes(stale_copy.replace(b",red,", b",fox,", 1))
        expect(page.locator("#restored")).to_contain_text(RESTORE_MESSAGE)
        expect(page.locator("#view")).to_contain_text("fox (1)")
        expect(page.locator("#class-buttons")).to_contain_text("green")
        expect_label_count(page, 64)

        # Save a current copy with a class renamed, the last row deleted, and ; as the delimiter.
        lines = table_path.read_bytes().replace(b",green,", b",lime,").splitlines(keepends=True)
        table_path.write_bytes(b"".join(lines[:-1]).replace(b",", b";"))
        expect_label_count(page, 63)
        expect_hidden(page.locator("#restored"))
        expect(page.locator("#class-buttons")).not_to_contain_text("green")
        expect(page.locator("#commands pre")).not_to_contain_text("green")
        assert table_path.read_bytes().count(b";lime;") > 1

        stale_copy = table_path.read_bytes()
        page.locator(".tile").first.click()
        page.keyboard.press("n")
        expect_label_count(page, 64)
    table_path.write_bytes(stale_copy)
    with start_server() as server:
        page.goto(server.page_url)
        expect(page.locator("#restored")).to_contain_text(RESTORE_MESSAGE)
        expect_label_count(page, 64)


def test_labels_persist_with_moved_files_unusual_names_and_two_processes(
    page, directory, start_server
):
    paths = [directory / name for name in UNUSUAL_NAMES]
    for index, path in enumerate(paths):
        (directory / "red" / f"{index}.png").rename(path)
    table_path = directory / "labels.csv"
    outside_path = directory.parent / "outside.png"
    with start_server() as first_server, start_server() as second_server:
        images = [{"id": index, "labels": None} for index in range(90)]
        first_server.label_images(images, lambda _: ["red"])
        for server, class_name in ((first_server, "fox"), (second_server, "owl")):
            page.goto(server.page_url)
            page.click("#class-editor summary")
            page.fill("#new-class input", class_name)
            page.keyboard.press("Enter")
            expect(page.locator("#class-buttons")).to_contain_text(class_name)
        paths[0].rename(outside_path)
        for _ in range(2):
            table_path.write_bytes(table_path.read_bytes())
            first_server.get("status")
        outside_path.rename(paths[0])
    with start_server() as server:
        page.goto(server.page_url)
        expect_label_count(page, 90)
        expect(page.locator("#class-buttons")).to_contain_text("4fox5owl")
        expect(page.locator("#empty")).to_have_text(FINISHED_MESSAGE)
    assert table_path.read_bytes().count(b"\r\n") == 91


def test_displayed_train_command_succeeds_with_a_validation_only_class(
    page, directory, start_server, command, tmp_path, monkeypatch
):
    rows = [f"{name}/{index}.png,{name},train" for name in ("red", "green") for index in range(6)]
    rows += ["red/7.png,red,val", "blue/0.png,blue,val"]
    (directory / "labels.csv").write_text("\n".join(["file,label,split", *rows]))
    with start_server() as server:
        page.goto(server.page_url)
        expect_label_count(page, 14)
        train_command, _ = page.locator("#commands pre").text_content().splitlines()
    monkeypatch.chdir(tmp_path)
    exit_status, _, stderr = command(*shlex.split(train_command)[1:])
    assert exit_status == 0, stderr


def test_convergence_message_is_stable(page, directory, start_server):
    table_path = directory / "labels.csv"
    trend = page.locator("#trend")
    with start_server() as server:
        server.wait_for_embeddings()
        for _ in range(5):
            server.label_images(server.wait_for_next_round(), get_true_labels)
        page.goto(server.page_url)
        expect(trend).to_contain_text("unlikely to help")
        message = trend.inner_text()
        header, *lines = table_path.read_bytes().splitlines(keepends=True)
        table_path.write_bytes(b"".join([header, *sorted(lines)]))
        server.label_images(server.wait_for_next_round()[:5], lambda _: [])
        expect_label_count(page, 85)
        page.wait_for_timeout(2000)
        expect(trend).to_have_text(message)
        server.label_images(server.wait_for_next_round(), get_true_labels)
        expect(page.locator("#empty")).to_have_text(FINISHED_MESSAGE)
        expect_hidden(trend)
