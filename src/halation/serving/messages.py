"""openpi's messages: msgpack maps, in which a NumPy array or scalar is a map of its own. Nothing is ever unpickled."""

import math
import re
from itertools import count
from typing import Any

import msgpack
import numpy as np

from halation.errors import HalationError, first_line

_MAX_CONTAINERS, _MAX_ITEMS, _MAX_KEYS = 1024, 16384, 256  # An empty list takes one byte to send, and sixty to hold.
_PLAIN_DTYPE = re.compile(r"[<>|=]?[biufSU]\d{1,9}")


def pack(message: dict[str, Any]) -> bytes:
    def as_map(array: np.ndarray) -> dict[bytes, Any]:
        return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}

    return msgpack.packb(message, default=as_map)


def unpack(message: bytes | str) -> dict[Any, Any]:
    if isinstance(message, str):
        raise HalationError("a request is a binary message of msgpack, not text")
    containers = count(1)

    def counted(container: Any) -> Any:
        if next(containers) > _MAX_CONTAINERS:
            raise HalationError(f"the request has over {_MAX_CONTAINERS} lists and maps; send pictures as NumPy arrays")
        return _from_map(container) if isinstance(container, dict) else container

    try:
        content = msgpack.unpackb(
            message,
            object_hook=counted,
            list_hook=counted,
            max_array_len=_MAX_ITEMS,
            max_map_len=_MAX_KEYS,
            strict_map_key=False,
        )
    except HalationError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
        cause = first_line(error)[:200] or type(error).__name__
        raise HalationError(f"the request is not a message of openpi's msgpack: {cause}") from error
    if not isinstance(content, dict):
        raise HalationError(f"a request is a map of feature names to arrays, not {type(content).__name__}")
    return content


def _from_map(item: dict[Any, Any]) -> Any:
    if b"__ndarray__" not in item and b"__npgeneric__" not in item:
        return item
    if not (isinstance(name := item[b"dtype"], str) and _PLAIN_DTYPE.fullmatch(name)):
        raise HalationError(f"an array has the dtype {str(name)[:40]!r}; only numbers and text are read")
    dtype, data = np.dtype(name), item[b"data"]
    if b"__npgeneric__" in item:
        return data
    shape = item[b"shape"]
    is_whole = all(isinstance(side, int) and side >= 0 for side in shape) and isinstance(data, bytes)
    if not is_whole or math.prod(shape) * dtype.itemsize != len(data):
        raise HalationError(f"the bytes of an array do not fit its shape, {str(shape)[:80]}, and its dtype, {name}")
    array = np.frombuffer(data, dtype).reshape(shape)
    return array.item() if dtype.kind == "U" and not shape else array
