"""Everything that a run needs in order to go on, and the check that it is the same run."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from halation.data.batch import DataFacts
from halation.errors import HalationError
from halation.geometry import parse_size
from halation.models.base import DiffusionModel
from halation.parallel.sharding import local
from halation.training.checkpoints import Checkpoint, Parts
from halation.training.optimizer import Optimizer

# The entries of a run's identity that sampling needs too.
CLASSES_KEY, TOKENIZER_KEY = "data.path (classes)", "tokenizer.path (weights)"
BASE_KEY = "model.pretrained (weights)"
BUDGET_KEY = "tokenizer_budget"  # of a checkpoint's record, in bytes


@dataclass
class TrainState:
    """Data order and noise follow from `iteration`, so neither has state of its own."""

    model: DiffusionModel
    optimizer: Optimizer
    identity: dict[str, Any]  # the settings that must not change on a resume, by their names for the user
    config: dict[str, Any]
    facts: DataFacts
    trained_only: bool  # whether frozen weights are left out of checkpoints, to be read from their source again
    iteration: int = 0
    skipped_steps: int = 0

    def record(self) -> dict[str, Any]:
        return {
            "identity": self.identity,
            "config": self.config,
            "data": asdict(self.facts),
            "skipped_steps": self.skipped_steps,
            BUDGET_KEY: self.model.tokenizer.memory_budget,
        }

    def tensors(self) -> Parts:
        """This rank's rows of them."""
        parts = {"model": saved_weights(self.model, self.trained_only), "optimizer": self.optimizer.state_dict()}
        parts |= {"ema": self.model.ema.weights} if self.model.ema else {}
        parts = {part: {name: local(value) for name, value in values.items()} for part, values in parts.items()}
        if not torch.stack([value.isfinite().all() for values in parts.values() for value in values.values()]).all():
            raise HalationError(f"step {self.iteration} overflowed the weights, so it is not saved; lower optimizer.lr")
        return parts

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.load_all("model", saved_weights(self.model, self.trained_only))
        for name in checkpoint.names("optimizer"):
            checkpoint.load("optimizer", name, self.optimizer.new_state(name))
        if self.model.ema:
            checkpoint.load_all("ema", self.model.ema.weights)
        self.iteration, self.skipped_steps = checkpoint.step, checkpoint.record["skipped_steps"]


def saved_weights(model: DiffusionModel, trained_only: bool) -> dict[str, Tensor]:
    weights = model.network.state_dict(keep_vars=True)
    return {name: value for name, value in weights.items() if value.requires_grad or not trained_only}


def saved_facts(checkpoint: Checkpoint) -> DataFacts:
    record = checkpoint.record
    if "data" not in record:  # Format 1, which had only class-conditional pictures of one size.
        return DataFacts(parse_size(record["identity"]["data.size"]), class_names=record["identity"][CLASSES_KEY])
    return DataFacts.from_json(record["data"])


def check_same_run(checkpoint: Checkpoint, identity: dict[str, Any], details: Callable[[], list[str]]) -> None:
    saved = checkpoint.record["identity"]
    if changes := [_change(key, saved[key], now) for key, now in identity.items() if saved.get(key, now) != now]:
        raise HalationError(
            f"{checkpoint.path} belongs to a different run:\n  "
            + "\n  ".join(changes + details())
            + "\nUndo the change to resume, or give the new run its own job.path_local."
        )


def _change(key: str, was: Any, now: Any) -> str:
    if key == CLASSES_KEY:
        gained, lost = ([item for item in one if item not in other][:5] for one, other in ((now, was), (was, now)))
        return f"{key}: gained {gained}, lost {lost}"
    return f"{key}: was {was}, is now {now}"
