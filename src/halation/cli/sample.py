from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from halation.cli.options import CfgScale, Ema, MovedBase, MovedTokenizer, NumSteps
from halation.errors import first_few
from halation.limits import MAX_FPS, MAX_NUM, MAX_SEED, MAX_STEPS, MAX_STREAMED_FRAMES, MAX_STRENGTH
from halation.terminal import is_first_rank

_TASKS = (
    "text_to_image, text_to_video, image_to_video, first_last_frame_to_video, forward_dynamics, inverse_dynamics, "
    "policy or actions_only"
)


def sample(
    run: Annotated[Path, Argument(help="A run folder or an export.")],
    out: Annotated[Path, Option(help="For <class id>_<k>, <k> or <prompt number>_<k>, as .png, .mp4 or .json.")],
    class_ids: Annotated[str | None, Option(help="For a model of classes, such as 0,1. All by default.")] = None,
    prompt: Annotated[list[str] | None, Option(help="For a model of text, as are the next nine. Repeatable.")] = None,
    negative_prompt: Annotated[
        str | None, Option(help="What guidance leads away from. By default a Wan variant's own, or else empty.")
    ] = None,
    task: Annotated[str | None, Option(help=f"{_TASKS}. By default, what the other options imply.")] = None,
    source: Annotated[Path | None, Option("--input", help="A picture or video that gives the known frames.")] = None,
    last_frame: Annotated[Path | None, Option(help="The picture that the clip ends in, for Wan 2.1 FLF2V.")] = None,
    actions: Annotated[Path | None, Option(help="A JSON file of actions, for forward dynamics.")] = None,
    state: Annotated[Path | None, Option(help="A JSON file that maps a robot's state columns to values.")] = None,
    size: Annotated[str | None, Option(help="WIDTHxHEIGHT. This and the next two default to the data's.")] = None,
    frames: Annotated[int | None, Option(min=1, max=MAX_STREAMED_FRAMES, help="4n+1.")] = None,
    fps: Annotated[float | None, Option(max=MAX_FPS, help="Frames a second.")] = None,
    num: Annotated[
        int | None, Option(min=1, max=MAX_NUM, help="By default 4 for each class, or 1 for each prompt.")
    ] = None,
    cfg_scale: CfgScale = None,
    num_steps: NumSteps = None,
    solver: Annotated[
        str | None, Option(help="euler or unipc. By default unipc for a Wan variant, or else euler.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=MAX_SEED, help="With its k and class, this fixes a sample's noise.")] = 0,
    ema: Ema = True,
    tokenizer: MovedTokenizer = None,
    base: MovedBase = None,
    step: Annotated[
        int | None, Option(min=0, max=MAX_STEPS, help="A kept checkpoint's step. The newest by default.")
    ] = None,
    lora_strength: Annotated[
        float | None, Option(max=MAX_STRENGTH, help="Scales the adapter: 0 for the base alone, 1 by default.")
    ] = None,
    compile_tokenizer: Annotated[
        bool, Option("--compile-tokenizer", help="Decode on the tuned path, which is compiled on its first use.")
    ] = False,
) -> None:
    """Write pictures, video or actions from a run or an export. Under torchrun the model is sharded."""
    from halation.jobs.sample import sample_run

    wanted = {"class_ids": class_ids, "prompt": prompt or None, "negative_prompt": negative_prompt, "task": task}
    request = {
        "input": source,
        "last_frame": last_frame,
        "actions": actions,
        "state": state,
        "size": size,
        "frames": frames,
        "fps": fps,
    }
    sampler = {"num": num, "cfg_scale": cfg_scale, "num_steps": num_steps, "solver": solver, "seed": seed}
    options = wanted | request | sampler | {"lora_strength": lora_strength, "compile_tokenizer": compile_tokenizer}
    written = sample_run(run, out.expanduser(), ema, tokenizer, base, step, **options)
    if is_first_rank():
        names = [path.name for path in written]
        has_only_pictures = not prompt and all(name.endswith(".png") for name in names)
        print(f"Wrote {f'{len(names)} pictures' if has_only_pictures else first_few(names, 20)} to {out}")
