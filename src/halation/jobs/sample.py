"""Pictures from a run's newest checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from halation.data.batches import to_pictures
from halation.data.order import derive_seed
from halation.errors import HalationError
from halation.jobs.model import build_model
from halation.media import write_png
from halation.models.dit import DiTModel
from halation.sections import validate
from halation.terminal import progress
from halation.training.checkpoints import Checkpoints
from halation.training.config import Config
from halation.training.run_folder import RunFolder
from halation.training.state import CLASSES_KEY, TOKENIZER_KEY

_PIXELS_PER_BATCH = 2**18


def load_model(run: Path, tokenizer: str | None = None, ema: bool = True) -> DiTModel:
    """The run's model, with its averaged weights if it has them and `ema` is set."""
    checkpoint = Checkpoints(RunFolder(run).checkpoints).latest()
    if checkpoint is None:
        fault = "holds no checkpoints/ with a saved step" if run.is_dir() else "does not exist"
        raise HalationError(f"{run} {fault}; name a run folder, as in job.path_local")
    values, identity = checkpoint.record["config"], checkpoint.record["identity"]
    trained_with, trained_in = Path(values["tokenizer"]["path"]), values["job"]["path_local"]
    if tokenizer:
        values["tokenizer"]["path"] = tokenizer
    elif trained_with.is_relative_to(trained_in):  # It has moved with the run folder.
        values["tokenizer"]["path"] = str(run / trained_with.relative_to(trained_in))
    config = validate(Config, values)
    try:
        model = build_model(config, len(identity[CLASSES_KEY]))
        if model.tokenizer.fingerprint != identity[TOKENIZER_KEY]:
            raise HalationError(f"{config.tokenizer.path} does not hold the weights that {run} was trained with")
    except HalationError as error:
        raise HalationError(f"{error}\nIf the run's tokenizer has moved, name it with --tokenizer.") from error
    model.network.load_state_dict(checkpoint.load("ema" if ema and config.ema.enabled else "model"))
    return model.eval()


def write_samples(
    model: DiTModel, out: Path, class_ids: Sequence[int] | None, num: int, cfg_scale: float, num_steps: int, seed: int
) -> int:
    """Write `<class id>_<k>.png`, and give the count. A picture's noise depends on the seed and its name alone."""
    class_ids = list(dict.fromkeys(class_ids or range(model.num_classes)))
    model.check_class_ids(class_ids)
    wanted = [(class_id, k) for class_id in class_ids for k in range(num)]
    pixels = model.shape.latent_height * model.shape.latent_width * model.tokenizer.spatial_compression_factor**2
    batch_size = max(_PIXELS_PER_BATCH // pixels, 1)
    with progress("Sampling", len(wanted)) as advance:
        for start in range(0, len(wanted), batch_size):
            batch = wanted[start : start + batch_size]
            seeds = [derive_seed(seed, *name) for name in batch]
            images = model.generate_image([class_id for class_id, _ in batch], num_steps, cfg_scale, seeds)
            for (class_id, k), picture in zip(batch, to_pictures(images), strict=True):
                write_png(out / f"{class_id}_{k}.png", picture)
                advance()
    return len(wanted)
