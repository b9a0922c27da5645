"""A user's own class, which a section of the config names under `_target_`."""

import inspect
import pkgutil
import sys
from pathlib import Path
from typing import Any

from halation.errors import HalationError

TARGET = "_target_"


def search_working_directory() -> None:
    """`python -m halation` finds modules there, and the `halation` script must agree."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def import_class(key: str, target: object, base: type) -> Any:
    """`key` is the section that names the class."""
    search_working_directory()
    try:
        found = pkgutil.resolve_name(str(target))
    except (ImportError, AttributeError, ValueError) as error:
        remedy = "write module.Class, and put the module in the working directory or on PYTHONPATH"
        raise HalationError(f"{key}.{TARGET}: cannot import {target}: {error}; {remedy}") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        package = base.__module__.rpartition(".")[0]
        raise HalationError(f"{key}.{TARGET}: {target} is not a subclass of {package}.{base.__name__}")
    if inspect.isabstract(found):
        missing = sorted(vars(found)["__abstractmethods__"])
        raise HalationError(f"{key}.{TARGET}: {target} must implement {', '.join(missing)}")
    return found


def construct(key: str, kind: type, arguments: dict[str, Any], *leading: Any) -> Any:
    try:
        inspect.signature(kind).bind(*leading, **arguments)
    except TypeError as error:
        raise HalationError(f"{key}: {error}; the class takes {inspect.signature(kind)}") from error
    try:
        return kind(*leading, **arguments)
    except HalationError as error:
        raise HalationError(f"{key}: {error}") from error
