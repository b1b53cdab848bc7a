"""Decodes or classifies many files in input order, with a bounded number in flight."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from app.errors import ServiceError, UsageError
from app.hardware import count_available_cores
from app.images.crops import Crop
from app.images.decoding import ImageHeader, read_image_header
from app.images.discovery import read_image
from app.images.geometry import DecodeOptions
from app.images.pool import DecodePool
from app.pipeline.classifier import HEADER_SECONDS, Classifier, ImageOutputs
from app.pipeline.loading import load_classifier
from app.pipeline.results import PredictionOptions, Result
from app.scheduling.batch_future import BatchFuture
from app.settings import ModelSettings
from models.preprocessing import Preprocessing
from models.training_record import compute_content_hash

FileReader = Callable[[], bytes]
FILES_PER_GROUP = 8
# The limit on the total size of files that are submitted and whose results are not yet consumed.
MAX_IN_FLIGHT_BYTES = 2**28


class HashingReader(dict[Path, int]):
    """Reads image files, and records their content hashes by path."""

    def read_file(self, path: Path) -> bytes:
        content = read_image(path)
        self[path] = compute_content_hash(content)
        return content

    def hash_file(self, path: Path) -> int | None:
        """Read `path` only to hash it. If it is unreadable, return its recorded hash or None."""
        with suppress(ServiceError):
            self.read_file(path)
        return self.get(path)


@contextmanager
def open_classifier(
    settings: ModelSettings, default_classes: Sequence[str] = ()
) -> Iterator[Classifier]:
    """Load a classifier with fixed classes and a dedicated decode pool."""
    with (
        DecodePool(settings.threads or count_available_cores()) as pool,
        load_classifier(settings, pool, default_classes=default_classes) as classifier,
    ):
        if classifier.metadata.takes_classes:
            raise UsageError(
                f"{classifier.metadata.name} is a zero-shot model and needs classes; "
                'add --classes "cat,dog".'
            )
        yield classifier


def infer_files(
    classifier: Classifier,
    paths: Iterable[Path],
    options: PredictionOptions,
    read_file: Callable[[Path], bytes] = read_image,
) -> Iterator[tuple[Path, ImageOutputs | ServiceError]]:
    """Yield every path with its model outputs or error. Raise if the model itself fails."""
    submit = partial(classifier.submit, options=options)
    for path_and_outputs in _map_in_order(
        paths, submit, classifier.max_images_in_flight, read_file
    ):
        classifier.check_health()
        yield path_and_outputs


def classify_files(
    classifier: Classifier, paths: Iterable[Path], options: PredictionOptions
) -> Iterator[tuple[Path, Result | ServiceError]]:
    """Yield every path with its result or error."""
    for path, outputs in infer_files(classifier, paths, options):
        yield (
            path,
            outputs
            if isinstance(outputs, ServiceError)
            else classifier.build_result(outputs, options),
        )


def decode_files(
    paths: Iterable[Path],
    preprocessing: Preprocessing,
    read_file: Callable[[Path], bytes] = read_image,
) -> Generator[tuple[Path, Crop | ServiceError], None, None]:
    """Yield every path with its crop or error, without running a model.

    Closing or garbage-collecting the generator joins the decode threads.
    """

    def submit(readers: Sequence[FileReader]) -> BatchFuture[Crop | ServiceError]:
        future: BatchFuture[Crop | ServiceError] = BatchFuture(len(readers))

        def process_file(index: int, header: ImageHeader | None = None) -> None:
            """Decode file `index`. Without `header`, read the header and queue a second call."""
            try:
                if header:
                    future.set_item(index, header.decode_crop())
                else:
                    header = read_image_header(readers[index](), DecodeOptions(preprocessing))
                    decode_task = partial(process_file, index, header)
                    pool.put(future, header.estimated_seconds, header.memory_bytes, decode_task)
            except ServiceError as error:
                future.set_item(index, error.clear_traceback())

        for index in range(len(readers)):
            pool.put(future, HEADER_SECONDS, 0, partial(process_file, index))
        return future

    with DecodePool(count_available_cores()) as pool:
        yield from _map_in_order(paths, submit, 32 * pool.thread_count, read_file)


def _map_in_order[T](
    paths: Iterable[Path],
    submit: Callable[[Sequence[FileReader]], Future[list[T]]],
    max_in_flight: int,
    read_file: Callable[[Path], bytes],
) -> Iterator[tuple[Path, T]]:
    """Yield results in input order, within `max_in_flight` files and `MAX_IN_FLIGHT_BYTES`."""
    in_flight: deque[tuple[list[Path], int, Future[list[T]]]] = deque()
    for group, group_bytes in _group_paths(paths):
        while in_flight and (
            len(in_flight) * FILES_PER_GROUP >= max_in_flight
            or group_bytes + sum(entry[1] for entry in in_flight) > MAX_IN_FLIGHT_BYTES
        ):
            oldest_group, _, future = in_flight.popleft()
            yield from zip(oldest_group, future.result(), strict=True)
        readers = [partial(read_file, path) for path in group]
        in_flight.append((group, group_bytes, submit(readers)))
    for group, _, future in in_flight:
        yield from zip(group, future.result(), strict=True)


def _group_paths(paths: Iterable[Path]) -> Iterator[tuple[list[Path], int]]:
    """Yield groups of paths with their size in bytes, to amortize the overhead for small files."""
    group = []
    group_bytes = 0
    for path in paths:
        group.append(path)
        with suppress(OSError):
            group_bytes += path.stat().st_size
        if len(group) == FILES_PER_GROUP or group_bytes > MAX_IN_FLIGHT_BYTES // 16:
            yield group, group_bytes
            group = []
            group_bytes = 0
    if group:
        yield group, group_bytes
