"""The weights that a distillation's teacher and critic start from, and whether they fit the student."""

from pathlib import Path
from typing import TYPE_CHECKING

from halation import files
from halation.errors import HalationError
from halation.models.causal.model import Sees
from halation.models.denoiser import Denoiser
from halation.models.materialize import fill_initial
from halation.models.wan.experts import HIGH, LOW
from halation.models.wan.files import WanFiles
from halation.models.wan.published import TRANSFORMER
from halation.models.wan.variants import VARIANTS
from halation.pretrained.pipeline import INDEX_FILE, KEY, OWN_KEY

if TYPE_CHECKING:
    from halation.models.wan.config import WanConfig
    from halation.models.wan.model import WanModel

_SHARED = {
    "out_channels": "latent channels",
    "in_channels": "input channels",
    "text_dim": "features of text",
    "image_dim": "features of a picture",
}


class PublishedWeights:
    """No checkpoint holds a teacher, so a run knows it by the fingerprint of its files."""

    def __init__(self, source: str | None, teacher: "WanModel") -> None:
        self.path, self._files = Path(source or "").expanduser(), teacher.pipeline
        self._adapters = [Path(file).expanduser() for file in teacher.config.lora.init_files]

    def fingerprint(self) -> str:
        found = [self._files.weights_of(HIGH).fingerprint]
        for path in self._adapters:
            if not path.is_file():
                raise HalationError(f"model.lora.init: {path} does not exist, and the teacher is read from it")
            with path.open("rb") as file:
                found.append(f"{files.checksum(file, path.stat().st_size):08x}")
        return " ".join(found)

    def fill(self, model: Denoiser) -> None:
        fill_initial(model, 0)


def teacher_settings(student: "WanModel", source: str | None, sees: Sees | None) -> tuple["WanConfig", Sees]:
    """The teacher takes the student's text, precision and adapters' sizes, and may be a larger Wan."""
    config, pipeline = student.config, student.pipeline
    if source:
        unset = dict.fromkeys(("revision", "text_encoder", "image_encoder"))
        lora = config.lora.model_copy(update={"init": None})
        config = config.model_copy(update=unset | {"pretrained": source, "lora": lora, "shift": student.shift})
        config, pipeline = _opened(config, Path(source).expanduser())
        _check_fit(pipeline, student.pipeline)
    trained = pipeline.config(HIGH).get(OWN_KEY, {}).get("causal")
    if not sees and trained is None and config.lora.init:
        raise HalationError(
            "the teacher has the adapter in model.lora.init, and nothing says how that was trained; set "
            "objective.attention to teacher_forced if it was causally, or else to bidirectional"
        )
    sees = sees or ("bidirectional" if trained is None else "teacher_forced")
    assert config.causal
    block = config.causal.frames_per_block
    if sees != "bidirectional" and (theirs := (trained or {}).get("frames_per_block", block)) != block:
        raise HalationError(
            f"the teacher {pipeline.source} does not fit the student: it was trained on blocks of {theirs} latent "
            f"frames, and model.causal.frames_per_block is {block}; make them equal, or name another teacher"
        )
    return config, sees


def _opened(config: "WanConfig", path: Path) -> tuple["WanConfig", WanFiles]:
    """Variants that a single file cannot tell apart differ only in how they sample, so the first that fits will do."""
    is_ours = (path / files.RUN_RECORD).exists() or (path / "halation.json").exists()
    if is_ours and not (path / INDEX_FILE).exists():
        raise HalationError(f"the teacher {path} is a run or an adapter; export the whole model, and name the export")
    faults = []
    for variant in (None, *(name for name, each in VARIANTS.items() if path.exists() and not each.boundary)):
        try:
            return (named := config.model_copy(update={"variant": variant})), named.open_pipeline()
        except HalationError as error:
            faults.append(error)
    raise HalationError(str(faults[0]).replace(KEY, "teacher")) from faults[0]


def _check_fit(teacher: WanFiles, student: WanFiles) -> None:
    misfit = f"the teacher {teacher.source} does not fit the student"
    if teacher.kind != student.kind or LOW in teacher.components:
        raise HalationError(f"{misfit}: it must be a Wan with one transformer")
    ours, theirs = (TRANSFORMER | each.config(HIGH) for each in (student, teacher))
    for key, what in _SHARED.items():
        if theirs[key] != ours[key]:
            raise HalationError(
                f"{misfit}: it takes {theirs[key] or 0} {what}, and the student {ours[key] or 0}; name a Wan that has "
                "the same VAE and encoders, and is given the same frames"
            )
