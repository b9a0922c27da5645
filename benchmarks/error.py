"""The tuned path's worst-case error beside diffusers', as relative L2 distances from diffusers in float32.

Every conv takes the strategy with the most rounding, whether or not it would be the fastest here. bfloat16 convs are
computed as hardware does them, with sums in float32, so the figures do not depend on this CPU's instructions.
"""

import argparse
import tempfile
from functools import partial

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from oracles import WideAccumulation, diffusers_decode, diffusers_encode, random_pixels, relative_error
from timing import full_size_vae, peer_vae

import halation
from halation.data.pixels import to_pixels
from halation.geometry import parse_size
from halation.tokenizer import WanTokenizer
from halation.tokenizer.tuned.kernels import TunedKernels


def tuned(folder, vae, dtype, scratch):
    layers = halation.load_tokenizer(folder).vae.to(dtype)
    return WanTokenizer(layers, vae.config.latents_mean, vae.config.latents_std, dtype, "").compile(output_dir=scratch)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", help="a folder in diffusers' layout, or 2.1 or 2.2 for full-size random weights")
    parser.add_argument("--clips", nargs="+", help="video files; noise by default")
    parser.add_argument("--size", type=parse_size, default="64x64")
    parser.add_argument("--frames", type=int, default=17)
    args = parser.parse_args()
    TunedKernels._fastest = lambda self, x, conv, options: options[-1]

    pixels = random_pixels(1, args.frames, args.size.height, args.size.width)
    if args.clips:
        clips = [halation.read_clip(path, max_frames=args.frames, size=args.size) for path in args.clips]
        pixels = to_pixels(torch.from_numpy(np.stack(clips)))
    with tempfile.TemporaryDirectory() as scratch, torch.compiler.set_stance("force_eager"):
        folder = args.tokenizer
        if folder in ("2.1", "2.2"):
            full_size_vae(folder).save_pretrained(folder := f"{scratch}/vae")
        vae = AutoencoderKLWan.from_pretrained(folder, low_cpu_mem_usage=False)
        narrow = peer_vae(vae, "eager", torch.bfloat16)
        latents = diffusers_encode(vae, pixels)
        print("| Work | float32 | bfloat16 | diffusers' bfloat16 | Ratio |\n|---|---|---|---|---|")
        for name, work, theirs, source in [
            ("Video encode", "encode", diffusers_encode, pixels),
            ("Image encode", "encode", diffusers_encode, pixels[:, :, :1]),
            ("Video decode", "decode", diffusers_decode, latents),
        ]:
            error = partial(relative_error, expected=theirs(vae, source))
            wide = error(getattr(tuned(folder, vae, torch.float32, scratch), work)(source))
            with WideAccumulation():
                ours = error(getattr(tuned(folder, vae, torch.bfloat16, scratch), work)(source.bfloat16()))
                peer = error(theirs(narrow, source.bfloat16()))
            print(f"| {name} | {wide:.1e} | {ours:.2e} | {peer:.2e} | {ours / peer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
