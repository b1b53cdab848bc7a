"""Approximate k-nearest-neighbor search with random projection trees, in near-linear time."""

from collections.abc import Iterator

import torch
from torch import Tensor

# Up to this many points are searched by brute force, which is exact.
MAX_LEAF_SIZE = 512
# Larger sets are split at random down to that size. Close points are rarely split in every tree.
TREE_COUNT = 8


def find_nearest_neighbors(points: Tensor, neighbor_count: int) -> tuple[Tensor, Tensor]:
    """Return the distances and indices of each point's nearest other points, nearest first."""
    k = min(neighbor_count, len(points) - 1)
    distances = torch.full((len(points), k), torch.inf)
    neighbors = torch.full((len(points), k), -1)
    generator = torch.Generator().manual_seed(0)
    for _ in range(TREE_COUNT if len(points) > MAX_LEAF_SIZE else 1):
        for indices in _split_into_leaves(points, torch.arange(len(points)), generator):
            leaf_points = points[indices]
            leaf_points -= leaf_points.mean(0)
            pairwise_distances = torch.cdist(leaf_points, leaf_points).fill_diagonal_(torch.inf)
            leaf_distances, local_indices = pairwise_distances.topk(k, largest=False)
            leaf_neighbors = indices[local_indices]
            is_known = (leaf_neighbors[:, :, None] == neighbors[indices][:, None]).any(2)
            leaf_distances[is_known] = torch.inf
            candidate_distances = torch.cat([distances[indices], leaf_distances], 1)
            candidates = torch.cat([neighbors[indices], leaf_neighbors], 1)
            distances[indices], top_indices = candidate_distances.topk(k, 1, largest=False)
            neighbors[indices] = candidates.gather(1, top_indices)
    return distances, neighbors


def _split_into_leaves(
    points: Tensor, indices: Tensor, generator: torch.Generator
) -> Iterator[Tensor]:
    """Split `indices` recursively at the median projection onto a line through two points."""
    if len(indices) <= MAX_LEAF_SIZE:
        yield indices
        return
    first, second = points[indices[torch.randint(len(indices), (2,), generator=generator)]]
    direction = first - second
    projections = torch.cat(
        [points[chunk] @ direction for chunk in torch.split(indices, MAX_LEAF_SIZE)]
    )
    for half in indices[projections.argsort(stable=True)].chunk(2):
        yield from _split_into_leaves(points, half, generator)
