"""Finding a pretrained part, on disk or on the Hugging Face Hub."""

import re
from pathlib import Path

from halation.errors import HalationError, first_line


def locate(source: str, key: str, patterns: list[str]) -> Path:
    """The folder that the config key names. Of a repository on the Hub, only `patterns` are fetched."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    if folder.exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        raise HalationError(f"{key}: {source} is not a folder; give a folder or a Hugging Face id")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, allow_patterns=patterns))
    except Exception as error:  # The Hub's client raises its transport's errors, which change between its releases.
        raise HalationError(
            f"{key}: {source} is not a folder here, and the Hugging Face Hub did not give it: {first_line(error)}"
        ) from error
