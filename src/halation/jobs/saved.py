"""The model of a run's newest checkpoint."""

from pathlib import Path

from halation.errors import HalationError
from halation.jobs.model import build_model, build_tokenizer
from halation.models.base import DiffusionModel
from halation.sections import validate
from halation.training.checkpoints import Checkpoints
from halation.training.config import Config
from halation.training.run_folder import RunFolder
from halation.training.state import TOKENIZER_KEY, saved_facts


def load_model(run: Path, tokenizer: str | None = None, ema: bool = True) -> DiffusionModel:
    """With its averaged weights, if it has them and `ema` is set."""
    checkpoint = Checkpoints(RunFolder(run).checkpoints).latest()
    if checkpoint is None:
        fault = "holds no checkpoints/ with a saved step" if run.is_dir() else "does not exist"
        raise HalationError(f"{run} {fault}; name a run folder, as in job.path_local")
    values = checkpoint.record["config"]
    trained_with, trained_in = Path(values["tokenizer"]["path"]), values["job"]["path_local"]
    if tokenizer:
        values["tokenizer"]["path"] = tokenizer
    elif trained_with.is_relative_to(trained_in):  # It has moved with the run folder.
        values["tokenizer"]["path"] = str(run / trained_with.relative_to(trained_in))
    config = validate(Config, values)
    try:
        loaded = build_tokenizer(config)
        if loaded.fingerprint != checkpoint.record["identity"][TOKENIZER_KEY]:
            raise HalationError(f"{config.tokenizer.path} does not hold the weights that {run} was trained with")
    except HalationError as error:
        raise HalationError(f"{error}\nIf the run's tokenizer has moved, name it with --tokenizer.") from error
    model = build_model(config, saved_facts(checkpoint), loaded)
    weights = model.network.to_empty(device=model.device).state_dict()
    checkpoint.load_all("model", weights)
    for name in checkpoint.names("ema") if ema and config.ema.enabled else ():
        checkpoint.load("ema", name, weights[name])
    return model.eval()
