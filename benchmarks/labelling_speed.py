"""Measure the latency of the labelling page in Chromium, with a large unlabelled pool."""

import argparse
import csv
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from app.images.discovery import find_images, list_subdirectories
from testkit.labelling import start_labelling_server

# Confirms the first group. Returns the milliseconds until that is rendered, until it is saved and,
# if it was the round's last group, until the next round is rendered.
CONFIRM_GROUP_SCRIPT = """async () => {
    const startTime = performance.now();
    const waitUntil = async (condition) => {
        do await new Promise(requestAnimationFrame); while (!condition());
        return performance.now() - startTime;
    };
    const [button, ...otherButtons] = document.querySelectorAll(".confirm");
    button.click();
    const displayedMs = await waitUntil(() => !button.isConnected);
    const savedMs = await waitUntil(
        () => document.getElementById("saved").textContent !== "Saving…"
    );
    const nextRoundMs = otherButtons.length
        ? null
        : await waitUntil(() => document.querySelector(".confirm"));
    return [displayedMs, savedMs, nextRoundMs];
}"""
EVENT_TITLES = ("Decision displayed", "Decision on disk", "Next round")


def write_labels(table_path, directory, label_count):
    paths = np.random.default_rng(0).permutation(list(find_images(directory)))[:label_count]
    with table_path.open("w", newline="") as stream:
        rows = ([path.relative_to(directory), path.parent.name] for path in paths)
        csv.writer(stream).writerows([["file", "label"], *rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="images, with a subdirectory per class")
    parser.add_argument("--from", dest="backbone")
    parser.add_argument("--labels", type=int, default=0, help="the number of existing labels")
    parser.add_argument("--wait", action="store_true", help="wait until all images are embedded")
    options = parser.parse_args()
    class_names = [directory.name for directory in list_subdirectories(options.directory)]
    flags = ["--classes", ",".join(class_names)]
    flags += ["--from", options.backbone] if options.backbone else []
    with tempfile.TemporaryDirectory() as output_directory, sync_playwright() as playwright:
        table_path = Path(output_directory, "labels.csv")
        write_labels(table_path, options.directory, options.labels)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(600_000)
        start_time = time.monotonic()
        with start_labelling_server(options.directory, "--out", table_path, *flags) as server:
            print(f"Server startup: {time.monotonic() - start_time:.1f} s")
            start_time = time.monotonic()
            page.goto(server.page_url)
            page.wait_for_selector("#labelled:not(:empty)")
            print(f"Page load: {time.monotonic() - start_time:.2f} s")
            page.wait_for_selector(".confirm:visible")
            print(f"First suggestions: {time.monotonic() - start_time:.1f} s")
            if options.wait:
                server.wait_for_embeddings(3600)
            else:
                page.wait_for_function("() => document.querySelector('progress').value > 200")
            measurements = [page.evaluate(CONFIRM_GROUP_SCRIPT) for _ in range(50)]
    for title, column in zip(EVENT_TITLES, zip(*measurements, strict=True), strict=True):
        latencies = [latency for latency in column if latency is not None]
        print(
            f"{title}: median {statistics.median(latencies):.0f} ms, "
            f"maximum {max(latencies):.0f} ms ({len(latencies)} samples)"
        )


if __name__ == "__main__":
    main()
