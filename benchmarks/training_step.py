"""Time a whole DiT training step, tokenizer included, beside the same step written with diffusers.

Width 192, depth 6, 32 pictures of 64x64, and a Wan 2.1 tokenizer of width 32. Halation's steps are those of a real
`halation.train`, with its data loading, clipping and EMA, and the peers take their turns in a callback between them.
The peers get their pixels ready made and keep no EMA.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import DiTTransformer2DModel
from oracles import diffusers_encode, diffusers_vae, random_pixels
from timing import DEVICE, PEERS, peer_vae, print_setting, print_times

import halation
from halation.callbacks import Callback, CompileTokenizer
from halation.devices import seconds_taken, synchronize
from halation.media import write_png

WIDTH, DEPTH, HEADS, SIZE, BATCH, CLASSES, WARM_UP = 192, 6, 3, 64, 32, 4, 3


def peer_step(vae, form, dtype):
    vae, pixels = peer_vae(vae, form, dtype), random_pixels(BATCH, 1, SIZE, SIZE).to(DEVICE, dtype)
    options = {"in_channels": 16, "num_layers": DEPTH, "sample_size": SIZE // 8, "num_embeds_ada_norm": CLASSES}
    dit = DiTTransformer2DModel(HEADS, WIDTH // HEADS, **options).to(DEVICE)
    if "compiled" in form:
        dit.compile()
    optimizer, labels = torch.optim.AdamW(dit.parameters(), fused=True), torch.arange(BATCH, device=DEVICE) % CLASSES

    def step():
        with torch.no_grad():
            clean = diffusers_encode(vae, pixels)[:, :, 0].float()
        noise, sigma = torch.randn_like(clean), torch.randn(BATCH, device=DEVICE).sigmoid()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            velocity = dit(torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1)), 1000 * sigma, labels).sample
        F.mse_loss(velocity.float(), noise - clean).backward()
        torch.nn.utils.clip_grad_norm_(dit.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


class TakeTurns(Callback):
    def __init__(self, peers):
        self.peers, self.times = peers, {name: [] for name in (*peers, "halation")}

    def on_train_start(self, model, iteration):
        self.resumed = time.perf_counter()

    def on_training_step_end(self, model, data_batch, output_batch, loss, iteration):
        synchronize(DEVICE)
        self.times["halation"].append(time.perf_counter() - self.resumed)
        for name, step in self.peers.items():
            self.times[name].append(seconds_taken(step, DEVICE))
        self.resumed = time.perf_counter()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    args = parser.parse_args()
    dtype, vae = getattr(torch, args.dtype), diffusers_vae("2.1", width=32, channels=16).to(DEVICE)
    turns = TakeTurns({f"diffusers {form}": peer_step(vae, form, dtype) for form in args.peers})

    with tempfile.TemporaryDirectory() as folder:
        vae.save_pretrained(f"{folder}/vae")
        for index, picture in enumerate(torch.randint(256, (BATCH, SIZE, SIZE, 3), dtype=torch.uint8)):
            write_png(Path(folder, "data", str(index % CLASSES), f"{index}.png"), picture.numpy())
        config = {
            "job": {"path_local": f"{folder}/run"},
            "data": {"path": f"{folder}/data", "size": f"{SIZE}x{SIZE}", "global_batch_size": BATCH, "held_out": 0},
            "tokenizer": {"path": f"{folder}/vae", "dtype": args.dtype},
            "model": {"hidden_size": WIDTH, "depth": DEPTH, "num_heads": HEADS},
            "trainer": {"max_iter": WARM_UP + args.rounds, "precision": args.dtype, "compile": True},
        }
        halation.train(config, callbacks=[CompileTokenizer(enabled=True, compile_after_iterations=1), turns])
    print_setting("A DiT training step", dtype)
    print_times({name: seconds[WARM_UP:] for name, seconds in turns.times.items()}, {})


if __name__ == "__main__":
    main()
