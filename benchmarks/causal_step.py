"""Time a teacher-forced step of a block-causal Wan beside diffusers' blocks under a dense mask.

A step is the forward and the backward pass of one clip in 8 blocks, with all weights trained and a text of 512 tokens.
The weights are random. The peer runs eagerly and with its blocks compiled; both sides multiply matrices alike.
"""

import argparse
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from causal_oracle import dense_teacher_forced, frame_mask
from diffusers import WanTransformer3DModel
from race import Entry, race
from standings import print_races
from timing import DEFAULT_DTYPE, DEVICE, DTYPES, autocast, favour_peer
from turns import Schedule

from halation.models import CausalWan, linear

BLOCKS = 8


class Case(NamedTuple):
    heads: int  # of 128 features
    layers: int
    frames: int  # latent, as are the sides
    height: int
    width: int

    def __str__(self):
        tokens = self.frames * self.height * self.width // 4
        return f"{self.layers} layers of width {128 * self.heads}, {tokens:,} tokens a copy"


CASES = [Case(2, 2, 16, 32, 32), Case(6, 2, 16, 32, 32)]


def run(case, dtype, form, turns):
    linear.CONVS_ARE_FASTER = False
    torch.manual_seed(0)
    with DEVICE:
        sizes = {"num_attention_heads": case.heads, "num_layers": case.layers, "ffn_dim": 8960 * case.heads // 12}
        transformer = WanTransformer3DModel(**sizes)
        noisy, clean = torch.randn(2, 1, 16, *case[2:])
        given = noisy, clean, 1000 * torch.rand(1, case.frames), torch.randn(1, 512, transformer.config.text_dim)
    block = case.frames // BLOCKS
    forward = CausalWan(transformer, block).teacher_forced
    if form.startswith("diffusers"):
        favour_peer()
        forward = partial(dense_teacher_forced, transformer, seen=frame_mask(case.frames, block))
    if "compiled" in form:
        transformer.compile_repeated_blocks(dynamic=False)
    for _ in turns:
        with autocast(dtype):
            velocity = forward(*given)
        F.mse_loss(velocity.float(), noisy - clean).backward()
        transformer.zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", choices=DTYPES, default=DEFAULT_DTYPE)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    dtype, forms = getattr(torch, options.dtype), ("diffusers eager", "diffusers compiled", "halation eager")
    entries = [Entry(str(case), form, partial(run, case, dtype, form)) for case in CASES for form in forms]
    print_races(race(entries, Schedule(rounds=options.rounds, calls=1)), dtype)


if __name__ == "__main__":
    main()
