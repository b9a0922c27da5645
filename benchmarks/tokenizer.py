"""Time a full-size Wan encoder or decoder beside diffusers', with the same random weights and input.

Errors are relative L2 distances from diffusers' eager float32 result. On a CPU, peak memory is PyTorch's own record of
what a call allocates, its result aside; the tuned path also keeps transformed weights from call to call.
"""

import argparse
import tempfile
import time
from functools import partial

import torch
from oracles import diffusers_decode, diffusers_encode, peak_bytes, random_pixels, relative_error
from timing import DEVICE, PEERS, full_size_vae, peer_vae, print_race, print_setting

import halation
from halation.geometry import parse_size


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=["encode", "decode"], default="encode")
    parser.add_argument("--version", choices=["2.1", "2.2"], default="2.2")
    parser.add_argument("--frames", type=int, default=17)
    parser.add_argument("--size", type=parse_size, default="128x128")
    parser.add_argument("--dtypes", nargs="+", choices=["float32", "bfloat16"], default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--ours", nargs="+", choices=["eager", "jit", "aot"], default=["jit", "aot"])
    parser.add_argument("--memory", action="store_true", help="add each form's peak memory; on a CPU only")
    parser.add_argument("--store", help="a folder that keeps packages and strategies between runs; none by default")
    return parser.parse_args()


def kept_bytes(tokenizer):
    convolutions = tokenizer._tuned._by_strategy.values() if tokenizer and tokenizer._tuned else ()
    weights = (weight for each in convolutions for copy in each._by_layout.values() for weight in copy)
    return sum(weight.numel() * weight.itemsize for weight in weights)


def our_tokenizer(store, folder, form, dtype, args):
    tokenizer = halation.load_tokenizer(folder, dtype, DEVICE)
    if form == "aot":
        return tokenizer.compile_encode(
            [str(args.size)], store, max_frames=1
        )  # Video strategies follow on the first call.
    return tokenizer.compile(output_dir=store) if form == "jit" else tokenizer


@torch.no_grad()
def main():
    args = arguments()
    vae, theirs = full_size_vae(args.version), diffusers_encode if args.work == "encode" else diffusers_decode
    source = random_pixels(1, args.frames, args.size.height, args.size.width).to(DEVICE)
    if args.work == "decode":
        source = diffusers_encode(vae, source)
    exact = theirs(vae, source)

    with tempfile.TemporaryDirectory() as folder:
        vae.save_pretrained(folder)
        setattr(vae, "decoder" if args.work == "encode" else "encoder", torch.nn.Identity())  # spares each form a copy
        for dtype in (getattr(torch, name) for name in args.dtypes):
            forms = {f"diffusers {form}": partial(theirs, peer_vae(vae, form, dtype)) for form in args.peers}
            ours = {
                f"halation {form}": our_tokenizer(args.store or folder, folder, form, dtype, args) for form in args.ours
            }
            forms |= {name: getattr(tokenizer, args.work) for name, tokenizer in ours.items()}
            forms = {name: partial(work, source.to(dtype)) for name, work in forms.items()}
            columns = {"Error": {}, "First call, s": {}}
            for name, work in forms.items():
                start = time.perf_counter()
                columns["Error"][name] = f"{relative_error(work(), exact):.1e}"
                columns["First call, s"][name] = f"{time.perf_counter() - start:.0f}"
            if args.memory:
                columns["Peak, MiB"] = {name: f"{peak_bytes(work) / 2**20:.0f}" for name, work in forms.items()}
                columns["Kept, MiB"] = {name: f"{kept_bytes(ours.get(name)) / 2**20:.0f}" for name in forms}
            assert not any(tokenizer.fallbacks for tokenizer in ours.values())
            print_setting(f"Wan {args.version}, {args.work} {args.frames} frames of {args.size}", dtype)
            print_race(forms, args.rounds, columns)


if __name__ == "__main__":
    main()
