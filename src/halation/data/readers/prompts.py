"""Read a text file with a prompt on each line, for an objective that needs no video."""

import re
from pathlib import Path

import numpy as np

from halation.data.readers.text import read_text
from halation.data.records import PROMPTS, Listing, Reading, Record, Unusable
from halation.errors import HalationError
from halation.media import Source

_NO_PICTURE = np.zeros((0, 0), np.uint8)


def read_prompts(path: Path, reading: Reading) -> Listing:
    listing = Listing(PROMPTS, reading)
    try:
        lines = enumerate(map(str.strip, re.split(r"\r\n?|\n", read_text(path, listing))), 1)
    except Unusable as fault:
        raise HalationError(f"{path} {fault}") from fault
    listing.records = [
        Record(Source(str(path), f"line {number}"), (line,), picture=_NO_PICTURE) for number, line in lines if line
    ]
    if not listing.records:
        raise HalationError(f"{path} holds no prompt; write one on each line")
    return listing
