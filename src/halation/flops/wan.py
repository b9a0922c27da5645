"""FLOPs of a training step of Wan's transformer, whole or through low-rank adapters."""

from dataclasses import dataclass
from functools import lru_cache

from halation.flops.work import Work

TEXT_TOKENS = 512  # Every prompt is padded to this, and the padding is attended to.


@dataclass(frozen=True)
class WanShape:
    width: int
    depth: int
    ffn_width: int
    text_width: int
    time_features: int
    patch_features: int
    lora_rank: int = 0  # Above 0, nothing is trained but the adapters of `adapted`.
    adapted: frozenset[str] = frozenset()  # linear layers, under diffusers' names


class _Tally:
    """A product's backward pass repeats it once for each factor that needs a gradient.

    The flags that go in and come out say whether a value needs one.
    """

    def __init__(self, shape: WanShape) -> None:
        self.shape, self.forward, self.backward = shape, 0, 0

    def product(self, multiply_adds: int, left: bool, right: bool) -> bool:
        self.forward += 2 * multiply_adds
        self.backward += 2 * multiply_adds * (left + right)
        return left or right

    def linear(self, rows: int, inputs: int, outputs: int, x: bool, name: str = "") -> bool:
        rank = self.shape.lora_rank
        y = self.product(rows * inputs * outputs, x, not rank)
        if name in self.shape.adapted:
            return self.product(rows * rank * outputs, self.product(rows * inputs * rank, x, True), True)
        return y

    def attention(self, name: str, tokens: int, x: bool, keys: int, context: bool) -> bool:
        width = self.shape.width
        query = self.linear(tokens, width, width, x, f"{name}.to_q")
        key, value = (self.linear(keys, width, width, context, f"{name}.{part}") for part in ("to_k", "to_v"))
        scores = self.product(tokens * keys * width, query, key)
        return self.linear(tokens, width, width, self.product(tokens * keys * width, scores, value), f"{name}.to_out.0")

    def block(self, name: str, tokens: int, x: bool, text: bool) -> bool:
        width, ffn_width = self.shape.width, self.shape.ffn_width
        x = self.attention(f"{name}.attn1", tokens, x, tokens, x)
        x = self.attention(f"{name}.attn2", tokens, x, TEXT_TOKENS, text)
        x = self.linear(tokens, width, ffn_width, x, f"{name}.ffn.net.0.proj")
        return self.linear(tokens, ffn_width, width, x, f"{name}.ffn.net.2")


@lru_cache(maxsize=1024)
def compute_wan_work(
    shape: WanShape, samples: int, tokens: int, per_token_time: bool = False, recompute_blocks: bool = False
) -> Work:
    """`tokens` are those of one sample."""
    tally, width, times, recomputed = _Tally(shape), shape.width, tokens if per_token_time else 1, 0
    time = tally.linear(times, width, width, tally.linear(times, shape.time_features, width, False))
    tally.linear(times, width, 6 * width, time)
    text = tally.linear(TEXT_TOKENS, width, width, tally.linear(TEXT_TOKENS, shape.text_width, width, False))
    x = tally.linear(tokens, shape.patch_features, width, False)
    for index in range(shape.depth):
        before = tally.forward
        x = tally.block(f"blocks.{index}", tokens, x, text)
        recomputed += tally.forward - before if recompute_blocks and x else 0
    tally.linear(tokens, width, shape.patch_features, x)
    return Work(
        tokens=samples * tokens,
        forward_flops=samples * tally.forward,
        backward_flops=samples * tally.backward,
        recomputed_flops=samples * recomputed,
    )
