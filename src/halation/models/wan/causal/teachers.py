"""The weights that a distillation's teacher and critic start from, and whether they fit the student."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from halation.errors import HalationError
from halation.models.causal.model import Sees
from halation.models.denoiser import Denoiser
from halation.models.materialize import fill_initial
from halation.models.wan.experts import HIGH, LOW
from halation.models.wan.files import WanFiles
from halation.models.wan.published import TRANSFORMER
from halation.pretrained.identity import fingerprint
from halation.pretrained.pipeline import KEY, OWN_KEY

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

    def fingerprint(self) -> str:
        return fingerprint(self._files.weights_of(HIGH).fingerprint)

    def fill(self, model: Denoiser) -> None:
        fill_initial(model, 0)


def teacher_settings(student: "WanModel", source: str | None, sees: Sees | None) -> tuple["WanConfig", Sees]:
    """The teacher takes the student's text, precision and adapters' sizes, and may be a larger Wan."""
    config, files = student.config, student.pipeline
    if source:
        lora = config.lora.model_copy(update={"init": None})
        own: dict[str, Any] = {"pretrained": source, "variant": None, "revision": None, "lora": lora}
        config = config.model_copy(update=own | {"shift": student.shift, "text_encoder": None, "image_encoder": None})
        try:
            files = config.open_pipeline()
        except HalationError as error:
            raise HalationError(str(error).replace(KEY, "teacher")) from error
        _check_fit(files, student.pipeline)
    trained = files.config(HIGH).get(OWN_KEY, {}).get("causal")
    sees = sees or ("teacher_forced" if trained is not None or config.lora.init else "bidirectional")
    assert config.causal
    block = config.causal.frames_per_block
    if sees != "bidirectional" and (theirs := (trained or {}).get("frames_per_block", block)) != block:
        raise HalationError(
            f"the teacher {files.source} does not fit the student: it was trained on blocks of {theirs} latent frames, "
            f"and model.causal.frames_per_block is {block}; make them equal, or name another teacher"
        )
    return config, sees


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
