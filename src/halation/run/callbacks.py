"""This module builds the `callbacks` section. A constructor's signature is the schema of its entry."""

import inspect
import logging
from typing import Any

from pydantic import create_model

from halation.callbacks import (
    AOTCompileTokenizer,
    Callback,
    CompileTokenizer,
    DiTImageSampleCallback,
    MFUCallback,
    ProfilerCallback,
    VideoPreviewCallback,
)
from halation.errors import HalationError
from halation.run.importing import TARGET, construct, import_class
from halation.sections import Section, suggest, validate

BUILT_IN: dict[str, type[Callback]] = {
    "compile_tokenizer": CompileTokenizer,
    "aot_compile_tokenizer": AOTCompileTokenizer,
    "mfu": MFUCallback,
    "profiler": ProfilerCallback,
    "dit_image_sample": DiTImageSampleCallback,
    "video_preview": VideoPreviewCallback,
}

log = logging.getLogger(__name__)


def build_callbacks(entries: dict[str, dict[str, Any] | None]) -> list[Callback]:
    """Return the callbacks in the order of the file. An entry set to null is switched off."""
    callbacks = []
    for name, entry in entries.items():
        arguments = dict(entry or {})
        if TARGET in arguments:
            kind = import_class(f"callbacks.{name}", arguments.pop(TARGET), Callback)
            callbacks.append(_construct(name, kind, arguments))
        elif entry is None:
            log.warning("callbacks.%s is null, so nothing runs under that name.", name)
        elif name in BUILT_IN:
            callbacks.append(_construct(name, BUILT_IN[name], arguments))
        else:
            raise HalationError(
                f"callbacks.{name}: unknown key; {suggest(name, BUILT_IN)}\n"
                f"A callback of your own needs {TARGET}: module.Class"
            )
    return callbacks


def keys_of(kind: type) -> type[Section]:
    """Return a section with the arguments of a built-in callback."""
    fields: dict[str, Any] = {
        key: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
        for key, parameter in inspect.signature(kind).parameters.items()
    }
    return create_model(kind.__name__, __base__=Section, **fields)


def _construct(name: str, kind: type[Callback], arguments: dict[str, Any]) -> Callback:
    if kind in BUILT_IN.values():
        arguments = dict(validate(keys_of(kind), arguments, ("callbacks", name)))
    return construct(f"callbacks.{name}", kind, arguments)
