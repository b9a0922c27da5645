import sys
from pathlib import Path
from typing import Annotated

from typer import Option


def demo(
    out: Annotated[Path | None, Option(help="The run folder: runs/demo, or runs/video-demo.")] = None,
    video: Annotated[bool, Option("--video", help="Train a causal Wan on moving digits, and stream a clip.")] = False,
) -> None:
    """Fit a tokenizer and train a DiT on handwritten digits, with no download."""
    out = out or Path("runs/video-demo" if video else "runs/demo")
    sample = f"{sys.executable} -m halation sample {out} --out {out / 'more'}"
    if video:
        from halation.jobs.video_demo.job import run_video_demo

        print(f"The streamed clip is at {run_video_demo(out.expanduser())}")
        print(f'For more: {sample} --prompt "a seven moves up [2.1s] a seven moves right" --frames 33 --num-steps 4')
        return
    from halation.jobs.demo import run_demo

    print(f"The sample grid is at {run_demo(out.expanduser())}")
    print(f"For more digits: {sample}")
