"""Benchmark CPU backends against a baseline, once per model and CPU type."""

import json
import logging
import math
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import distributions

from app.cache import get_or_build_entry, read_entry
from app.engine.backends.registry import Candidate
from app.engine.graphs.cache import compute_cache_key
from app.engine.runner import BackendUnavailableError, Runner
from app.hardware import get_cpu_identifier
from models.errors import get_first_line
from models.sample_images import generate_probe_images

logger = logging.getLogger("mixserve")
# Two runners alternate until both minimums are reached. Their fastest passes are compared.
MIN_ROUNDS = 4
MIN_TOTAL_SECONDS = 0.2


class _IncompleteBenchmarkError(Exception):
    """A failure that may be transient, such as out of memory, so the timings must not be cached."""


def measure_time_ratios(
    baseline: Candidate, candidates: Mapping[str, Candidate]
) -> dict[str, float]:
    """Return every candidate's single-core time divided by that of `baseline`.

    The ratio is infinite for a candidate that cannot run on this machine.
    """
    time_ratios: dict[str, float] = {}

    def run_benchmark() -> bytes:
        is_complete = True
        get_baseline_runner = cache(partial(_build_single_core_runner, baseline))
        for name, candidate in candidates.items():
            try:
                # No local holds the runner, so it is freed before the next one is built.
                time_ratios[name] = _measure_time_ratio(
                    candidate, _build_single_core_runner(candidate), get_baseline_runner()
                )
            except Exception as error:
                time_ratios[name] = math.inf
                if not isinstance(error, BackendUnavailableError):
                    logger.info("Cannot benchmark %s: %s", name, get_first_line(error))
                    is_complete = False
        if not is_complete:
            raise _IncompleteBenchmarkError
        return json.dumps(time_ratios).encode()

    backend, config = baseline
    openvino_versions = [package.version for package in distributions(name="openvino")]
    key = repr(
        (
            compute_cache_key(config),
            backend.module,
            [*candidates],
            openvino_versions,
            get_cpu_identifier(),
        )
    )
    try:
        cache_entry = get_or_build_entry(config.options.cache_dir, key, run_benchmark, "json")
    except _IncompleteBenchmarkError:
        return time_ratios
    return dict(json.loads(read_entry(cache_entry)))


def _build_single_core_runner(candidate: Candidate) -> Runner:
    backend, config = candidate
    options = replace(config.options, threads=1)
    return backend.build_runners(replace(config, options=options)).latency_runner


def _measure_time_ratio(candidate: Candidate, runner: Runner, baseline_runner: Runner) -> float:
    """Interleave the two runners, since the speed of a shared machine varies within seconds."""
    _, config = candidate
    batch = generate_probe_images(*config.network.crop_shape[:2], config.cpu_batch_size)

    def measure_seconds(timed_runner: Runner) -> float:
        # Thread CPU time, so that other processes do not affect the result.
        start_time = time.thread_time()
        timed_runner.start_batch(batch)()
        return time.thread_time() - start_time

    timings: list[tuple[float, float]] = []
    while len(timings) < MIN_ROUNDS or sum(map(sum, timings)) < MIN_TOTAL_SECONDS:
        timings.append((measure_seconds(runner), measure_seconds(baseline_runner)))
    candidate_seconds, baseline_seconds = zip(*timings, strict=True)
    return float(min(candidate_seconds) / min(baseline_seconds))
