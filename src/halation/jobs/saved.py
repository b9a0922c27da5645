"""The model of a run's newest checkpoint, or of an export."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from halation.data.batch import DataFacts
from halation.errors import HalationError
from halation.jobs.exhaustion import explaining_exhaustion
from halation.jobs.export.record import INSIDE, RECORD_FILE, read_record
from halation.jobs.export.weights import read_adapter
from halation.jobs.identity import BASE_PARTS, base_identity, text_identity
from halation.jobs.model import build_model, build_tokenizer
from halation.models.base import DiffusionModel
from halation.models.stored import StoredWeights
from halation.models.text_model import TextModel
from halation.parallel.layout import ParallelConfig, lay_out
from halation.parallel.sharding import fill, shard
from halation.parallel.world import World
from halation.sections import validate
from halation.tokenizer import WanTokenizer, load_tokenizer
from halation.training.checkpoints import Checkpoint, Checkpoints
from halation.training.config import Config
from halation.training.run_folder import RunFolder
from halation.training.state import TOKENIZER_KEY, saved_facts, saved_weights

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

    @explaining_exhaustion("The weights do not fit; free some memory, or use a machine with more.")
    def load(
        self, ema: bool = True, exact: bool = False, world: World | None = None, prompts: Iterable[tuple[str, str]] = ()
    ) -> DiffusionModel:
        """`exact` puts it on the CPU in float32, so that no stored weight is rounded. A `world` shards it.

        `prompts`, each after its name, are embedded first, so that the text encoder need not fit beside the network.
        """
        config = self.config
        if not ema and not self.checkpoint and self.has_average:
            raise HalationError(f"{self.path} holds only averaged weights; export its run again with --no-ema")
        if exact:
            config = config.model_copy(update={"trainer": config.trainer.model_copy(update={"precision": "float32"})})
        if self.checkpoint or config.trains_adapters:
            with _if_moved("the model that the run started from", "--base"):
                self._check_base(base_identity(config))
        model = build_model(config, self.facts, self._tokenizer(exact))
        self._check_base(text_identity(model))
        if isinstance(model, TextModel) and (prompts := list(prompts)):
            for name, prompt in prompts:
                model.expect_prompt(name, prompt)
            model.embed_expected()
        if isinstance(model, TextModel) and not config.trains_adapters:
            model.narrow_blocks()
        if world and (mesh := lay_out(ParallelConfig(), world, model.device).mesh):
            shard(model.network, model.blocks, mesh, model.precision)
        model.network.to_empty(device=model.device)
        if config.trains_adapters or (config.pretrained and not self.checkpoint):
            fill(model.network, model.initial_weights(config.job.seed))
        if self.checkpoint:
            self._restore(model, self.checkpoint, ema)
        elif config.trains_adapters:
            read_adapter(model, self.path)
        elif not config.pretrained:
            stored = StoredWeights(self.path / "transformer", "the export")
            stored.check_fit({name: value.shape for name, value in model.network.state_dict().items()})
            fill(model.network, stored.items())
        if config.tokenizer.memory_budget is None:
            model.tokenizer.fit_budget()
        return model.eval()

    def _restore(self, model: DiffusionModel, checkpoint: Checkpoint, ema: bool) -> None:
        checkpoint.load_all("model", weights := saved_weights(model, self.config.trains_adapters))
        for name in checkpoint.names("ema") if ema and self.has_average else ():
            checkpoint.load("ema", name, weights[name])

    def _tokenizer(self, exact: bool) -> WanTokenizer:
        source = self.config.tokenizer.path
        with _if_moved("the run's tokenizer", "--tokenizer"):
            loaded = load_tokenizer(source, torch.float32) if exact else build_tokenizer(self.config)
            if loaded.fingerprint != self.identity[TOKENIZER_KEY]:
                raise HalationError(f"{source} does not hold the weights that {self.path} was trained with")
        return loaded

    def _check_base(self, found: dict[str, Any]) -> None:
        for key, now in found.items():
            if self.identity.get(key, now) != now:
                model = self.config.model
                source = self.config.pretrained or getattr(model, "language_model", None) or "model.text_tokenizer"
                raise HalationError(
                    f"{source} does not hold the {BASE_PARTS[key]} that {self.path} was trained on top of"
                )


@contextmanager
def _if_moved(what: str, flag: str) -> Iterator[None]:
    try:
        yield
    except HalationError as error:
        raise HalationError(f"{error}\nIf {what} has moved, name it with {flag}.") from error


def open_saved(path: Path, tokenizer: str | None = None, base: str | None = None) -> Saved:
    path = path.expanduser()
    if (path / RECORD_FILE).is_file():
        record = read_record(path)
        if base and not record.adapter:
            raise HalationError(f"{path} holds a whole model; leave out --base")
        try:
            record.config["job"]["path_local"] = record.config["data"]["path"] = INSIDE
            config = _relocated(record.config, path, tokenizer, base)
            facts = DataFacts.from_json(record.data)
        except (KeyError, TypeError) as error:
            raise HalationError(f"{path / RECORD_FILE} is damaged ({error!r}); export the run again") from error
        return Saved(path, record.step, config, facts, record.identity, None, record.cfg_scale, record.ema)
    checkpoint = Checkpoints(RunFolder(path).checkpoints).latest()
    if checkpoint is None:
        fault = f"holds no checkpoints/ with a saved step, and no {RECORD_FILE}" if path.is_dir() else "does not exist"
        raise HalationError(f"{path} {fault}; name a run folder, as in job.path_local, or an export")
    config = _relocated(checkpoint.record["config"], path, tokenizer, base)
    facts, identity = saved_facts(checkpoint), checkpoint.record["identity"]
    cfg_scale = _PRETRAINED_CFG_SCALE if config.pretrained else _CFG_SCALE
    return Saved(path, checkpoint.step, config, facts, identity, checkpoint, cfg_scale, config.ema.enabled)


def _relocated(values: dict[str, Any], folder: Path, tokenizer: str | None, base: str | None) -> Config:
    """What lay inside the folder has moved with it, and what came from the base has moved with that."""
    model, was = values["model"], values["job"]["path_local"]
    start = next((model[key] for key in ("pretrained", "language_model") if model.get(key)), None)
    if base and not start:
        raise HalationError(f"{folder} was trained from scratch; leave out --base")
    sources = [(model, key) for key in ("pretrained", "language_model", "text_tokenizer")]
    for section, key in (*sources, (model.get("sound", {}), "tokenizer"), (values["tokenizer"], "path")):
        source = section.get(key) or ""
        if base and source == start:
            section[key] = str(Path(base).expanduser().absolute()) if Path(base).expanduser().is_dir() else base
        elif source.startswith(was) and Path(source).is_relative_to(was):
            section[key] = str(folder.absolute() / Path(source).relative_to(was))
    values["tokenizer"]["path"] = tokenizer or values["tokenizer"]["path"]
    return validate(Config, values)
