"""The `callbacks` section as objects. A constructor's signature is the schema of its entry."""

import inspect
import logging
import pkgutil
import sys
from pathlib import Path
from typing import Any

from pydantic import create_model

from halation.callbacks import (
    AOTCompileTokenizer,
    Callback,
    CompileTokenizer,
    DiTImageSampleCallback,
    MFUCallback,
    VideoPreviewCallback,
)
from halation.errors import HalationError
from halation.sections import Section, suggest, validate

BUILT_IN: dict[str, type[Callback]] = {
    "compile_tokenizer": CompileTokenizer,
    "aot_compile_tokenizer": AOTCompileTokenizer,
    "mfu": MFUCallback,
    "dit_image_sample": DiTImageSampleCallback,
    "video_preview": VideoPreviewCallback,
}
_CLASS_KEY = "_target_"

log = logging.getLogger(__name__)


def build_callbacks(entries: dict[str, dict[str, Any] | None]) -> list[Callback]:
    """In the order of the file. An entry set to null is switched off."""
    callbacks = []
    for name, entry in entries.items():
        arguments = dict(entry or {})
        if _CLASS_KEY in arguments:
            callbacks.append(_construct(name, _import_class(name, str(arguments.pop(_CLASS_KEY))), arguments))
        elif entry is None:
            log.warning("callbacks.%s is null, so nothing runs under that name.", name)
        elif name in BUILT_IN:
            callbacks.append(_construct(name, BUILT_IN[name], arguments))
        else:
            raise HalationError(
                f"callbacks.{name}: unknown key; {suggest(name, BUILT_IN)}\n"
                f"A callback of your own needs {_CLASS_KEY}: module.Class"
            )
    return callbacks


def _import_class(name: str, target: str) -> type[Callback]:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # `python -m halation` looks here, and the `halation` script must agree.
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise HalationError(f"callbacks.{name}.{_CLASS_KEY}: cannot import {target}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Callback)):
        raise HalationError(f"callbacks.{name}.{_CLASS_KEY}: {target} is not a subclass of halation.callbacks.Callback")
    return found


def _construct(name: str, kind: type[Callback], arguments: dict[str, Any]) -> Callback:
    if kind in BUILT_IN.values():
        fields: dict[str, Any] = {
            key: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
            for key, parameter in inspect.signature(kind).parameters.items()
        }
        arguments = dict(validate(create_model(name, __base__=Section, **fields), arguments, ("callbacks", name)))
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        raise HalationError(f"callbacks.{name}: {error}; the class takes {inspect.signature(kind)}") from error
    try:
        return kind(**arguments)
    except HalationError as error:
        raise HalationError(f"callbacks.{name}: {error}") from error
