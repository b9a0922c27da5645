"""Time one rank against several, by the ring and by the halo: a full-size Wan encoder with random weights, in float32.

Each rank is a CPU process with one thread, and the forms take turns. Errors are relative L2 distances from one rank.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from oracles import diffusers_vae, random_pixels, relative_error

import halation
from halation.geometry import WAN21, WAN22, parse_size
from halation.tokenizer.parallel import ParallelEncoder


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--latents", type=int, default=64)
    parser.add_argument("--version", choices=["2.1", "2.2"], default="2.2")
    parser.add_argument("--width", type=int, help="of the first stage; Wan's own by default")
    parser.add_argument("--size", type=parse_size, default="128x128")
    parser.add_argument("--form", choices=["eager", "jit", "aot"], default="aot")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--store", help="a folder that keeps packages and strategies between runs; none by default")
    return parser.parse_args()


def load(folder, args):
    tokenizer, store = halation.load_tokenizer(folder / "vae"), args.store or folder
    if args.form == "aot":
        return tokenizer.compile_encode([str(args.size)], store, max_frames=1)  # Video strategies follow on first use.
    return tokenizer.compile(output_dir=store) if args.form == "jit" else tokenizer


def timed(work):
    """The time until the last rank is done, and this rank's result."""
    dist.barrier()
    start = time.perf_counter()
    result = work()
    dist.barrier()
    return time.perf_counter() - start, result


def run_rank(rank, folder, args):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=args.ranks)
    tokenizer = load(folder, args)
    pixels = random_pixels(1, tokenizer.get_pixel_num_frames(args.latents), args.size.height, args.size.width)
    encoders = {"one rank": ParallelEncoder(tokenizer, None)}
    encoders |= {mode: ParallelEncoder(tokenizer, dist.group.WORLD, mode) for mode in ("ring", "halo")}

    # A short clip with the same last round meets the same shapes, so no strategy is chosen under the clock.
    period = 16 * args.ranks
    for encoder in encoders.values():
        encoder.encode_whole(pixels[:, :, : 1 + period + (pixels.shape[2] - 1) % period])

    times, results = {name: [] for name in encoders}, {}
    for _ in range(args.rounds):
        for name, encoder in encoders.items():
            rests = rank > 0 and name == "one rank"
            seconds, results[name] = timed((lambda: None) if rests else partial(encoder.encode_whole, pixels))
            times[name].append(seconds)
    flops = torch.tensor([result.flops + result.repeated_flops if result else 0 for result in results.values()])
    dist.all_reduce(flops, dist.ReduceOp.MAX)
    assert not tokenizer.fallbacks
    if rank == 0:
        report(times, results, flops.tolist(), args)
    dist.destroy_process_group()


def report(times, results, busiest_flops, args):
    cpu = f"{torch.cpu.get_capabilities()['cpu_name']} ({torch.backends.cpu.get_cpu_capability()})"
    width = f" at width {args.width}" if args.width else ""
    print(f"\nWan {args.version}{width}, {args.form}, {args.latents} latents of {args.size} on {args.ranks} ranks")
    print(f"{cpu}, one thread a rank; torch {torch.__version__}\n")
    alone, one = statistics.median(times["one rank"]), results["one rank"]
    rows = [["Form", "Median, s", "Range, s", "Speed-up", "Busiest rank's share of the FLOPs", "Error"], ["---"] * 6]
    for (name, seconds), flops in zip(times.items(), busiest_flops, strict=True):
        median, error = statistics.median(seconds), relative_error(results[name].latents, one.latents)
        timing = [f"{median:.2f}", f"{min(seconds):.2f}-{max(seconds):.2f}", f"{alone / median:.2f}x"]
        rows.append([name, *timing, f"{flops / one.flops:.0%}", f"{error:.1e}"])
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n", flush=True)


def main():
    args = arguments()
    shape = {"2.1": WAN21, "2.2": WAN22}[args.version]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # The decoder does not run, so a narrow one spares each rank its weights.
        vae = diffusers_vae(args.version, args.width or shape.width, shape.latent_channels, decoder_base_dim=12)
        vae.save_pretrained(folder / "vae")
        del vae
        torch.multiprocessing.spawn(run_rank, (folder, args), nprocs=args.ranks)


if __name__ == "__main__":
    main()
