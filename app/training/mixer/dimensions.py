"""The flags of `train` and `summary` that set a Mixer's dimensions."""

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

if TYPE_CHECKING:
    from models.mixer import MixerConfig


class MixerDimensions(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    preset: Literal["S/32", "S/16", "B/32", "B/16", "L/32", "L/16", "H/14"] | None = None
    """a model size from the MLP-Mixer paper; the other flags override its values"""
    image_size: PositiveInt | None = None
    """side length of the input, in pixels"""
    patch_size: PositiveInt | None = None
    """side length of a patch, in pixels"""
    grid_size: PositiveInt | None = None
    """patches per side, instead of --patch-size"""
    width: PositiveInt | None = None
    """channels per token"""
    depth: PositiveInt | None = None
    """number of blocks"""
    token_mlp: PositiveInt | None = None
    """hidden width of the token-mixing MLP"""
    channel_mlp: PositiveInt | None = None
    """hidden width of the channel-mixing MLP"""
    dropout: float | None = Field(None, ge=0, lt=1)
    """dropout probability in the MLPs during training"""

    def has_overrides(self) -> bool:
        return bool(self.model_dump(exclude_none=True))

    def build_config(self, default_config: "MixerConfig") -> "MixerConfig":
        """Return the preset, or else `default_config`, with the set dimensions applied."""
        from models.mixer import PRESETS  # torch is slow to import, and `--help` does not need it
        from models.patches import resolve_patch_size

        overrides = self.model_dump(exclude_none=True, exclude={"preset", "grid_size"})
        config = replace(PRESETS[self.preset] if self.preset else default_config, **overrides)
        patch_size = self.patch_size if self.grid_size else config.patch_size
        return replace(
            config, patch_size=resolve_patch_size(config.image_size, patch_size, self.grid_size)
        )
