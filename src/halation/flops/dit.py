"""FLOPs of a DiT's training step."""

from dataclasses import dataclass

from halation.flops.work import Work

TIME_FEATURES = 256
MLP_RATIO = 4


@dataclass(frozen=True)
class DiTShape:
    hidden_size: int
    depth: int
    num_heads: int
    patch_size: int
    latent_channels: int
    latent_height: int
    latent_width: int
    num_classes: int

    @property
    def tokens(self) -> int:
        return self.latent_height * self.latent_width // self.patch_size**2

    @property
    def patch_features(self) -> int:
        return self.latent_channels * self.patch_size**2


def compute_dit_work(shape: DiTShape, samples: int, recompute_blocks: bool = False) -> Work:
    width, tokens = shape.hidden_size, shape.tokens
    modulation = 6 * width**2
    block = modulation + tokens * (4 * width**2 + 2 * tokens * width + 2 * MLP_RATIO * width**2)
    embeddings = (tokens * shape.patch_features + TIME_FEATURES) * width
    time_mlp_and_head = width**2 + 2 * width**2 + tokens * width * shape.patch_features
    forward = embeddings + shape.depth * block + time_mlp_and_head
    return Work(
        tokens=samples * tokens,
        forward_flops=2 * samples * forward,
        backward_flops=2 * samples * (2 * forward - embeddings),  # The inputs need no gradient.
        recomputed_flops=2 * samples * shape.depth * block if recompute_blocks else 0,
    )
