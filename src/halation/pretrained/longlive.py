"""LongLive's checkpoints, which hold the student beside its critic and their optimizers."""

import re
from typing import Any

MARK = "longlive"  # a key of the metadata of weights that came out of such a checkpoint

_STUDENTS = ("generator_ema", "generator", "generator_lora")  # The first that a file has is taken.
_WRAPPERS = re.compile(r"(?<![^.])(?:_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")


def student_in(checkpoint: Any) -> dict[str, Any] | None:
    """Return the student's weights or adapters under Wan's own names, or None for a file of another kind."""
    parts = [checkpoint.get(key) for key in _STUDENTS] if isinstance(checkpoint, dict) else []
    student = next((part for part in parts if isinstance(part, dict) and part), None)
    return student and {_WRAPPERS.sub("", str(name)).removeprefix("model."): x for name, x in student.items()}
