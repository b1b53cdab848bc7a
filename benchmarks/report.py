"""Format the results of benchmarks.side_by_side as Markdown tables and a chart."""

import statistics
from itertools import product
from math import prod

from benchmarks.inputs import SIMULATED, TEST_IMAGES

MIXSERVE = "mixserve"
MIXSERVE_BF16 = "mixserve bf16"
MIXSERVE_INT8 = "mixserve int8"
MIXSERVE_ONE_WORKER = "mixserve --workers 1"
HAND_TUNED = "Hand-tuned"
OPENVINO_SCRIPT = "OpenVINO script"
MIXSERVE_SERVERS = (MIXSERVE, MIXSERVE_ONE_WORKER, MIXSERVE_BF16, MIXSERVE_INT8)
TORCH_SERVERS = ("FastAPI", "LitServe", "Mosec")
DISPLAY_NAMES = {
    "bundled": "Bundled",
    "mixer-b16": "Mixer-B/16",
    "resnet50": "ResNet-50",
    "efficientnet-b0": "EfficientNet-B0",
    "dinov2-small": "DINOv2-small",
    SIMULATED: "Simulated GPU",
    "web": "100 KB",
    "phone": "12 MP",
}
BAR_COLORS = {
    MIXSERVE: "#b8430b",
    MIXSERVE_ONE_WORKER: "#cc6526",
    MIXSERVE_BF16: "#cc6526",
    MIXSERVE_INT8: "#e08a52",
    HAND_TUNED: "#5b6b8c",
    OPENVINO_SCRIPT: "#5b6b8c",
}
THROUGHPUT_HEADER = [
    "Model, image",
    "Backend",
    MIXSERVE,
    OPENVINO_SCRIPT,
    "Best on torch",
    HAND_TUNED,
    "Backend efficiency",
]
LATENCY_HEADER = [
    "Model",
    "Server (workers)",
    "Requests per second",
    "p50 (ms)",
    "p99 (ms)",
    "Single-client p50 (ms)",
    "Peak memory (MiB)",
    "Cold start (s)",
    "Probability error",
]


def get_rate(result, image_name):
    return result[image_name]["under_load"]["rate"]


def merge_rounds(results):
    """Return one result per case, with the total of its failures and the median of other values."""

    def merge_values(key, values):
        if isinstance(values[0], dict):
            shared_keys = (name for name in values[0] if all(name in value for value in values))
            return {
                name: merge_values(name, [value[name] for value in values]) for name in shared_keys
            }
        if isinstance(values[0], float):
            return statistics.median(values)
        return sum(values) if key == "failed" else values[0]

    rounds_by_case = {}
    for result in results:
        case = (result["model"], result["server"], result["workers"])
        rounds_by_case.setdefault(case, []).append(result)
    return [merge_values(None, rounds) for rounds in rounds_by_case.values()]


def list_models(results):
    return list(dict.fromkeys(result["model"] for result in results))


def find_best_rates(results, model, image_name):
    """Return each server's highest rate over its worker counts."""
    best_rates = {}
    for result in results:
        if result["model"] == model:
            server = result["server"]
            best_rates[server] = max(best_rates.get(server, 0), get_rate(result, image_name))
    return best_rates


def find_best_worker_counts(results):
    """Return, by model and server, the worker count with the highest product of rates."""

    def multiply_rates(result):
        return prod(get_rate(result, image_name) for image_name in TEST_IMAGES)

    worker_counts = {}
    for result in sorted(results, key=multiply_rates):
        worker_counts.setdefault(result["model"], {})[result["server"]] = result["workers"]
    return worker_counts


def format_markdown_table(header, rows, text_column_count=1):
    delimiters = ["---"] * text_column_count + ["--:"] * (len(header) - text_column_count)
    header_line, *body_lines = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([header_line, f"|{'|'.join(delimiters)}|", *body_lines])


def format_throughput_table(results):
    """Format a row per model, precision and image: each server's rate, and mixserve's speedup."""

    def format_baseline(rate, baseline_rate):
        return f"{baseline_rate:.1f} ({rate / baseline_rate:.2f}x)" if baseline_rate else ""

    last_results = {(result["model"], result["server"]): result for result in results}
    rows = []
    for model, server, image_name in product(list_models(results), MIXSERVE_SERVERS, TEST_IMAGES):
        rates = find_best_rates(results, model, image_name)
        if server not in rates:
            continue
        result = last_results[model, server]
        rate = rates[server]
        best_torch_rate = max(rates.get(name, 0) for name in TORCH_SERVERS)
        baseline_rates = (rates.get(OPENVINO_SCRIPT), best_torch_rate, rates.get(HAND_TUNED))
        precision_suffix = server.removeprefix(MIXSERVE)
        rows.append(
            [
                f"{DISPLAY_NAMES[model]}{precision_suffix}, {DISPLAY_NAMES[image_name]}",
                result["backend"],
                f"{rate:.1f}",
                *(format_baseline(rate, baseline_rate) for baseline_rate in baseline_rates),
                f"{rate / result['backend_rate']:.0%}" if "backend_rate" in result else "",
            ]
        )
    return format_markdown_table(THROUGHPUT_HEADER, rows, 2)


def format_latency_table(results):
    """Format a row per result. A cell with two values has one for each of `TEST_IMAGES`."""

    def format_pair(result, scenario, metric):
        return " / ".join(f"{result[name][scenario][metric]:.1f}" for name in TEST_IMAGES)

    rows = [
        [
            DISPLAY_NAMES[result["model"]],
            f"{result['server']} ({result['workers']})",
            *(format_pair(result, "under_load", metric) for metric in ("rate", "p50", "p99")),
            format_pair(result, "single_client", "p50"),
            f"{result['peak_memory_mib']:.0f}",
            f"{result['startup_seconds']:.1f}",
            f"{result['probability_error']:.3f}",
        ]
        for result in results
    ]
    failure_count = sum(
        load_test["failed"]
        for result in results
        for image_name in TEST_IMAGES
        for load_test in result[image_name].values()
    )
    caption = f"Pairs are 100 KB / 12 MP. Failed or incorrect responses: {failure_count}"
    return f"{format_markdown_table(LATENCY_HEADER, rows, 2)}\n\n{caption}"


def save_chart(results, path):
    from matplotlib.figure import Figure

    models = list_models(results)
    # Each subplot's height is proportional to its bar count, so all bars have the same thickness.
    bar_counts = [len(find_best_rates(results, model, "web")) for model in models]
    height = 0.5 + 0.4 * len(models) + 0.22 * sum(bar_counts)
    figure = Figure(figsize=(9, height), layout="constrained")
    grid = figure.subplots(len(models), len(TEST_IMAGES), squeeze=False, height_ratios=bar_counts)
    for model, subplots in zip(models, grid, strict=True):
        for image_name, axes in zip(TEST_IMAGES, subplots, strict=True):
            rates = find_best_rates(results, model, image_name)
            colors = [BAR_COLORS.get(server, "#9a9ea8") for server in rates]
            bars = axes.barh(list(rates), list(rates.values()), color=colors)
            axes.bar_label(bars, fmt="%.1f", padding=3)
            title = f"{DISPLAY_NAMES[model]}, {DISPLAY_NAMES[image_name]} image"
            axes.set_title(title, loc="left", fontsize=10)
            axes.invert_yaxis()
            axes.set_xticks([])
            axes.margins(x=0.15)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Requests per second, with {results[0]['clients']} clients")
    figure.savefig(path, dpi=100)
