"""The FLOPs of a Wan transformer's training step. The count follows the forward pass in its own order."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from halation.flops import Work
from halation.models.checkpointing import Mode

_PATCH_PIXELS = 4


class Training(NamedTuple):
    """What takes gradients, and what is done again for them."""

    base: bool  # whether the network's own weights do
    adapters: bool
    latents: bool
    rank: int
    adapted: Sequence[frozenset[str]]  # the layers with adapters, in each block
    modes: Sequence[Mode]
    in_chunks: bool


class Lengths(NamedTuple):
    """These are of one sample."""

    tokens: int
    timesteps: int
    text: int
    pictures: int
    pairs: int  # of a query and a key in self-attention
    past: int = 0  # the tokens of a clean copy, of which the last block and the head read only the keys and values
    past_pairs: int = 0
    prompts: int = 1


def count_work(sizes: Any, training: Training, lengths: Lengths, samples: int) -> Work:
    """`sizes` is the transformer's config."""
    count, base = _Count(sizes, training, lengths), training.base
    width, image = count.width, sizes.image_dim or 0
    patches, text = (lengths.tokens + lengths.past) * _PATCH_PIXELS, lengths.prompts * lengths.text
    x = count.product(patches * sizes.in_channels * width, training.latents, base)
    count.product(lengths.timesteps * sizes.freq_dim * width + text * sizes.text_dim * width, False, base)
    count.product((7 * lengths.timesteps + text) * width**2, base, base)
    count.product(lengths.pictures * image * (image + width), base, base)
    kinds = Counter[tuple[bool, frozenset[str], Mode, bool]]()
    for place, (adapted, mode) in enumerate(zip(training.adapted, training.modes, strict=True), 1):
        kinds[x, adapted, mode, bool(lengths.past) and place == len(training.modes)] += 1
        x = x or bool(adapted and training.adapters)
    count.product(lengths.tokens * width * _PATCH_PIXELS * (sizes.out_channels or sizes.in_channels), x, base)
    forward, backward, repeated = count.forward, count.backward, 0
    for (needs, adapted, mode, is_last), copies in kinds.items():
        block = _Count(sizes, training, lengths, adapted)
        repeated += copies * block.block(needs, mode, is_last)
        forward, backward = forward + copies * block.forward, backward + copies * block.backward
    each = 2 * samples
    return Work(samples * lengths.tokens, each * forward, each * backward, recomputed_flops=each * repeated)


class _Count:
    """It adds up multiply-adds. Each bool says whether a tensor needs a gradient."""

    def __init__(self, sizes: Any, training: Training, lengths: Lengths, adapted: frozenset[str] = frozenset()) -> None:
        self.width, self._inner = sizes.num_attention_heads * sizes.attention_head_dim, sizes.ffn_dim
        self._training, self._lengths, self._adapted = training, lengths, adapted
        self.forward = self.backward = 0

    def product(self, multiplies: int, left: bool, right: bool) -> bool:
        self.forward += multiplies
        self.backward += multiplies * (left + right)
        return left or right

    def block(self, x: bool, mode: Mode, is_last: bool) -> int:
        """Count a block, and return what it repeats."""
        lengths, base, inner = self._lengths, self._training.base, self._inner
        tokens, pairs = (
            lengths.tokens + lengths.past * (not is_last),
            lengths.pairs + lengths.past_pairs * (not is_last),
        )
        text, pictures = (lengths.text, lengths.pictures) if tokens else (0, 0)
        heads = [self._linear(f"attn1.to_{part}", lengths.tokens + lengths.past, x) for part in "kv"]
        heads.insert(0, self._linear("attn1.to_q", tokens, x))
        before = self.forward
        mixed = self._attend(pairs, *heads)
        attention = self.forward - before
        of_text = [self._linear(f"attn2.to_{part}", lengths.prompts * text, base) for part in "kv"]
        of_pictures = [self._linear(f"attn2.add_{part}_proj", pictures, base) for part in "kv"]
        context = self.forward - before - attention
        x |= self._linear("attn1.to_out.0", tokens, mixed)
        query = self._linear("attn2.to_q", tokens, x)
        seen = self._attend(tokens * text, query, *of_text) | self._attend(tokens * pictures, query, *of_pictures)
        x |= self._linear("attn2.to_out.0", tokens, seen)
        x |= self._linear("ffn.net.2", tokens, self._linear("ffn.net.0.proj", tokens, x, outputs=inner), inputs=inner)
        after = self.forward - before - attention - context
        # Only the gradient of a trained gate reads the last layer's result.
        unread = 0 if base else self.width * (inner + self._training.rank * ("ffn.net.2" in self._adapted))
        repeated = {"full": before + attention + context, "attention": before * mixed + context}.get(mode, 0)
        runs_again = mode in ("full", "attention")
        if self._training.in_chunks:  # Each chunk runs again by itself, and a checkpoint stops before the last ones.
            of_past = after * (tokens - lengths.tokens) // max(tokens, 1)
            return x * (repeated + before + after - tokens * unread + of_past * runs_again)
        return x * (repeated + (after - lengths.tokens * unread) * runs_again)

    def _linear(self, name: str, rows: int, x: bool, inputs: int = 0, outputs: int = 0) -> bool:
        inputs, outputs, (base, adapters, _, rank, *_) = inputs or self.width, outputs or self.width, self._training
        y = self.product(rows * inputs * outputs, x, base)
        if name not in self._adapted:
            return y
        return self.product(rows * rank * outputs, self.product(rows * inputs * rank, x, adapters), adapters)

    def _attend(self, pairs: int, query: bool, key: bool, value: bool) -> bool:
        multiplies = pairs * self.width
        return self.product(multiplies, self.product(multiplies, query, key), value)
