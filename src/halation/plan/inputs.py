"""Read the config and the dataset for a plan, with stated assumptions for what is not there yet."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from omegaconf import OmegaConf

from halation.config_file import read_config
from halation.data.batch import Cost
from halation.data.dataset import Dataset
from halation.data.episodes import episode_sample
from halation.data.records import Camera, Episode, Record, RobotSchema
from halation.data.samples import Sample
from halation.data.scan import Scan, Scanned
from halation.data.sources import DataSource
from halation.geometry import parse_resolutions
from halation.media import Probe, Source
from halation.parallel.world import World
from halation.run.config import Config
from halation.run.data import open_data
from halation.run.reading import load_config
from halation.training.run_folder import RunFolder

UNSET = "(unset)"  # for a path that the config leaves open

_CLASSES = 1000
_FPS = 24.0
_ROBOT_VALUES = 8  # in a column
_CAPTION = "A person in a red coat walks a dog along a wet street at dusk, while the camera follows from behind."


class Drawn(NamedTuple):
    sample: Sample
    seed: int
    cost: Cost


Pack = list[Drawn]  # a micro-batch


def tokens_of(samples: Pack) -> int:
    return sum(drawn.cost.tokens for drawn in samples)


def cost_of(samples: Pack) -> int:
    return sum(drawn.cost.flops for drawn in samples)


def pixel_bytes(samples: Pack) -> int:
    return sum(3 * 4 * drawn.sample.frames * math.prod(drawn.sample.size) for drawn in samples)  # RGB in float32


def load_open_config(source: Path | Mapping[str, Any], overrides: Iterable[str]) -> Config:
    """Load a config in which the paths of the run folder, the data and the tokenizer may be missing."""
    tree: Any = OmegaConf.to_container(read_config(source)) if isinstance(source, Path) else source
    overrides = list(overrides)

    def is_given(key: str) -> bool:
        section, name = key.split(".")
        value = tree[section].get(name) if isinstance(tree.get(section), Mapping) else None
        return value not in (None, "???") or any(override.startswith(f"{key}=") for override in overrides)

    has_own_tokenizer = is_given("model.pretrained") or is_given("model.variant")
    keys = [
        "job.path_local",
        *([] if is_given("data.sources") else ["data.path"]),
        *([] if has_own_tokenizer else ["tokenizer.path"]),
    ]
    return load_config(source, [*(f"{key}={UNSET}" for key in keys if not is_given(key)), *overrides])


def find_dataset(config: Config, sources: list[DataSource]) -> tuple[Dataset, str | None]:
    """Return the data, or if it is absent one full-length sample for each bucket, and what was assumed."""
    data, needs = config.data, config.model.data_needs()
    path = next((source.path for source in sources if not source.path.exists()), None)
    if path is None:
        return open_data(config, RunFolder(Path(config.job.path_local)), None, World(), sources), None
    columns = needs.action_columns or _ROBOT_VALUES * bool(sources[0].framing.chunking)
    fps, has_sound, has_actions = data.fps or _FPS, needs.sound, columns > 0
    widths = dict.fromkeys(data.robot.state, _ROBOT_VALUES)
    state = [f"{name}[{place}]" for name in widths for place in range(_ROBOT_VALUES)]
    robot = RobotSchema(
        data.robot.cameras or ["a camera"], widths, state, [None] * columns, [], [None] * len(state), [0] * len(state)
    )
    samples = []
    for origin, (source, stated) in enumerate(zip(sources, data.listed, strict=True)):
        frames = stated.frames or data.frames
        rows = (np.zeros((frames, width), np.float32) for width in (columns, len(robot.state_names)))
        others = tuple(Camera(Source(name), 0.0) for name in robot.cameras[1:])
        episode = Episode("an episode", 0.0, fps, next(rows), next(rows), others) if has_actions else None
        for size in parse_resolutions(str(stated.size or data.size).split(","), source.framing.multiple):
            record = Record(Source("a sample of the config's size"), (_CAPTION,), "0", episode)
            file = Scanned(Probe(*size, frames, frames / fps if frames > 1 else 0.0, has_sound, None), "", None, ())
            if episode and source.framing.chunking:
                samples.append(episode_sample(record, [file] * len(robot.cameras), source.framing, origin))
            else:
                samples.append(Sample(record, file, source.framing, size, frames, frames, origin=origin))
    actions = [f"action {column}" for column in range(columns)]
    dataset = Dataset(sources, "assumed", samples, list(map(str, range(_CLASSES))), actions, [], [], Scan(path))
    dataset.robot = robot

    kind = f"clips of {data.most_frames} frames at {fps:g} fps" if data.most_frames > 1 else "pictures"
    extras = [f"{_CLASSES} classes" if needs.condition == "classes" else f"captions of {len(_CAPTION)} characters"]
    extras += ["sound"] * has_sound + ["an action for each frame"] * has_actions
    reason = "data.path is not set" if path.name == UNSET else f"data.path {path} does not exist"
    sizes = f"spread evenly over the {len(samples)} buckets" if len(samples) > 1 else f"at {samples[0].size}"
    assumed = f"{kind}, {sizes}, with {' and '.join(extras)}, each seen once"
    return dataset, f"{reason}, so the data is taken to be {assumed}."
