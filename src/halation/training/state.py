"""Everything that a run needs in order to go on, and the check that it is the same run."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from halation.data.batch import DataFacts
from halation.data.order import Revision
from halation.errors import HalationError
from halation.geometry import parse_size
from halation.models.config import adapters_of
from halation.models.denoiser import Denoiser
from halation.objectives.base import MODEL, Objective
from halation.parallel.layout import Layout
from halation.parallel.sharding import local, rows_to_save
from halation.training.checkpoints import Checkpoint, Parts
from halation.training.optimizer import Optimizer, OptimizerConfig

# The entries of a run's identity that sampling needs too.
CLASSES_KEY, TOKENIZER_KEY = "data.path (classes)", "tokenizer.path (weights)"
OBJECTIVE_KEY = "objective"
BUDGET_KEY = "tokenizer_budget"  # of a checkpoint's record, in bytes
REVISION_KEY = "data_revision"  # of a checkpoint's record
_IMPLIED: dict[str, Any] = {  # by the identity of a checkpoint from before these keys
    OBJECTIVE_KEY: {"kind": "flow_matching"},
    "data.sources": [],
    "data.robot": {},
    "model.variant": None,
    "model.expert": "both",
    "model.quantize": None,
    "model.causal": None,
    "optimizer.kind": "adamw",
}


@dataclass
class TrainState:
    """Data order and noise follow from `iteration` and from the last change of the data."""

    objective: Objective
    identity: dict[str, Any]  # the settings that must not change on a resume, by their names for the user
    config: dict[str, Any]
    revision: Revision
    optimizers: dict[str, Optimizer] = field(default_factory=dict)  # by role
    iteration: int = 0
    skipped_steps: int = 0
    model_updates: int = 0  # the steps that changed the model, which are those that its average counts

    @property
    def model(self) -> Denoiser:
        return self.objective.models[MODEL]

    def start_optimizers(self, config: OptimizerConfig) -> None:
        for role, model in self.objective.models.items():
            if not model.is_frozen:
                self.optimizers[role] = Optimizer(model.network, config, prefix="" if role == MODEL else f"{role}.")
        config.check_multipliers([name for each in self.optimizers.values() for name in each.names])

    def record(self) -> dict[str, Any]:
        return {
            "identity": self.identity,
            "config": self.config,
            "data": self.model.facts.to_json(),
            REVISION_KEY: self.revision._asdict(),
            "skipped_steps": self.skipped_steps,
            "model_updates": self.model_updates,
            BUDGET_KEY: self.model.tokenizer.memory_budget,
        }

    def tensors(self, layout: Layout) -> Parts:
        """Return this rank's rows of them."""
        parts = {"ema": self.model.ema.weights} if self.model.ema else {}
        for role, optimizer in self.optimizers.items():
            parts[part_name(role, "model")] = saved_weights(self.objective.models[role])
            parts[part_name(role, "optimizer")] = optimizer.state_dict()
        shard = layout.world.rank % layout.shards, layout.shards
        buffers = {
            id(buffer) for model in self.objective.models.values() for buffer in model.buffers()
        }  # such as masks
        learnt = (local(value) for values in parts.values() for value in values.values() if id(value) not in buffers)
        if not torch.stack([value.isfinite().all() for value in learnt]).all():
            raise HalationError(f"step {self.iteration} overflowed the weights, so it is not saved; lower optimizer.lr")
        return {part: {name: rows_to_save(each[name], *shard) for name in each} for part, each in parts.items()}

    def restore(self, checkpoint: Checkpoint) -> None:
        for role, optimizer in self.optimizers.items():
            checkpoint.load_all(part_name(role, "model"), saved_weights(self.objective.models[role]))
            for name in checkpoint.names(part := part_name(role, "optimizer")):
                checkpoint.load(part, name, optimizer.new_state(name))
        if self.model.ema:
            checkpoint.load_all("ema", self.model.ema.weights)
        self.iteration, self.skipped_steps = checkpoint.step, checkpoint.record["skipped_steps"]
        self.model_updates = checkpoint.record.get("model_updates", self.iteration - self.skipped_steps)


def part_name(role: str, part: str) -> str:
    return part if role == MODEL else f"{role}_{part}"


def is_saved_whole(model: Denoiser) -> bool:
    """A frozen role and the base under adapters are left out of checkpoints, and read from their source again."""
    return not (model.is_frozen or adapters_of(model.config).rank)


def saved_weights(model: Denoiser) -> dict[str, Tensor]:
    weights, adapters = model.network.state_dict(keep_vars=True), adapters_of(model.config).rank
    return {name: value for name, value in weights.items() if value.requires_grad or not adapters}


def saved_facts(checkpoint: Checkpoint) -> DataFacts:
    record = checkpoint.record
    if "data" not in record:  # Format 1, which had only class-conditional pictures of one size.
        return DataFacts(parse_size(record["identity"]["data.size"]), class_names=record["identity"][CLASSES_KEY])
    return DataFacts.from_json(record["data"])


def differences(checkpoint: Checkpoint, identity: dict[str, Any]) -> list[str]:
    saved = _IMPLIED | checkpoint.record["identity"]
    return [_change(key, saved[key], now) for key, now in identity.items() if saved.get(key, now) != now]


def check_same_run(checkpoint: Checkpoint, identity: dict[str, Any], others: list[str]) -> None:
    """`others` are further differences, which the identity does not hold."""
    if found := differences(checkpoint, identity) + others:
        raise HalationError(
            f"{checkpoint.path} belongs to a different run:\n  "
            + "\n  ".join(found)
            + "\nUndo the change to resume, or give the new run its own job.path_local."
        )


def _change(key: str, was: Any, now: Any) -> str:
    if key == CLASSES_KEY:
        gained, lost = ([item for item in one if item not in other][:5] for one, other in ((now, was), (was, now)))
        return f"{key}: gained {gained}, lost {lost}"
    return f"{key}: was {was}, is now {now}"
