"""Everything that a run needs in order to go on, and the check that it is the same run."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from halation.errors import HalationError
from halation.models.base import DiffusionModel
from halation.training.checkpoints import Checkpoint, Checkpoints
from halation.training.optimizer import Optimizer

# The entries of a run's identity that sampling needs too.
CLASSES_KEY, TOKENIZER_KEY = "data.path (classes)", "tokenizer.path (weights)"


@dataclass
class TrainState:
    """Data order and noise follow from `iteration`, so neither has state of its own."""

    model: DiffusionModel
    optimizer: Optimizer
    identity: dict[str, Any]  # the settings that must not change on a resume, by their names for the user
    config: dict[str, Any]
    iteration: int = 0
    skipped_steps: int = 0

    def save(self, checkpoints: Checkpoints) -> None:
        parts = self._tensors()
        if not all(value.isfinite().all() for tensors in parts.values() for value in tensors.values()):
            raise HalationError(f"step {self.iteration} overflowed the weights, so it is not saved; lower optimizer.lr")
        record = {"identity": self.identity, "config": self.config, "skipped_steps": self.skipped_steps}
        checkpoints.save(self.iteration, parts, record)

    def restore(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.record["identity"]
        changes = [_change(key, saved[key], now) for key, now in self.identity.items() if saved.get(key, now) != now]
        if changes:
            raise HalationError(
                f"{checkpoint.path} belongs to a different run:\n  "
                + "\n  ".join(changes)
                + "\nUndo the change to resume, or give the new run its own job.path_local."
            )
        self.model.network.load_state_dict(checkpoint.load("model"))
        self.optimizer.load_state_dict(checkpoint.load("optimizer"))
        if self.model.ema:
            for name, value in checkpoint.load("ema").items():
                self.model.ema.weights[name].copy_(value)
        self.iteration, self.skipped_steps = checkpoint.step, checkpoint.record["skipped_steps"]

    def _tensors(self) -> dict[str, dict[str, Tensor]]:
        parts = {"model": self.model.network.state_dict(), "optimizer": self.optimizer.state_dict()}
        return parts | {"ema": self.model.ema.weights} if self.model.ema else parts


def _change(key: str, was: Any, now: Any) -> str:
    if isinstance(was, list):
        gained, lost = ([item for item in one if item not in other][:5] for one, other in ((now, was), (was, now)))
        return f"{key}: gained {gained}, lost {lost}"
    return f"{key}: was {was}, is now {now}"
