"""MLP-Mixer (Tolstikhin et al., arXiv 2105.01601), with timm's parameter names."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional

from models.patches import PatchEmbedding


@dataclass(frozen=True)
class MixerConfig:
    patch_size: int
    depth: int
    width: int
    token_mlp: int
    channel_mlp: int
    image_size: int = 224
    channels: int = 3
    num_classes: int = 1000
    dropout: float = 0.0
    norm_eps: float = 1e-6
    stem_norm: bool = False

    @property
    def patch_count(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    def format_dimensions(self) -> str:
        return (
            f"{self.image_size} px, patch {self.patch_size}, width {self.width}, "
            f"{self.depth} blocks, token MLP {self.token_mlp}, channel MLP {self.channel_mlp}"
        )


PRESETS = {
    "S/32": MixerConfig(32, 8, 512, 256, 2048),
    "S/16": MixerConfig(16, 8, 512, 256, 2048),
    "B/32": MixerConfig(32, 12, 768, 384, 3072),
    "B/16": MixerConfig(16, 12, 768, 384, 3072),
    "L/32": MixerConfig(32, 24, 1024, 512, 4096),
    "L/16": MixerConfig(16, 24, 1024, 512, 4096),
    "H/14": MixerConfig(14, 32, 1280, 640, 5120),
}


class Mlp(nn.Module):
    def __init__(self, width: int, hidden_width: int, dropout: float) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden_width)
        self.fc2 = nn.Linear(hidden_width, width)
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        x = self._apply_dropout(functional.gelu(self.fc1(x)))
        return self._apply_dropout(self.fc2(x))

    def _apply_dropout(self, x: Tensor) -> Tensor:
        return functional.dropout(x, self.dropout) if self.training and self.dropout else x


class MixerBlock(nn.Module):
    def __init__(self, config: MixerConfig) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.width, config.norm_eps)
        self.mlp_tokens = Mlp(config.patch_count, config.token_mlp, config.dropout)
        self.norm2 = nn.LayerNorm(config.width, config.norm_eps)
        self.mlp_channels = Mlp(config.width, config.channel_mlp, config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mlp_tokens(self.norm1(x).transpose(1, 2)).transpose(1, 2)
        mixed: Tensor = x + self.mlp_channels(self.norm2(x))
        return mixed


class MlpMixer(nn.Module):
    def __init__(self, config: MixerConfig) -> None:
        super().__init__()
        self.config = config
        self.stem = PatchEmbedding(
            config.image_size,
            patch_size=config.patch_size,
            channels=config.channels,
            width=config.width,
            norm_eps=config.norm_eps if config.stem_norm else None,
        )
        self.blocks = nn.Sequential(*(MixerBlock(config) for _ in range(config.depth)))
        self.norm = nn.LayerNorm(config.width, config.norm_eps)
        self.head = nn.Linear(config.width, config.num_classes)

    def compute_embeddings(self, images: Tensor) -> Tensor:
        """Return the mean of the tokens, which is the input of the head."""
        tokens: Tensor = self.norm(self.blocks(self.stem(images)))
        return tokens.mean(dim=1)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.compute_embeddings(images))
        return logits

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())
