"""Zero-shot classification: encode class names as the weights of a linear head."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import safetensors.numpy
import torch
from torch import Tensor
from torch.nn import functional

from models.errors import ModelError
from models.labels import strip_ordinals
from models.type_aliases import FloatArray

DEFAULT_PROMPT = "a photo of {}"
PROMPT_BATCH_SIZE = 32
# Returns the bytes cached under a key. On a cache miss, it calls the function to compute them.
CacheLookup = Callable[[str, Callable[[], bytes]], bytes]


def build_prompts(class_names: Sequence[str], template: str) -> list[str]:
    """Insert each name into `template`, without the ordinals and underscores of directory names."""
    names = strip_ordinals(class_names)
    return [template.replace("{}", re.sub(r"[\s_]+", " ", name).strip()) for name in names]


@dataclass(frozen=True)
class TextEncoder:
    """A vision-language model's text encoder. It is built lazily, since a warm start skips it."""

    # Returns the tokenizer, and a function from token ids to embeddings.
    build_components: Callable[[], tuple[Any, Callable[..., Tensor]]]
    # Uniquely identifies this encoder in the cache.
    cache_key: str
    cache_lookup: CacheLookup
    # The sequence length used in training, in tokens.
    max_token_count: int
    # logit = logit_scale * cosine + logit_bias
    logit_scale: float
    logit_bias: float

    @cached_property
    def _components(self) -> tuple[Any, Callable[..., Tensor]]:
        return self.build_components()

    def encode_prompts_cached(self, prompts: Sequence[str]) -> FloatArray:
        """Return `encode_prompts(prompts)`, from the cache if it has an entry for `prompts`."""

        def serialize_weights() -> bytes:
            return bytes(safetensors.numpy.save({"weights": self.encode_prompts(prompts)}))

        content = self.cache_lookup(repr((self.cache_key, list(prompts))), serialize_weights)
        return safetensors.numpy.load(content)["weights"]

    @torch.no_grad()
    def encode_prompts(self, prompts: Sequence[str]) -> FloatArray:
        """Return one L2-normalized embedding per prompt, multiplied by `logit_scale`."""
        tokenizer, embed_tokens = self._components
        # SigLIP was trained on padded lowercase text, and CLIP is invariant to padding and case.
        lowercase_prompts = [prompt.lower() for prompt in prompts]
        sequences = tokenizer(
            lowercase_prompts,
            padding="max_length",
            max_length=self.max_token_count,
            split_special_tokens=True,
        )["input_ids"]
        for prompt, token_ids in zip(prompts, sequences, strict=True):
            if len(token_ids) > self.max_token_count:
                raise ModelError(
                    f"{prompt[:60]!r} has {len(token_ids)} tokens, but the model's limit is "
                    f"{self.max_token_count}; shorten the class name or the prompt."
                )
        batches = torch.split(torch.tensor(sequences), PROMPT_BATCH_SIZE)
        embeddings = torch.cat([embed_tokens(batch) for batch in batches])
        return (self.logit_scale * functional.normalize(embeddings)).numpy()
