"""The model of a run's checkpoint, or of an export."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from halation.data.batch import DataFacts
from halation.errors import HalationError
from halation.limits import MAX_STRENGTH
from halation.models.config import FineTuneConfig
from halation.models.denoiser import Denoiser
from halation.models.exporter import INSIDE, exporter_of
from halation.models.lora import forget_init, scale_adapters
from halation.models.materialize import Placement, materialize, starting_weights
from halation.models.text_conditioned import TextConditionedModel
from halation.objectives.base import MODEL, Objective
from halation.parallel.layout import ParallelConfig, lay_out
from halation.parallel.sharding import fill
from halation.parallel.world import World
from halation.pretrained.identity import BASE_PARTS, fingerprint
from halation.pretrained.stored import StoredWeights
from halation.run.config import Config
from halation.run.export_record import RECORD_FILE, read_record
from halation.run.identity import TEACHERS_KEY, objective_identity, text_identity
from halation.run.model import build_model, build_objective, build_tokenizer
from halation.run.out_of_memory import explaining_out_of_memory
from halation.run.relocating import relocated
from halation.run.settling import as_trained
from halation.tokenizer import WanTokenizer, load_tokenizer
from halation.training.checkpoints import Checkpoint, Checkpoints, file_checksum
from halation.training.run_folder import RunFolder
from halation.training.state import TOKENIZER_KEY, is_saved_whole, part_name, saved_facts, saved_weights
from halation.weight_files import misfits

_CFG_SCALE, _PRETRAINED_CFG_SCALE = 1.5, 5.0


@dataclass(frozen=True)
class Saved:
    path: Path
    step: int
    config: Config
    facts: DataFacts
    identity: dict[str, Any]
    checkpoint: Checkpoint | None  # None for an export
    cfg_scale: float  # the default guidance. An export's config cannot tell, since it names itself as its base.
    has_average: bool  # An export holds the averaged weights or the live ones, and a checkpoint may hold both.

    @explaining_out_of_memory("The weights do not fit; free some memory, or use a machine with more.")
    def load(
        self,
        ema: bool = True,
        exact: bool = False,
        world: World | None = None,
        prompts: Iterable[tuple[str, str]] = (),
        device: torch.device | None = None,
        lora_strength: float | None = None,
        before_weights: Callable[[Denoiser], None] | None = None,
    ) -> Denoiser:
        """`exact` puts it on the CPU in float32, so that no stored weight is rounded. A `world` shards it.

        `prompts`, each after its name, are embedded first, so that the text encoder need not fit beside the network.
        """
        config = self.config
        self.check_strength(lora_strength)
        if not ema and not self.checkpoint and self.has_average:
            raise HalationError(f"{self.path} holds only averaged weights; export its run again with --no-ema")
        model = self.build(exact, device)
        if before_weights:
            before_weights(model)
        if isinstance(model, TextConditionedModel) and (prompts := list(prompts)):
            for name, prompt in prompts:
                model.expect_prompt(name, prompt)
            for embeddings in model.embeddings.values():
                embeddings.hold_expected()
        layout = lay_out(ParallelConfig(), world or World(), model.device)
        materialize(model, Placement(layout), partial(self.fill, ema=ema))
        if lora_strength is not None:
            scale_adapters(model.network, lora_strength)
        if config.tokenizer.memory_budget is None:
            model.tokenizer.fit_budget()
        return model

    def build(self, exact: bool = False, device: torch.device | None = None) -> Denoiser:
        """Return the model on the meta device, once its base and tokenizer are known to be those of the run."""
        config = self.config
        if exact:
            config = config.model_copy(update={"trainer": config.trainer.model_copy(update={"precision": "float32"})})
        if exact and isinstance(config.model, FineTuneConfig) and config.model.quantize:
            config = config.model_copy(update={"model": config.model.model_copy(update={"quantize": None})})
        self.check_base()
        model = build_model(config, self.facts, self.tokenizer(exact, device))
        self._check_base(text_identity(model))
        return model

    def check_strength(self, strength: float | None) -> None:
        if strength is not None and not self.config.trains_adapters:
            why = (
                "was trained without model.lora" if self.checkpoint else "is a whole model, with any adapter merged in"
            )
            raise HalationError(f"{self.path} {why}, so it has no adapter to scale; leave out --lora-strength")
        if strength is not None and not abs(strength) <= MAX_STRENGTH:
            raise HalationError(f"--lora-strength must lie between -{MAX_STRENGTH} and {MAX_STRENGTH}, not {strength}")

    def load_objective(self, model: Denoiser) -> Objective:
        """Return the run's objective around its loaded model, with the weights of every other role."""
        objective = build_objective(self.config, model)
        if objective_identity(self.config, objective).get(TEACHERS_KEY) != self.identity.get(TEACHERS_KEY):
            raise HalationError(f"the objective's teacher no longer has the weights that {self.path} was trained with")
        for role, other in objective.models.items():
            if role != MODEL:
                materialize(other, Placement(), partial(self._fill_role, role))
        return objective

    def fill(self, model: Denoiser, ema: bool = True) -> None:
        config, own = self.config, model if model.config is self.config.model else self._teacher_of(model)
        if config.trains_adapters or (config.pretrained and not self.checkpoint):
            stated = own.config
            forget_init(own)
            fill(model.network, own.initial_weights(config.job.seed))
            own.config = stated  # An objective's frozen copy of the model still starts from the file.
        self.fill_trained(model, ema)

    def fill_trained(self, model: Denoiser, ema: bool) -> None:
        """Fill the weights that do not come from a pretrained pipeline."""
        if checkpoint := self.checkpoint:
            checkpoint.load_all(MODEL, weights := saved_weights(model))
            for name in checkpoint.names("ema") if ema and self.has_average else ():
                checkpoint.load("ema", name, weights[name])
        elif self.config.trains_adapters:
            exporter_of(model).read_adapter(self.path)
        elif not self.config.pretrained:
            stored = StoredWeights(self.path / "transformer", "the export")
            stored.check_fit({name: value.shape for name, value in model.network.state_dict().items()})
            fill(model.network, stored.items())

    def fingerprint(self) -> str:
        if self.checkpoint:
            return fingerprint(self.checkpoint.checksums)
        paths = (path for each in (self.path, *self.path.glob("transformer*")) for path in each.glob("*.safetensors"))
        # The files of a second expert have the names of the first's.
        names = {path: f"2/{path.name}" if path.parent.name == "transformer_2" else path.name for path in paths}
        return fingerprint({name: file_checksum(path) for path, name in names.items()})

    def check_base(self) -> None:
        if self.checkpoint or self.config.trains_adapters:
            with _if_moved("the model that the run started from", "--base"):
                self._check_base(self.config.model.base_identity())

    def _teacher_of(self, student: Denoiser) -> Denoiser:
        """Return this model on the meta device, once it is known that the student can take its weights."""
        (own := self.config.model.build(self.facts, student.tokenizer, student.precision)).add_adapters()
        ours, theirs = ({name: x.shape for name, x in each.network.state_dict().items()} for each in (own, student))
        faults = misfits(ours, theirs)
        if self.config.trains_adapters and own.config.base_identity() != student.config.base_identity():
            faults.append("their adapters are for different pretrained models")
        if faults:
            raise HalationError(f"the model cannot start from the weights of {self.path}: {faults[0]}")
        return own

    def _fill_role(self, role: str, model: Denoiser) -> None:
        if not model.is_frozen:
            forget_init(model)
        if not is_saved_whole(model):
            starting_weights(self.config.job.seed)(model)
        if self.checkpoint and not model.is_frozen:
            self.checkpoint.load_all(part_name(role, "model"), saved_weights(model))

    def tokenizer(self, exact: bool = False, device: torch.device | None = None) -> WanTokenizer:
        source = self.config.tokenizer_source
        with _if_moved("the run's tokenizer", "--tokenizer"):
            loaded = load_tokenizer(source, torch.float32) if exact else build_tokenizer(self.config, device)
            if loaded.fingerprint != self.identity[TOKENIZER_KEY]:
                raise HalationError(f"{source} does not hold the weights that {self.path} was trained with")
        return loaded

    def _check_base(self, found: dict[str, Any]) -> None:
        for key, now in found.items():
            if self.identity.get(key, now) != now:
                source, part = self.config.base or "model.text_tokenizer", BASE_PARTS.get(key, key)
                raise HalationError(f"{source} does not hold the {part} that {self.path} was trained on top of")


@contextmanager
def _if_moved(what: str, flag: str) -> Iterator[None]:
    try:
        yield
    except HalationError as error:
        raise HalationError(f"{error}\nIf {what} has moved, name it with {flag}.") from error


def open_saved(path: Path, tokenizer: str | None = None, base: str | None = None, step: int | None = None) -> Saved:
    """Without a `step`, a run gives its newest whole checkpoint."""
    path = path.expanduser()
    if (path / RECORD_FILE).is_file():
        record = read_record(path)
        if step not in (None, record.step):
            raise HalationError(f"{path} is an export of step {record.step}, not of step {step}")
        if base and not record.adapter:
            raise HalationError(f"{path} holds a whole model; leave out --base")
        try:
            record.config["job"]["path_local"] = record.config["data"]["path"] = INSIDE
            config = as_trained(relocated(record.config, path, tokenizer, base), path, None)
            facts = DataFacts.from_json(record.data)
        except (KeyError, TypeError) as error:
            raise HalationError(f"{path / RECORD_FILE} is damaged ({error!r}); export the run again") from error
        return Saved(path, record.step, config, facts, record.identity, None, record.cfg_scale, record.ema)
    checkpoint = Checkpoints(RunFolder(path).checkpoints, beside_run=True).latest(step)
    if checkpoint is None:
        fault = f"holds no checkpoints/ with a saved step, and no {RECORD_FILE}" if path.is_dir() else "does not exist"
        raise HalationError(f"{path} {fault}; name a run folder, as in job.path_local, or an export")
    config = as_trained(relocated(checkpoint.record["config"], path, tokenizer, base), path, checkpoint)
    facts, identity = saved_facts(checkpoint), checkpoint.record["identity"]
    cfg_scale = _PRETRAINED_CFG_SCALE if config.pretrained else _CFG_SCALE
    return Saved(path, checkpoint.step, config, facts, identity, checkpoint, cfg_scale, config.ema.enabled)


def load_teacher(path: str | os.PathLike[str], student: Denoiser, step: int | None = None) -> Denoiser:
    """Return the model of a run or an export, frozen, for an objective to keep as one of its roles.

    It stays on the meta device until the student's run allocates it, and then takes the averaged weights.
    """
    saved = open_saved(Path(path), step=step)
    saved.check_base()
    if student.tokenizer.fingerprint not in (saved.identity[TOKENIZER_KEY], ""):  # A plan's tokenizer has none.
        raise HalationError(f"the teacher {path} was trained with another tokenizer than tokenizer.path")
    if saved.facts.class_names != student.facts.class_names and saved.config.model.data_needs().condition == "classes":
        raise HalationError(f"the teacher {path} was trained on other classes than those of data.path")
    teacher = saved.config.model.build(saved.facts, student.tokenizer, student.precision)
    teacher.is_frozen, teacher.stored = True, saved
    return teacher
