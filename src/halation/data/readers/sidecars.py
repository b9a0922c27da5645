"""Text files that caption the picture or video beside them."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from halation.data.readers.captions import READ_LIMIT, text_captions
from halation.data.readers.text import Unusable, read_bytes
from halation.data.readers.walk import is_document, loose_key, pairing_key, stem, suffix
from halation.data.records import Note


def pair_sidecars(names: Collection[str]) -> dict[str, str]:
    """Each file's text file. Case is overlooked for a text that is no other file's and has no rival."""
    texts = sorted(name for name in names if suffix(name) == ".txt")
    if not texts:
        return {}
    media = [name for name in names if not is_document(name)]
    exact = {pairing_key(stem(text)): text for text in texts}
    pairs = {name: text for name in media if (text := exact.get(pairing_key(name), exact.get(pairing_key(stem(name)))))}
    spare = defaultdict(list)
    for text in set(texts).difference(pairs.values()):
        spare[loose_key(stem(text))].append(text)
    for name in media:
        matches = spare.get(loose_key(name)) or spare.get(loose_key(stem(name)), [])
        if len(matches) == 1:
            pairs.setdefault(name, matches[0])
    return pairs


def read_sidecar(path: Path, notices: list[Note]) -> tuple[str, ...]:
    try:
        return text_captions(read_bytes(path, READ_LIMIT), str(path), notices)
    except Unusable as fault:
        raise Unusable(f"its caption file {path} {fault}") from fault
