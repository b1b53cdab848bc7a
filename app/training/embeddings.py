"""Compute the embeddings of image files, running the backbone only on cache misses."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

import models
from app import cache, images
from app.datasets.duplicates import create_thumbnail
from app.engine.devices import choose_device
from app.errors import ServiceError, UsageError
from app.hardware import count_available_cores
from app.images.pool import DecodePool
from app.pipeline.bulk import HashingReader, infer_files
from app.pipeline.classifier import Classifier
from app.pipeline.loading import start_classifier
from app.pipeline.results import PredictionOptions
from app.settings import DeviceSettings, ModelSettings, Precision
from models.model import Model
from models.network import Network

# Files are looked up, embedded and cached in chunks. A killed process loses at most one chunk.
FILES_PER_CHUNK = 256
# For fewer images, starting an optimized backend takes longer than it saves.
MIN_IMAGES_FOR_OPTIMIZED_BACKEND = 64
# The tensor names in a cache file, in the order of the fields of `EmbeddedImage`.
_CACHE_TENSOR_NAMES = ("fingerprint", "embedding", "thumbnail")


class EmbeddedImage(NamedTuple):
    content_hash: int
    embedding: NDArray[np.float32]
    thumbnail: NDArray[np.uint8]


class Embedder:
    """Runs a backbone with the same decoder as in serving. The backend starts lazily."""

    def __init__(self, model: Model, settings: DeviceSettings) -> None:
        network = model.network
        assert isinstance(network, Network)
        if not network.structure.has_linear_head or any(
            head.bias is None for head in network.get_heads()
        ):
            raise UsageError(
                f"{model.metadata.name} does not end in a linear layer with a bias, which a "
                "linear probe requires. Choose another --from."
            )
        self._model = model
        self._settings = settings
        # On a GPU, `auto` selects fp16 if the backbone passes the precision check.
        self._precision: Precision = "fp32" if choose_device(settings.device) == "cpu" else "auto"
        cache_key = f"{self._precision} {_compute_backbone_key(model, network)}"
        self._cache = _EmbeddingCache(settings.cache_dir, cache_key)
        self._exit_stack = ExitStack()
        self._decode_pool = self._exit_stack.enter_context(DecodePool(count_available_cores()))
        # Keyed by whether the backend is optimized.
        self._classifiers: dict[bool, Classifier] = {}
        # Starting a backend traces the network, which must not run concurrently.
        self._startup_lock = threading.Lock()
        self.cache_miss_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    @contextmanager
    def acquire_classifier(self) -> Iterator[Classifier]:
        """Yield the fastest started classifier, so that another thread can run an image on it."""
        with self._startup_lock:
            yield self._get_or_start_classifier(is_optimized=True in self._classifiers)

    def _get_or_start_classifier(self, is_optimized: bool) -> Classifier:
        if is_optimized not in self._classifiers:
            # Whether half precision is accurate enough depends on the head, which is untrained.
            settings = ModelSettings(
                device=self._settings.device,
                cache_dir=self._settings.cache_dir,
                precision=self._precision,
            )
            if not is_optimized:
                settings = settings.model_copy(update={"backend": "torch"})
            classifier = start_classifier(self._model, settings, self._decode_pool)
            self._classifiers[is_optimized] = self._exit_stack.enter_context(classifier)
        return self._classifiers[is_optimized]

    def embed_files(
        self, paths: Sequence[Path]
    ) -> Iterator[tuple[Path, EmbeddedImage | ServiceError]]:
        """Yield each file's embedding or error, not necessarily in the order of `paths`."""
        for offset in range(0, len(paths), FILES_PER_CHUNK):
            chunk = paths[offset : offset + FILES_PER_CHUNK]
            content_hashes = {path: HashingReader().hash_file(path) for path in chunk}
            cached_images = self._cache.find_images(filter(None, content_hashes.values()))
            uncached_paths = []
            for path, content_hash in content_hashes.items():
                if content_hash in cached_images:
                    yield path, cached_images[content_hash]
                else:
                    uncached_paths.append(path)
            if uncached_paths:
                yield from self._compute_embeddings(uncached_paths)

    def _compute_embeddings(
        self, paths: list[Path]
    ) -> Iterator[tuple[Path, EmbeddedImage | ServiceError]]:
        self.cache_miss_count += len(paths)
        with self._startup_lock:
            classifier = self._get_or_start_classifier(
                self.cache_miss_count >= MIN_IMAGES_FOR_OPTIMIZED_BACKEND
            )
        options = PredictionOptions(include=["embedding"])
        content_hashes = HashingReader()
        new_images = []
        try:
            for path, result in infer_files(classifier, paths, options, content_hashes.read_file):
                if isinstance(result, ServiceError):
                    yield path, result
                    continue
                embedding = result.outputs["embedding"].copy()
                image = EmbeddedImage(
                    content_hashes[path], embedding, create_thumbnail(result.crop.pixels)
                )
                new_images.append(image)
                yield path, image
        finally:
            self._cache.add_images(new_images)


class _EmbeddingCache:
    """One backbone's embeddings in the cache directory, with one file per chunk."""

    def __init__(self, directory: Path, key: str) -> None:
        self._directory = directory
        self._key = key
        # Maps a content hash to its cache file and its index in that file.
        self._locations: dict[int, tuple[Path, int]] = {}
        for path in cache.find_entries(directory, key, "safetensors"):
            # Here and in `find_images`, another process may have evicted the file.
            with suppress(OSError), safetensors.safe_open(path, "numpy") as file:
                content_hashes = file.get_tensor(_CACHE_TENSOR_NAMES[0]).tolist()
                for index, content_hash in enumerate(content_hashes):
                    self._locations[content_hash] = path, index

    def find_images(self, content_hashes: Iterable[int]) -> dict[int, EmbeddedImage]:
        indices_by_file = defaultdict[Path, dict[int, int]](dict)
        for content_hash in self._locations.keys() & content_hashes:
            path, index = self._locations[content_hash]
            indices_by_file[path][content_hash] = index
        cached_images: dict[int, EmbeddedImage] = {}
        for path, indices in indices_by_file.items():
            with suppress(OSError), safetensors.safe_open(path, "numpy") as file:
                embeddings, thumbnails = map(file.get_slice, _CACHE_TENSOR_NAMES[1:])
                cached_images |= {
                    content_hash: EmbeddedImage(content_hash, embeddings[index], thumbnails[index])
                    for content_hash, index in indices.items()
                }
                cache.touch_entry(path)
        return cached_images

    def add_images(self, new_images: list[EmbeddedImage]) -> None:
        if new_images:
            columns = map(np.array, zip(*new_images, strict=True))
            content = safetensors.numpy.save(dict(zip(_CACHE_TENSOR_NAMES, columns, strict=True)))
            cache.store_entry(self._directory, self._key, content, "safetensors")


def _compute_backbone_key(model: Model, network: Network) -> str:
    """Return a key for all inputs of an embedding except the image. The head does not affect it."""
    digest = hashlib.sha256()
    heads = network.get_heads()
    for layer in network.module.modules():
        if layer in heads:
            continue
        digest.update(f"{type(layer).__name__}({layer.extra_repr()})".encode())
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
            digest.update(tensor.detach().contiguous().numpy().data)
    package_directories = (Path(package.__file__ or "").parent for package in (models, images))
    source_code = cache.read_source_files(*package_directories)
    preprocessing = model.metadata.preprocessing
    return repr((digest.hexdigest(), preprocessing, network.structure.feature_map, source_code))
