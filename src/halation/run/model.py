"""The tokenizer, the model and the objective that a config describes."""

import logging
from typing import Any

import torch

from halation.data.batch import DataFacts
from halation.devices import NO_GROUPED_KERNEL, computes_in, default_device, loops_over_experts, resolve_dtype
from halation.errors import HalationError
from halation.models.causal.model import BlockCausalModel
from halation.models.denoiser import Denoiser
from halation.objectives import FlowMatching, Objective
from halation.objectives.base import MODEL
from halation.objectives.dmd import DMD, MatchingKeys
from halation.objectives.flow_matching import FlowKeys
from halation.objectives.teacher_forcing import ForcingKeys, TeacherForcing
from halation.run.config import Config
from halation.run.importing import TARGET, construct, import_class
from halation.sections import Section, suggest, validate
from halation.tokenizer import WanTokenizer, load_tokenizer

OBJECTIVES: dict[str, type[Objective]] = {"flow_matching": FlowMatching, "teacher_forcing": TeacherForcing, "dmd": DMD}
OBJECTIVE_KEYS: dict[str, type[Section]] = {
    "flow_matching": FlowKeys,
    "teacher_forcing": ForcingKeys,
    "dmd": MatchingKeys,
}

log = logging.getLogger(__name__)


def build_tokenizer(config: Config, device: torch.device | None = None) -> WanTokenizer:
    device = device or default_device()
    tokenizer = load_tokenizer(config.tokenizer_source, resolve_dtype(config.tokenizer.dtype, device), device)
    tokenizer.memory_budget = config.tokenizer.memory_budget or tokenizer.memory_budget
    return tokenizer


def build_model(config: Config, facts: DataFacts, tokenizer: WanTokenizer) -> Denoiser:
    """Return it on the meta device, and warn of what would make it slow on the tokenizer's device."""
    precision = resolve_dtype(config.trainer.precision, tokenizer.device)
    if not computes_in(precision, tokenizer.device):
        log.warning("This device has no bfloat16 instructions; trainer.precision=float32 would be many times faster.")
    model = config.model.build(facts, tokenizer, precision)
    if model.has_experts and loops_over_experts(precision, tokenizer.device):
        log.warning("%s", NO_GROUPED_KERNEL)
    return model


def choose_objective(config: Config) -> tuple[type[Objective], dict[str, Any]]:
    """Return its class, and the arguments that follow the model."""
    arguments = dict(config.objective)
    kind, target = arguments.pop("kind", None), arguments.pop(TARGET, None)
    if kind and target:
        raise HalationError(f"objective has both a kind and a {TARGET}; remove one, or add objective.kind=null")
    if kind and str(kind) not in OBJECTIVES:
        raise HalationError(f"objective.kind: {kind} is not built in; {suggest(kind, OBJECTIVES)}")
    if target:
        return import_class("objective", target, Objective), arguments
    validate(OBJECTIVE_KEYS[kind := kind or "flow_matching"], arguments, ("objective",))
    return OBJECTIVES[kind], arguments


def build_objective(config: Config, model: Denoiser) -> Objective:
    if type(config.model).__module__ == "__main__":
        log.warning("No other program can open this run, as its model's class is in __main__; move it to a module.")
    if isinstance(model, BlockCausalModel) and choose_objective(config)[0] is FlowMatching:
        raise HalationError("model.causal is set, so set objective.kind to teacher_forcing or dmd")
    objective = construct("objective", *choose_objective(config), model)
    if getattr(objective, "models", {}).get(MODEL) is not model:
        raise HalationError(f"objective: {type(objective).__name__} must call super().__init__(model)")
    if wrong := [role for role in objective.models if not str(role).isidentifier()]:
        raise HalationError(f"objective: the role {wrong[0]!r} names files, so use letters, digits and underscores")
    return objective
