"""The DiT network: patches with fixed positions, through blocks that time and class modulate (adaLN-Zero)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halation.flops.dit import MLP_RATIO, TIME_FEATURES, DiTShape


def sinusoids(positions: Tensor, features: int) -> tuple[Tensor, Tensor]:
    """Sines and cosines, each [N, features / 2], at periods from 2 pi to 10,000 times that."""
    frequencies = 10_000 ** -(torch.arange(features // 2, device=positions.device) / (features // 2))
    angles = positions[:, None] * frequencies
    return angles.sin(), angles.cos()


def grid_positions(rows: int, columns: int, features: int) -> Tensor:
    """[rows * columns, features]: half for the column, half for the row."""
    row, column = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    return torch.cat([*sinusoids(column.flatten(), features // 2), *sinusoids(row.flatten(), features // 2)], dim=1)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if not query.is_cpu or query.dtype != torch.bfloat16:
        return F.scaled_dot_product_attention(query, key, value)
    # At these lengths the CPU's bfloat16 kernel is slower than its float32 one.
    with torch.autocast("cpu", enabled=False):
        return F.scaled_dot_product_attention(query.float(), key.float(), value.float())


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_in = nn.Linear(width, MLP_RATIO * width)
        self.mlp_out = nn.Linear(MLP_RATIO * width, width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        """Tokens [B,N,D] and their condition [B,1,D]."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition).chunk(6, dim=-1)
        qkv = self.qkv(modulate(x, shift, scale)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + gate * self.attention_out(attend(*qkv.unbind()).transpose(1, 2).flatten(2))
        hidden = F.gelu(self.mlp_in(modulate(x, mlp_shift, mlp_scale)), approximate="tanh")
        return x + mlp_gate * self.mlp_out(hidden)


class DiT(nn.Module):
    positions: Tensor

    def __init__(self, shape: DiTShape) -> None:
        super().__init__()
        width, patch = shape.hidden_size, shape.patch_size
        self.shape = shape
        self.grid = (shape.latent_height // patch, shape.latent_width // patch)
        self.patch_in = nn.Linear(shape.patch_features, width)
        self.time_in = nn.Linear(TIME_FEATURES, width)
        self.time_out = nn.Linear(width, width)
        self.classes = nn.Embedding(shape.num_classes + 1, width)  # The last is the null class.
        self.blocks = nn.ModuleList(Block(width, shape.num_heads) for _ in range(shape.depth))
        self.modulation = nn.Linear(width, 2 * width)
        self.patch_out = nn.Linear(width, shape.patch_features)
        self.register_buffer("positions", grid_positions(*self.grid, width), persistent=False)
        self._initialise()

    def _initialise(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("bias") or "modulation" in name or name.startswith("patch_out"):
                nn.init.zeros_(parameter)  # Each block starts as the identity, and the output as zero.
            elif name.startswith(("time_", "classes")):
                nn.init.normal_(parameter, std=0.02)
            else:
                nn.init.xavier_uniform_(parameter)

    def forward(self, latents: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        """The velocity at latents [B,C,H,W], given noise levels [B] in [0, 1] and class ids [B]."""
        (rows, columns), patch = self.grid, self.shape.patch_size
        patches = latents.reshape(len(latents), -1, rows, patch, columns, patch).permute(0, 2, 4, 3, 5, 1)
        x = self.patch_in(patches.flatten(3).flatten(1, 2)) + self.positions
        sines, cosines = sinusoids(1000 * sigma, TIME_FEATURES)
        time = self.time_out(F.silu(self.time_in(torch.cat([cosines, sines], dim=1))))
        condition = F.silu(time + self.classes(labels))[:, None]
        for block in self.blocks:
            x = block(x, condition)
        x = self.patch_out(modulate(x, *self.modulation(condition).chunk(2, dim=-1)))
        return x.reshape(patches.shape).permute(0, 5, 1, 3, 2, 4).reshape(latents.shape)
