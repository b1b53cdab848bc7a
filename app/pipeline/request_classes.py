"""Zero-shot classification with per-request classes, encoded on one fair-queued thread."""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

import numpy as np

from app.errors import OverloadedError, UnprocessableContentError
from app.pipeline.model_spec import ClassifierHead, PromptEncoder
from app.scheduling.batch_future import BatchFuture
from app.scheduling.wait_estimator import WaitEstimator
from app.scheduling.work_queue import WorkQueue
from models.errors import ModelError
from models.text_encoder import build_prompts
from models.type_aliases import FloatArray

# One cache entry takes about 3 KB.
MAX_CACHED_PROMPTS = 4096


class ClassEncoder:
    def __init__(
        self, encode_prompts: PromptEncoder, logit_bias: float, prompt_template: str
    ) -> None:
        self._encode_prompts = encode_prompts
        self._logit_bias = logit_bias
        self._prompt_template = prompt_template
        # The first call initializes the text encoder, and the second measures its latency.
        for _ in range(2):
            start_time = time.monotonic()
            encode_prompts([prompt_template])
        self._wait_estimator = WaitEstimator(time.monotonic() - start_time)
        self._queue = WorkQueue("text-encoder", 1, 0)
        # An LRU cache of weights by prompt, least recently used first.
        self._cache = OrderedDict[str, FloatArray]()
        self._lock = threading.Lock()

    def submit(
        self, class_names: Sequence[str], prompt_template: str | None, max_wait: float
    ) -> BatchFuture[FloatArray]:
        """Start computing the class weights, unless the estimated wait exceeds `max_wait`."""
        prompts = build_prompts(class_names, prompt_template or self._prompt_template)
        future: BatchFuture[FloatArray] = BatchFuture(len(prompts))
        uncached_indices = [
            index
            for index, prompt in enumerate(prompts)
            if not self._fill_from_cache(future, index, prompt)
        ]
        if not uncached_indices:
            return future
        if self._wait_estimator.estimate_wait_seconds(len(uncached_indices)) > max_wait:
            raise OverloadedError(
                self._wait_estimator.estimate_wait_seconds() - max_wait,
                f"The estimated delay to encode the classes exceeds --max-wait={max_wait:g} s",
            )
        self._wait_estimator.set_pending_units(future, len(uncached_indices))
        future.add_done_callback(self._queue.cancel_tasks)
        future.add_done_callback(self._wait_estimator.remove_owner)
        for index in uncached_indices:
            encode_task = partial(self._encode_prompt, future, index, prompts[index])
            self._queue.put(future, 1, 0, encode_task)
        return future

    def build_head(
        self, class_names: Sequence[str], weights: Sequence[FloatArray]
    ) -> ClassifierHead:
        weight = np.stack(weights)
        bias = np.full(len(class_names), self._logit_bias, np.float32)
        return ClassifierHead(class_names, weight, bias)

    def close(self) -> None:
        self._queue.close()

    def _fill_from_cache(self, future: BatchFuture[FloatArray], index: int, prompt: str) -> bool:
        """Set item `index` of `future` if `prompt` is cached, and return whether it was."""
        with self._lock:
            weights = self._cache.get(prompt)
            if weights is None:
                return False
            self._cache.move_to_end(prompt)
        future.set_item(index, weights)
        return True

    def _encode_prompt(self, future: BatchFuture[FloatArray], index: int, prompt: str) -> None:
        self._wait_estimator.subtract_units(future, 1)
        # Another request may have encoded the same prompt while this task was queued.
        if self._fill_from_cache(future, index, prompt):
            return
        start_time = time.monotonic()
        try:
            [weights] = self._encode_prompts([prompt])
        except ModelError as error:
            raise UnprocessableContentError("bad_query", str(error)) from None
        self._wait_estimator.record_duration(1, time.monotonic() - start_time)
        with self._lock:
            self._cache[prompt] = weights
            if len(self._cache) > MAX_CACHED_PROMPTS:
                self._cache.popitem(last=False)
        future.set_item(index, weights)
