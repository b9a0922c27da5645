"""Write samples from a trained model."""

import itertools
import json
import logging
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from halation import files
from halation.data.batch import DataFacts
from halation.data.pixels import to_frames
from halation.media import stream_mp4, write_png
from halation.models.causal.model import BlockCausalModel
from halation.models.causal.stream import BlockStream
from halation.models.denoiser import Denoiser
from halation.models.text_conditioned import Generated
from halation.parallel.world import joined
from halation.run.inference import load_for
from halation.run.out_of_memory import explaining_out_of_memory
from halation.run.sample_options import SampleOptions
from halation.run.saved import Saved, open_saved
from halation.terminal import progress

_LESS_MEMORY = "Ask for a smaller --size or fewer --frames, or shard the model over more GPUs with torchrun."

log = logging.getLogger(__name__)


def sample_run(
    run: Path, out: Path, ema: bool, tokenizer: str | None, base: str | None, step: int | None, **options: Any
) -> list[Path]:
    """Return the files that this rank wrote. Those that had their names are kept in `previous/`."""
    with joined() as world, explaining_out_of_memory(_LESS_MEMORY):
        saved = open_saved(run, tokenizer, base, step)
        (asked := SampleOptions(**options)).check(saved)
        _, samples = load_for(partial(_begin, asked), saved, ema=ema, world=world, lora_strength=asked.lora_strength)
        written, moved = list[Path](), list[Path]()
        try:
            for name, made in samples:
                if world.rank == 0:
                    written += _write(made, saved.facts, out / name, moved)
                elif isinstance(made, BlockStream):
                    deque(made, maxlen=0)  # Every rank of a sharded model takes part in each block.
                del made  # The next one needs the device's memory.
        finally:
            if moved:
                log.warning("Moved %d earlier files of the same names to %s.", len(moved), out / "previous")
        return written


def _begin(asked: SampleOptions, model: Denoiser, saved: Saved) -> Iterator[tuple[str, Generated | BlockStream]]:
    return (asked.streams_of if isinstance(model, BlockCausalModel) else asked.samples_of)(model, saved)


def _frames_of(stream: BlockStream) -> Iterator[np.ndarray]:
    with progress("Streaming", stream.asked.frames) as advance:
        for pixels in stream:
            yield to_frames(pixels)
            for _ in range(pixels.shape[1]):
                advance()


def _write(made: Generated | BlockStream, facts: DataFacts, stem: Path, moved: list[Path]) -> Iterator[Path]:
    def freed(suffix: str) -> Path:
        if (path := stem.with_suffix(suffix)).is_file():
            with files.writing(folder := path.parent / "previous"):
                folder.mkdir(exist_ok=True)
                names = (folder / f"{path.stem}.{number}{suffix}" for number in itertools.count(1))
                moved.append(path.rename(next(name for name in names if not name.exists())))
        return path

    if isinstance(made, BlockStream) and made.asked.frames > 1:
        stream_mp4(path := freed(".mp4"), _frames_of(made), made.asked.fps)
        yield path
        return
    if isinstance(made, BlockStream):
        made = Generated(next(made), None, None, 0.0)
    if made.pixels is not None and made.pixels.shape[1] == 1:
        write_png(path := freed(".png"), to_frames(made.pixels)[0])
        yield path
    elif made.pixels is not None:
        made.write_video(path := freed(".mp4"))
        yield path
    if made.actions is not None:
        content = {"names": facts.action_names, "fps": facts.action_fps, "actions": made.actions.tolist()}
        files.write_text(path := freed(".json"), json.dumps(content) + "\n")
        yield path
