"""Time an OmniMoT training step on a packed, mixed batch, beside the same samples through diffusers one at a time.

A step is the noise, the forward and backward passes, clipping and AdamW, from latents that are already encoded. The
batch has pictures, clips with sound, and robot clips with actions. diffusers gets its sound tokens and its sequence
layouts ready made, and Halation makes them at every step. Then: a step's time as experts are added at a fixed top-k.
"""

import argparse
import statistics
import tempfile
import time

import torch
from mot_oracle import as_diffusers, diffusers_layout, diffusers_velocities
from oracles import diffusers_vae
from timing import DEVICE, print_setting, print_times

from halation import load_tokenizer
from halation.data.batch import DataFacts
from halation.devices import seconds_taken
from halation.geometry import Size
from halation.models.mot import MoTConfig, MoTModel
from halation.parallel.sharding import fill

FPS, ACTION_FPS, COLUMNS, WARM_UP = 8, 15, 8, 2
# Width, height, frames, and what comes with the clip.
SAMPLES = [
    (64, 64, 1, None),
    (128, 128, 1, None),
    (128, 96, 1, None),
    (64, 32, 17, None),
    (128, 64, 17, "sound"),
    (96, 64, 9, "sound"),
    (128, 64, 9, "actions"),
    (64, 64, 17, "actions"),
]


def mixed_batch(count, scale):
    samples, random = [SAMPLES[index % len(SAMPLES)] for index in range(count)], torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=random).to(DEVICE)

    batch = {
        "seeds": list(range(count)),
        "names": [f"sample {index}" for index in range(count)],
        "captions": [
            "A red ball rolls across a wooden table, and stops."[: 20 + 7 * index % 31] for index in range(count)
        ],
        "fps": [FPS if frames > 1 else 0 for _, _, frames, _ in samples],
        "actions": [
            normal((t - 1) * ACTION_FPS // FPS, COLUMNS) if has == "actions" else None for *_, t, has in samples
        ],
        "sounds": [0.1 * normal(1, t * 16000 // FPS) if has == "sound" else None for *_, t, has in samples],
    }
    return batch, [normal(16, 1 + t // 4, scale * height // 8, scale * width // 8) for width, height, t, _ in samples]


def build(tokenizer, dtype, **keys):
    columns = {"action_names": list("abcdefgh"), "action_mean": [0] * COLUMNS, "action_std": [1] * COLUMNS}
    facts = DataFacts(Size(64, 64), 17, FPS, has_sound=True, action_fps=ACTION_FPS, **columns)
    model = MoTModel(MoTConfig(sound={"enabled": True}, **keys), facts, tokenizer, dtype)
    fill(model.network.to_empty(device=model.device), model.initial_weights(0))
    return model


def with_update(network, backward):
    parameters = [value for value in network.parameters() if value.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)

    def step():
        backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def our_backward(model, batch, latents, compiled):
    for block in model.network.blocks if compiled else ():
        block.compile()
    return lambda: model.training_step(batch, latents)["sample_losses"].mean().backward()


def peer_step(model, batch, latents, compiled):
    """The samples in the very tasks and prompts that Halation draws for them."""
    theirs, samples = as_diffusers(model.network), []
    if compiled:
        theirs.compile_repeated_blocks(dynamic=True)
    drawn, sigmas, _ = model.draw_samples(batch, latents)
    for clip, (text, parts), sigma in zip(latents, drawn, sigmas.split(1), strict=True):
        clean = {"vision": clip} | {name: parts[name].values for name in parts if name != "vision"}
        if "sound" in clean:
            clean["sound"] = clean["sound"].T
        given_frames = int((~parts["vision"].unknown.view(clip.shape[1], -1).any(1)).sum())
        given = "action" in parts and not parts["action"].unknown.any()
        others = (clean.get("sound"), clean.get("action"), ACTION_FPS, given)
        samples.append((diffusers_layout(theirs, text, clip, FPS, given_frames, *others), clean, sigma.to(DEVICE)))

    def backward():
        for layout, clean, sigma in samples:
            noise = {name: torch.randn_like(value) for name, value in clean.items()}
            noisy = {name: torch.lerp(value, noise[name], sigma) for name, value in clean.items()}
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=model.precision == torch.bfloat16):
                velocities = diffusers_velocities(theirs, layout, noisy, sigma)
            loss = sum((velocities[name].float() - noise[name] + clean[name]).square().mean() for name in clean)
            (loss / len(samples)).backward()

    return with_update(theirs, backward)


def race(forms, args):
    def seconds(work):
        if not args.cpu_time:
            return seconds_taken(work, DEVICE)
        start = time.process_time()
        work()
        return time.process_time() - start

    rounds = [{name: seconds(work) for name, work in forms.items()} for _ in range(WARM_UP + args.rounds)]
    return {name: [times[name] for times in rounds[WARM_UP:]] for name in forms}


def against_diffusers(tokenizer, batch, latents, dtype, args):
    forms = {}
    for form in args.peers:
        forms[f"diffusers {form}"] = peer_step(
            build(tokenizer, dtype, **args.model), batch, latents, form == "compiled"
        )
    for form in args.forms:
        model = build(tokenizer, dtype, **args.model)
        forms[f"halation {form}"] = with_update(model.network, our_backward(model, batch, latents, form == "compiled"))
    work, shape = model.training_step(batch, latents)["work"], model.shape
    sizes = f"width {shape.hidden_size}, {shape.num_hidden_layers} layers, {len(latents)} samples, {work.tokens} tokens"
    print_setting(f"An OmniMoT training step: {sizes}", dtype)
    print_times(race(forms, args), {})


def against_experts(tokenizer, batch, latents, dtype, args):
    def passes(experts, active):
        model = build(tokenizer, dtype, num_experts=experts, num_experts_per_tok=active, **args.model)
        backward = our_backward(model, batch, latents, compiled=False)
        return lambda: (backward(), model.zero_grad())

    cases = [(experts, 2) for experts in args.experts] + [(max(args.experts), min(max(args.experts), 8))]
    times = race({case: passes(*case) for case in cases}, args)
    medians = {case: statistics.median(seconds) for case, seconds in times.items()}
    print("\nForward and backward passes, by experts\n\n| Experts | Active | Median, s | Against the first |")
    print("| --- | --- | --- | --- |")
    for (experts, active), seconds in medians.items():
        print(f"| {experts} | {active} | {seconds:.3f} | {seconds / medians[cases[0]]:.2f}x |")


def main():
    parser, forms = argparse.ArgumentParser(description=__doc__), ["eager", "compiled"]
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--scale", type=int, default=1, help="multiplies each side of every sample")
    parser.add_argument("--preset", default="small")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--forms", nargs="+", choices=forms, default=forms)
    parser.add_argument("--peers", nargs="+", choices=forms, default=forms)
    parser.add_argument("--experts", nargs="*", type=int, default=[4, 16, 64])
    parser.add_argument("--cpu-time", action="store_true", help="the process's CPU time, for a busy machine")
    args = parser.parse_args()
    args.model = {"preset": args.preset, "num_hidden_layers": args.layers}
    with tempfile.TemporaryDirectory() as folder:
        diffusers_vae("2.1", width=4, channels=16).save_pretrained(folder)
        tokenizer = load_tokenizer(folder, device=DEVICE)
    setting = (tokenizer, *mixed_batch(args.samples, args.scale), getattr(torch, args.dtype), args)
    against_diffusers(*setting)
    if args.experts:
        against_experts(*setting)


if __name__ == "__main__":
    main()
