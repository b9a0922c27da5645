"""A run's identity: all that must stay the same for it to be resumed, sampled or exported."""

import json
from pathlib import Path
from typing import Any

from halation.data.dataset import Dataset
from halation.data.order import SampleOrder
from halation.data.readers import RobotConfig
from halation.models.denoiser import Denoiser
from halation.objectives import Objective
from halation.pretrained.identity import VOCABULARY_KEY, fingerprint
from halation.run.config import Config
from halation.run.model import OBJECTIVES, choose_objective
from halation.run.revisions import HELD_OUT_KEY, data_identity
from halation.tokenizer import WanTokenizer
from halation.training.state import CLASSES_KEY, OBJECTIVE_KEY, TOKENIZER_KEY

TEACHERS_KEY = "objective (teachers' weights)"


def run_identity(config: Config, tokenizer: WanTokenizer, dataset: Dataset, order: SampleOrder) -> dict[str, Any]:
    """What fixes the meaning of the weights and the order of the samples. Paths may change; their contents may not."""
    data = config.data.model_dump(
        mode="json", include={"size", "frames", "fps", "windows", "crop", "global_batch_size"}
    )
    return {
        "job.seed": config.job.seed,
        "model.kind": config.model_kind,
        **{f"model.{name}": value for name, value in config.model.identity().items()},
        "optimizer.kind": config.optimizer.kind,
        "ema.enabled": config.ema.enabled,
        TOKENIZER_KEY: tokenizer.fingerprint,
        **{f"data.{name}": value for name, value in data.items()},
        "data.robot": _robot_identity(config.data.robot),
        **_robot_features(dataset),
        HELD_OUT_KEY: len(order.held_out),
        CLASSES_KEY: dataset.class_names,
        **data_identity(dataset),
    }


def _robot_identity(robot: RobotConfig) -> dict[str, Any]:
    """The data's fingerprint covers a lone camera and the actions."""
    return robot.model_dump(include={*robot.chunk_keys, *["cameras"] * (len(robot.cameras) > 1)})


def _robot_features(dataset: Dataset) -> dict[str, Any]:
    """A policy keeps the names and the scale of its first data, whatever changes are allowed."""
    if not (dataset.robot and dataset.sources[0].framing.chunking):
        return {}
    return {"data.robot (features)": dataset.robot.cameras + dataset.robot.state_names}


def text_identity(model: Denoiser) -> dict[str, Any]:
    return {VOCABULARY_KEY: fingerprint(vocabulary)} if (vocabulary := model.vocabulary()) else {}


def objective_identity(config: Config, objective: Objective) -> dict[str, Any]:
    """A teacher may move, so a fingerprint of its weights takes the place of the argument that names it."""
    kind, arguments = choose_objective(config)
    stored = {model.stored.path: model.stored for model in objective.models.values() if model.stored}
    paths = {key: Path(value).expanduser() for key, value in arguments.items() if isinstance(value, str)}
    arguments = {key: value for key, value in arguments.items() if paths.get(key) not in stored}
    name = next((name for name, built_in in OBJECTIVES.items() if built_in is kind), kind.__qualname__)
    weights = {TEACHERS_KEY: [each.fingerprint() for each in stored.values()]} if stored else {}
    return {OBJECTIVE_KEY: json.loads(json.dumps({"kind": name, **arguments}))} | weights  # as a checkpoint holds it
