"""Fit k-NN out-of-distribution (OOD) detection: select reference embeddings and a threshold."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.datasets.duplicates import CHUNK_SIZE
from models.ood import OodDetector, normalize_embeddings
from models.type_aliases import FloatArray, IndexArray

# Bounds the size of the model directory and the cost of each prediction.
MAX_REFERENCES = 8192
# The fraction of training images that are rejected as OOD, each with its own group left out.
FALSE_REJECTION_RATE = 0.03
# With a vision-language model, unrelated images rarely exceed this uncentered cosine similarity.
MAX_UNRELATED_SIMILARITY = 0.62


def fit_ood_detector(
    embeddings: Tensor,
    targets: IndexArray,
    groups: IndexArray,
    seed: int,
    is_centered: bool = False,
) -> tuple[OodDetector, IndexArray]:
    """Return the OOD detector, and the indices of its references in `embeddings`.

    Set `is_centered` for a vision-language model, whose embeddings are better separated after
    their mean is subtracted.
    """
    indices = np.random.default_rng(seed).permutation(len(targets))
    # Select round-robin over the classes, so that a rare class is represented.
    ranks_in_class = np.empty(len(indices), np.int64)
    for target in np.unique(targets):
        is_member = targets[indices] == target
        ranks_in_class[is_member] = np.arange(is_member.sum())
    reference_indices = indices[np.argsort(ranks_in_class, kind="stable")[:MAX_REFERENCES]]
    query_indices = indices[:MAX_REFERENCES]
    references = normalize_embeddings(embeddings[reference_indices].numpy())
    queries = normalize_embeddings(embeddings[query_indices].numpy())

    def compute_threshold(center: FloatArray | None) -> float:
        similarities = _compute_nearest_similarities(
            references, groups[reference_indices], queries, groups[query_indices], center
        )
        return float(np.quantile(similarities, FALSE_REJECTION_RATE, method="lower"))

    detector = OodDetector(references, compute_threshold(None))
    if not is_centered:
        return detector, reference_indices
    center = queries.mean(0)
    floor = min(detector.threshold, MAX_UNRELATED_SIMILARITY)
    detector = replace(
        detector, threshold=compute_threshold(center), center=center, uncentered_threshold=floor
    )
    return detector, reference_indices


def compute_in_distribution_mask(
    ood_detector: OodDetector, reference_groups: IndexArray, embeddings: Tensor, groups: IndexArray
) -> NDArray[np.bool_]:
    """Return whether each image is in distribution, ignoring the references in its own group."""

    def compute_scores(center: FloatArray | None) -> FloatArray:
        return _compute_nearest_similarities(
            ood_detector.reference_embeddings, reference_groups, embeddings.numpy(), groups, center
        )

    reaches_threshold = compute_scores(ood_detector.center) >= ood_detector.threshold
    if ood_detector.center is None:
        return reaches_threshold
    return reaches_threshold & (compute_scores(None) >= ood_detector.uncentered_threshold)


def _compute_nearest_similarities(
    references: FloatArray,
    reference_groups: IndexArray,
    queries: FloatArray,
    query_groups: IndexArray,
    center: FloatArray | None,
) -> FloatArray:
    """Return each query's maximum cosine similarity to a reference outside its own group."""
    unit_references = torch.from_numpy(normalize_embeddings(references, center))
    max_similarities = []
    for offset in range(0, len(query_groups), CHUNK_SIZE):
        block = slice(offset, offset + CHUNK_SIZE)
        similarities = (
            torch.from_numpy(normalize_embeddings(queries[block], center)) @ unit_references.T
        )
        is_same_group = torch.from_numpy(query_groups[block, None] == reference_groups)
        max_similarities.append(similarities.masked_fill(is_same_group, -1).amax(dim=1))
    return torch.cat(max_similarities).numpy()
