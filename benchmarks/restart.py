"""Time `compile_encode` in a first process and in a second one, each with an empty Inductor cache."""

import argparse
import os
import subprocess
import sys
import tempfile

import torch
from timing import DEVICE, full_size_vae, print_setting

PROCESS = """
import sys, time, torch, halation
folder, device, dtype, resolution = sys.argv[1:]
tokenizer = halation.load_tokenizer(folder, getattr(torch, dtype), device)
start = time.perf_counter()
tokenizer.compile_encode([resolution], folder)
assert tokenizer.fallbacks == 0
print(time.perf_counter() - start)
"""


def seconds_in_a_new_process(*arguments):
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        return float(subprocess.check_output([sys.executable, "-c", PROCESS, *arguments], env=env))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--version", choices=["2.1", "2.2"], default="2.2")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--resolution", default="128x128")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        full_size_vae(args.version).save_pretrained(folder)
        first, second = (seconds_in_a_new_process(folder, DEVICE.type, args.dtype, args.resolution) for _ in range(2))
    print_setting(f"Wan {args.version}, compile_encode for {args.resolution}", getattr(torch, args.dtype))
    print(f"first {first:.1f} s, second {second:.1f} s: {second / first:.3f} of the first")


if __name__ == "__main__":
    main()
