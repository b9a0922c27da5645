"""Text embeddings, kept on disk so that training never holds the encoder."""

import hashlib
import json
import logging
import zlib
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from halation import files
from halation.errors import HalationError, check_format
from halation.flops.wan import TEXT_TOKENS
from halation.models.text_model import MakeRoom
from halation.models.wan.text_encoder import TextEncoder, TokenIds
from halation.parallel.world import World
from halation.terminal import progress
from halation.transfers import to_device

FORMAT_VERSION = 1

_TENSOR = "embedding"  # [tokens, width], without the padding
_ABOUT = "halation"  # the key of an entry's metadata

log = logging.getLogger(__name__)


class TextEmbeddings:
    def __init__(self, encoder: TextEncoder) -> None:
        self.encoder = encoder
        self._folder: Path | None = None
        self._expected: set[TokenIds] = set()
        self._held: dict[TokenIds, Tensor] = {}  # made on demand

    def expect(self, name: str, text: str) -> None:
        """It will be embedded along with the next texts that need the encoder."""
        self._expected.add(self.encoder.token_ids(name, text))

    def prepare(self, captions: Iterable[str], folder: Path, world: World, make_room: MakeRoom) -> None:
        """Each rank checks its share of the entries, and makes those that are missing or damaged."""
        self._folder = folder
        texts = {self.encoder.token_ids(f"the caption {text[:40]!r}", text) for text in {"", *captions}}
        share = sorted(texts | self._expected)[world.rank :: world.size]
        missing = [ids for ids in share if self._read(ids) is None]
        with make_room() if missing else nullcontext(), progress("Embedding text", len(missing)) as advance:
            for ids, embedding in zip(missing, self.encoder.encode(missing), strict=True):
                _write_entry(self._path(ids), embedding)
                advance()
        reused, made = world.sum([len(share) - len(missing), len(missing)])
        if world.rank == 0:
            log.info("Text embeddings: %d reused, %d made.", reused, made)

    def of_captions(self, names: Sequence[str], captions: Sequence[str]) -> Tensor:
        """As `of_prompts`, but once there is a folder, the encoder is never loaded beside a step."""
        if self._folder is None:
            return self.of_prompts(names, captions)
        embeddings = []
        for name, ids in zip(names, map(self.encoder.token_ids, names, captions), strict=True):
            if (embedding := self._read(ids)) is None:
                raise HalationError(
                    f"{self._path(ids)}, the text embedding of {name}, is missing or damaged; "
                    "the same command rebuilds it and resumes"
                )
            embeddings.append(embedding)
        return self._padded(embeddings)

    def of_prompts(self, names: Sequence[str], prompts: Sequence[str]) -> Tensor:
        """float32 [B, TEXT_TOKENS, width] on the device, with zeros after each text's end."""
        texts = list(map(self.encoder.token_ids, names, prompts))
        if self._unknown(texts):
            self._expected.update(texts)
            self.hold_expected()
        return self._padded([self._held[ids] for ids in texts])

    def hold_expected(self) -> None:
        """Embed the expected texts and the empty one, with one load of the encoder, and keep them in memory."""
        missing = self._unknown([*self._expected, self.encoder.token_ids("the empty prompt", "")])
        self._held |= zip(missing, self.encoder.encode(missing), strict=True)

    def _unknown(self, texts: Iterable[TokenIds]) -> list[TokenIds]:
        """Those that are left when all that the folder has of them is held."""
        for ids in (wanted := set(texts) - self._held.keys()):
            if (embedding := self._read(ids)) is not None:
                self._held[ids] = embedding
        return sorted(wanted - self._held.keys())

    def _path(self, ids: TokenIds) -> Path:
        assert self._folder
        key = hashlib.sha256(json.dumps([self.encoder.fingerprint, ids]).encode()).hexdigest()[:32]
        return self._folder / f"{key}.safetensors"

    def _read(self, ids: TokenIds) -> Tensor | None:
        return _read_entry(self._path(ids)) if self._folder else None

    def _padded(self, embeddings: Iterable[Tensor]) -> Tensor:
        """They are padded and widened on the device, so that a tenth of the bytes travel."""
        moved = (to_device(each, self.encoder.device).float() for each in embeddings)
        return torch.stack([F.pad(each, (0, 0, 0, TEXT_TOKENS - len(each))) for each in moved])


def _write_entry(path: Path, embedding: Tensor) -> None:
    about = {"format_version": FORMAT_VERSION, "crc32": _checksum(path, embedding)}
    with files.atomic(path, shared=True) as scratch:
        scratch.write_bytes(save({_TENSOR: embedding}, {_ABOUT: json.dumps(about)}))


def _read_entry(path: Path) -> Tensor | None:
    """None for one that is missing or damaged."""
    about, embedding = {}, None
    with suppress(OSError, SafetensorError, ValueError, LookupError, TypeError), safe_open(path, "pt") as file:
        about = dict(json.loads(file.metadata()[_ABOUT]))
        embedding = file.get_tensor(_TENSOR).clone()  # off the mapped file, which may be replaced
    check_format(about.get("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
    return embedding if embedding is not None and _checksum(path, embedding) == about.get("crc32") else None


def _checksum(path: Path, embedding: Tensor) -> int:
    """With the name, so that an entry in another's place is damaged too."""
    header = zlib.crc32(f"{path.name} {[*embedding.shape]} {embedding.dtype}".encode())
    return zlib.crc32(embedding.flatten().view(torch.uint8).numpy().data, header)
