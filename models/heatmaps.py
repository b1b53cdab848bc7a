"""Class activation maps (CAM), for architectures whose feature maps localize the object."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from models.activation import apply_activation
from models.network import Network
from models.structure import FeatureMap, ModelStructure
from models.type_aliases import FloatArray

# Maps each of `[count, width]` tokens to the embedding of an image that has only that token.
TokenPooler = Callable[[FloatArray], FloatArray]
# The architectures whose patch tokens pass benchmarks/heat_maps.py. CLIP has not been evaluated.
VALIDATED_TOKEN_ARCHITECTURES = re.compile(r"dinov2.*|vit|vit_(?!.*clip).*")
# A head on SigLIP's mean token has an exact heatmap, but that often fails to localize the object.
EXCLUDED_ARCHITECTURE = "siglip"


def select_feature_map(
    structure: ModelStructure, architecture: str, module: nn.Module
) -> ModelStructure:
    """Keep the feature map only if it is validated for `architecture`, and add SigLIP's."""
    feature_map = structure.feature_map
    patch_shapes = structure.patch_shapes
    if architecture == "siglip_vision_model" and patch_shapes:
        name = next(name for name, _ in module.named_modules() if name.endswith("post_layernorm"))
        row_count, column_count = patch_shapes.projected[2:]
        feature_map = FeatureMap(name, False, row_count, column_count, "attention")
    elif architecture == EXCLUDED_ARCHITECTURE or (
        feature_map
        and feature_map.pooling != "mean"
        and not VALIDATED_TOKEN_ARCHITECTURES.fullmatch(architecture)
    ):
        feature_map = None
    return replace(structure, feature_map=feature_map)


def build_token_pooler(network: Network, layout: FeatureMap) -> TokenPooler | None:
    """Return the attention pooling of `network`, if it has any. It retains only those layers."""
    if layout.pooling != "attention":
        return None
    parent: Any = network.module.get_submodule(layout.module_name.rpartition(".")[0])
    attention_pool = parent.head

    @torch.no_grad()
    def pool_tokens(tokens: FloatArray) -> FloatArray:
        return functional.normalize(attention_pool(torch.tensor(tokens)[:, None])).numpy()

    return pool_tokens


class HeatmapGenerator:
    """Computes heatmaps from feature maps of `layout`."""

    def __init__(self, layout: FeatureMap, pool_tokens: TokenPooler | None) -> None:
        self._pooling = layout.pooling
        self._pool_tokens = pool_tokens
        # Whether a heatmap's mean equals the logit. An inexact one takes milliseconds to compute.
        self.is_exact = layout.pooling in ("mean", "class token and mean")

    def compute_values(
        self,
        features: FloatArray,
        embedding: FloatArray,
        weight: FloatArray,
        bias: FloatArray,
        class_index: int,
    ) -> FloatArray:
        """Return the `[rows, columns]` heatmap of `class_index` for the head `weight`, `bias`."""
        if not self.is_exact:
            return self._compute_cell_probabilities(features, weight, bias)[..., class_index]
        cell_weight = weight[class_index]
        offset = float(bias[class_index])
        if self._pooling == "class token and mean":
            # The class token has no spatial position, so its contribution is added to every cell.
            token_weight, cell_weight = np.split(cell_weight, 2)
            offset += float(np.einsum("w,w", embedding[: len(cell_weight)], token_weight))
        # `@` would wake the BLAS threads, which then busy-wait.
        return np.asarray(np.einsum("rcw,w->rc", features, cell_weight) + offset)

    def compute_contrast(
        self,
        features: FloatArray,
        embedding: FloatArray,
        weight: FloatArray,
        bias: FloatArray,
        class_index: int,
        logits: FloatArray,
    ) -> FloatArray:
        """Return every cell's first-order contribution to the softmax log-odds of `class_index`.

        Softmax is invariant to a shift of all logits, so one logit alone does not measure evidence.
        """
        is_class = np.arange(len(logits)) == class_index
        coefficients = is_class - apply_activation(np.where(is_class, -np.inf, logits), "softmax")
        contrast_weight = np.einsum("c,cw->w", coefficients, weight)
        contrast_bias = np.einsum("c,c", coefficients, bias)
        return self.compute_values(
            features, embedding, contrast_weight[None], contrast_bias[None], 0
        )

    def _compute_cell_probabilities(
        self, features: FloatArray, weight: FloatArray, bias: FloatArray
    ) -> FloatArray:
        """Classify every cell as if it were the whole image.

        Logits are unsuitable: some cells raise all of them, regardless of the object's location.
        """
        cells = features.reshape(-1, features.shape[-1])
        if self._pool_tokens:
            cells = self._pool_tokens(cells)
        logits = functional.linear(torch.tensor(cells), torch.tensor(weight), torch.tensor(bias))
        probabilities = logits.softmax(1) if len(bias) > 1 else logits.sigmoid()
        return probabilities.numpy().reshape(*features.shape[:2], -1)
