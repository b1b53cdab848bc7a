"""An MLP-Mixer built from `nn.Sequential`, whose state dict keys match those of two tutorials."""

import torch
from torch import nn

from testkit.oracles import randomize_weights

# The attribute names of the stem, the token mixer, the channel mixer and the final norm.
CSDN_LAYER_NAMES = ("to_embedding", "token_mixer", "channel_mixer", "layer_normal")
RISHIKKSH_LAYER_NAMES = ("to_patch_embedding", "token_mix", "channel_mix", "layer_norm")


class Transpose(nn.Module):
    def forward(self, x):
        return x.flatten(2).transpose(1, 2)


class FeedForward(nn.Module):
    def __init__(self, width, hidden_width):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(width, hidden_width), nn.GELU(), nn.Dropout(), nn.Linear(hidden_width, width)
        )

    def forward(self, x):
        return self.net(x)


class TutorialMixer(nn.Module):
    def __init__(self, layer_names, width=32):
        super().__init__()
        torch.manual_seed(0)
        self.stem_name, token_mixer_name, channel_mixer_name, self.norm_name = layer_names
        self.add_module(self.stem_name, nn.Sequential(nn.Conv2d(3, width, 16, 16), Transpose()))
        self.mixer_blocks = nn.ModuleList([nn.ModuleDict(), nn.ModuleDict()])
        for block in self.mixer_blocks:
            block[token_mixer_name] = nn.Sequential(
                nn.LayerNorm(width), Transpose(), FeedForward(196, 24), Transpose()
            )
            block[channel_mixer_name] = nn.Sequential(nn.LayerNorm(width), FeedForward(width, 48))
        self.add_module(self.norm_name, nn.LayerNorm(width))
        self.mlp_head = nn.Sequential(nn.Linear(width, 12))
        randomize_weights(self, self.mlp_head[0])

    def forward(self, x):
        x = getattr(self, self.stem_name)(x)
        for block in self.mixer_blocks:
            for branch in block.values():
                x = x + branch(x)
        return self.mlp_head(getattr(self, self.norm_name)(x).mean(dim=1))
